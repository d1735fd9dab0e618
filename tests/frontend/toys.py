"""Small models with a tokenizer of single bytes: random ones, and one that says what it is told."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

TEMPLATES = {path.stem: path.read_text() for path in Path(__file__).parent.glob("templates/*")}
SPECIAL = (
    "<|im_end|> <|im_start|> [gMASK] <|system|> <|user|> <|assistant|> <|observation|>".split()
)
MARKUP = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]
MARKUP += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
VOCABULARY, CONTEXT, END = 288, 2048, 256

LLAMA = dict(model_type="llama", vocab_size=VOCABULARY, max_position_embeddings=CONTEXT)
LLAMA |= dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, eos_token_id=END)
LLAMA |= dict(num_attention_heads=2, num_key_value_heads=1)
RECURRENT = LLAMA | dict(model_type="qwen3_5_text", num_hidden_layers=2, head_dim=64)
RECURRENT |= dict(layer_types=["linear_attention", "full_attention"])
RECURRENT |= dict(linear_num_key_heads=1, linear_num_value_heads=1)


def make_tokenizer(markup=MARKUP):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    made.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in markup])
    return made


TOKENIZER = make_tokenizer()


def write_folder(folder, template="qwen3", config=LLAMA, tokenizer=TOKENIZER, **generation):
    """All of a checkpoint but its weights."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    if template:
        (folder / "chat_template.jinja").write_text(TEMPLATES.get(template, template))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def add_parrot(client, name, start=1, tokens=()):
    """After a prompt of `start` tokens it says `tokens`, and then ends."""
    script = np.full(CONTEXT, END)
    script[start - 1 : start - 1 + len(tokens)] = tokens
    with client.build_model(
        name, vocabulary=VOCABULARY, context=CONTEXT, end_tokens=[END], pool_sequences=4
    ) as b:
        x, last = b.temporary(["tokens", VOCABULARY]), b.temporary(["sequences", VOCABULARY])
        logits = b.temporary(["sequences", VOCABULARY], "f32")
        b.call("embed", table=b.weight(np.eye(VOCABULARY)[script], "bf16"), ids=b.positions, out=x)
        b.call("embed", table=x, ids=b.rows, out=last)
        sure = b.weight(50 * np.eye(VOCABULARY), "bf16")
        b.call("gemv", w=sure, x=last, out=logits, out_dtype="f32")
        return b.publish(logits)


def write_weights(folder):
    """Random ones, for LLAMA."""
    layer, random = "model.layers.0", np.random.default_rng(0)
    shapes = {name: (VOCABULARY, 128) for name in ("model.embed_tokens", "lm_head")}
    shapes |= {f"{layer}.mlp.{name}_proj": (128, 128) for name in ("gate", "up", "down")}
    shapes |= {f"{layer}.self_attn.{x}_proj": (128 if x in "qo" else 64, 128) for x in "qkvo"}
    shapes |= {f"{layer}.{name}_layernorm": (128,) for name in ("input", "post_attention")}
    shapes |= {"model.norm": (128,)}
    weights = {
        f"{name}.weight": random.normal(0, 0.1, shape).astype("f2")
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder
