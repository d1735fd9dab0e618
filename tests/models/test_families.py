"""Every family, variant and weight format gives transformers' logits."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from exports import (
    edit_json,
    fp8_blocks,
    fp8_rows,
    fp8_tensor,
    make,
    modelopt_nvfp4,
    packed_nvfp4,
    reference,
    save,
    save_file,
    torch,
)
from measure import (
    assert_repeatable,
    assert_right,
    assert_right_however_fed,
    errors,
    feed_in_pieces,
)
from safetensors.torch import load_file
from tiny import CONFIGS, LLAMA3, TOKENS, YARN
from transformers import AutoConfig

import decoded

EXPORTED = Path(__file__).resolve().parents[3] / "shared" / "checkpoints"


def check(model, original, sizes=(70, 1, 1, 78)):
    assert_right(feed_in_pieces(model, TOKENS, sizes), *reference(original, TOKENS))


@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_as_transformers_saves_it(add, tmp_path, family):
    original = make(family, CONFIGS[family])
    expected = reference(original, TOKENS)
    original.save_pretrained(tmp_path, max_shard_size="1MB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_right_however_fed(add(tmp_path), TOKENS, *expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text", "glm4_moe_lite"])
def test_a_repeated_step_gives_the_same_bits(add, tmp_path, family):
    model = add(save(make(family, CONFIGS[family]), tmp_path))
    with model.sequence() as sequence:
        sequence.feed(TOKENS)
        assert_repeatable(sequence, TOKENS[0], 200)


def test_a_large_batch_keeps_its_gdn_states_in_logs(add, tmp_path):
    """From 512 heads in a pass on. The logs overflow twice, and a prompt then empties them."""
    family = "qwen3_5_text"
    original = make(family, CONFIGS[family] | dict(linear_num_value_heads=64))
    save(original, tmp_path, {})
    model = add(tmp_path, pool_sequences=24)
    with ExitStack() as stack:
        sequences = [stack.enter_context(model.sequence()) for _ in range(12)]
        streams = [
            sequence.generate(TOKENS[i : i + 5], max_tokens=40, stop_tokens=[], logprobs=True)
            for i, sequence in enumerate(sequences)
        ]
        drawn = [list(stream) for stream in streams][5]
        after = sequences[5].feed(TOKENS[:8], logits="all")
    exact, bf16_errors = reference(original, [*TOKENS[5:10], *drawn, *TOKENS[:8]])
    assert_right(after, exact[-8:], bf16_errors)
    logprobs = torch.tensor(exact[4:44]).log_softmax(-1).numpy()[np.arange(40), drawn]
    missed = np.abs([token.logprob for token in drawn] - logprobs)
    assert np.median(missed) <= 3 * np.median(bf16_errors) * exact.std()


VARIANTS = {
    "llama3": ("llama", dict(rope_parameters=LLAMA3, tie_word_embeddings=True, head_dim=128)),
    "linear": ("llama", dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=1e3))),
    "biases": ("llama", dict(attention_bias=True, mlp_bias=True, num_key_value_heads=4)),
    "qwen_yarn": ("qwen3_5_text", dict(rope_parameters=YARN, tie_word_embeddings=True)),
    "qwen_biases": ("qwen3_5_text", dict(attention_bias=True, partial_rotary_factor=0.5)),
    "odd_heads": ("qwen3_5_text", dict(linear_num_key_heads=1, linear_num_value_heads=3)),
    "wide_shared": ("qwen3_5_moe_text", dict(shared_expert_intermediate_size=256)),
    "odd_shared": ("qwen3_5_moe_text", dict(shared_expert_intermediate_size=80)),
    "dense_layers": ("qwen3_next", dict(mlp_only_layers=[1], norm_topk_prob=False)),
    "sparse_step": ("qwen3_next", dict(decoder_sparse_step=2)),
    "v2_groups": (
        "deepseek_v2",
        dict(
            topk_method="group_limited_greedy",
            n_group=4,
            topk_group=2,
            routed_scaling_factor=4.0,
            q_lora_rank=128,
        ),
    ),
    "v2_yarn": (
        "deepseek_v2",
        dict(rope_parameters=YARN | dict(mscale=0.707, mscale_all_dim=0.707)),
    ),
    "v2_biases": ("deepseek_v2", dict(attention_bias=True, mlp_bias=True, norm_topk_prob=True)),
    "v3_yarn": ("deepseek_v3", dict(rope_parameters=YARN | dict(mscale=1.5, mscale_all_dim=0.5))),
    "v3_halves": (
        "deepseek_v3",
        dict(rope_interleave=False, q_lora_rank=None, norm_topk_prob=False),
    ),
    "glm_layers": ("glm4_moe_lite", dict(mlp_layer_types=["sparse", "dense"], attention_bias=True)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant(add, tmp_path, variant):
    family, settings = VARIANTS[variant]
    original = make(family, CONFIGS[family] | settings)
    check(add(save(original, tmp_path)), original)


LINEAR = "proj|lm_head"
FORMATS = {
    "modelopt_nvfp4": {LINEAR: modelopt_nvfp4},
    "packed_nvfp4": {LINEAR + "|gate": packed_nvfp4},
    "fp8_tensor": {LINEAR: fp8_tensor},
    "fp8_rows": {LINEAR: fp8_rows},
    "fp8_blocks": {LINEAR: fp8_blocks},
    "nvidia": {"in_proj_[ab]": None, "attn.*proj": fp8_tensor, LINEAR: modelopt_nvfp4},
    "jumbled": {
        "shared": fp8_rows,
        "[kb]_proj|_z|mlp.up": fp8_blocks,
        "q_|down|qkv": fp8_tensor,
        r"experts\.1\.": None,
        "v_proj|gate_proj|embed": packed_nvfp4,
    },
}


@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize(
    "family", ["llama", "qwen3_5_moe_text", "qwen3_next", "deepseek_v2", "glm4_moe_lite"]
)
def test_a_format(add, tmp_path, family, formats):
    original = make(family, CONFIGS[family])
    check(add(save(original, tmp_path, FORMATS[formats])), original)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text", "deepseek_v3"])
def test_f16(add, tmp_path, family):
    original = make(family, CONFIGS[family], torch.float16)
    original.half().save_pretrained(tmp_path)
    original = make(family, CONFIGS[family], torch.float16)
    check(add(tmp_path), original)


def test_a_model_that_also_sees_is_served_for_text(add, tmp_path):
    def nest(name):
        return name.replace("model.", "model.language_model.")

    original = make("qwen3_5_moe_text", CONFIGS["qwen3_5_moe_text"])
    path = save(original, tmp_path, fused=True, rename=nest) / "model.safetensors"
    others = ["model.visual.blocks.0.mlp.weight", "mtp.layers.0.input_layernorm.weight", "mtp.fc"]
    save_file(load_file(path) | {name: torch.ones(3) for name in others}, path)
    outer = {"model_type": "qwen3_5_moe", "vision_config": {"depth": 1}, "image_token_id": 5}
    edit_json(tmp_path / "config.json", lambda text: outer | {"text_config": text})
    with pytest.warns(UserWarning) as said:
        check(add(tmp_path), original)
    assert "vision tower's 1 tensors" in str(said[0].message)
    assert "2 tensors of multi-token prediction" in str(said[1].message)


def test_an_older_config_and_a_layer_for_drafts(add, tmp_path):
    def older(config):
        rope = config.pop("rope_parameters")
        theta, rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
        published = dict(
            scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, ep_size=1
        )
        return config | published | {"rope_scaling": rope, "rope_theta": theta, "seq_aux": True}

    original = make("deepseek_v3", CONFIGS["deepseek_v3"] | {"rope_parameters": YARN})
    path = save(original, tmp_path) / "model.safetensors"
    save_file(load_file(path) | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)}, path)
    edit_json(tmp_path / "config.json", older)
    with pytest.warns(UserWarning, match="multi-token prediction"):
        check(add(tmp_path), original)


def test_a_null_share_of_turned_values_means_all_of_them(add, tmp_path):
    def older(config):
        theta = config.pop("rope_parameters")["rope_theta"]
        return config | {"rope_theta": theta, "partial_rotary_factor": None}

    original = make("qwen3_5_text", CONFIGS["qwen3_5_text"] | {"partial_rotary_factor": 1.0})
    edit_json(save(original, tmp_path) / "config.json", older)
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters.get("partial_rotary_factor", 1) == 1
    check(add(tmp_path), original)


def test_sampling_comes_from_the_config_if_it_has_no_file_of_its_own(add, tmp_path):
    settings = dict(temperature=0.5, top_p=0.75, repetition_penalty=1.25)
    save(make("llama", CONFIGS["llama"]), tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config | settings | {"do_sample": True})
    assert add(tmp_path).sampling == settings
    (tmp_path / "generation_config.json").write_text("{}")
    assert add(tmp_path).sampling == {}


@pytest.mark.parametrize("stored", ["none", "copy", "other"])
def test_a_tied_head_is_held_once_unless_it_differs(add, tmp_path, stored):
    original = make("llama", CONFIGS["llama"] | {"tie_word_embeddings": stored != "other"})
    path = save(original, tmp_path) / "model.safetensors"
    tensors = load_file(path)
    size = sum(tensor.nbytes for tensor in tensors.values())
    if stored == "copy":
        save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    edit_json(tmp_path / "config.json", lambda config: config | {"tie_word_embeddings": True})
    model = add(tmp_path)
    assert size <= model.weight_bytes < size * 1.02
    check(model, original)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "deepseek_v2"])
def test_fp8_caches_are_half_the_size_and_near(add, tmp_path, family):
    original = make(family, CONFIGS[family])
    save(original, tmp_path)
    exact, _ = reference(original, TOKENS)
    options = dict(pool_tokens=16384, pool_sequences=1)
    plain, small = add(tmp_path, **options), add(tmp_path, cache="fp8", **options)
    assert small.pool_bytes < 0.65 * plain.pool_bytes
    assert np.median(errors(feed_in_pieces(small, TOKENS, [100, 1]), exact)) < 0.06


def with_scales(original, folder, scales):
    path = save(original, folder) / "model.safetensors"
    layers = range(len(original.model.layers))
    more = {f"model.layers.{n}.self_attn.{k}": v.clone() for n in layers for k, v in scales.items()}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | more, path)
    return folder


def test_an_fp8_cache_takes_the_largest_of_its_heads_scales(add, tmp_path):
    original = make("llama", CONFIGS["llama"])
    for layer in original.model.layers:  # values far past e4m3's 448
        layer.self_attn.v_proj.weight.data *= 4096
        layer.self_attn.o_proj.weight.data /= 4096

    def add_with(scales):
        stored = {"v_scale": torch.tensor(scales).view(-1, 1, 1)}
        return add(with_scales(original, tmp_path, stored), cache="fp8")

    logits = feed_in_pieces(add_with([1.0, 256.0]), TOKENS, [100, 1])
    assert np.median(errors(logits, reference(original, TOKENS)[0])) < 0.06
    for scales in [256.0, torch.nan], [0.0, 256.0], [1, 256]:
        with pytest.raises(decoded.Error, match="v_scale.*fp8 cache"):
            add_with(scales)


def test_an_fp8_cache_has_room_for_the_offset_that_its_scale_leaves_out(add, tmp_path):
    original = make("llama", CONFIGS["llama"] | {"attention_bias": True})
    for layer in original.model.layers:
        layer.self_attn.v_proj.bias.data[::16] = 12
    scales = {"v_proj.v_scale": torch.tensor(4 / 448), "v_proj.v_bias": torch.full((64,), 12.0)}
    model = add(with_scales(original, tmp_path, scales), cache="fp8")
    exact, _ = reference(original, TOKENS)
    assert np.median(errors(feed_in_pieces(model, TOKENS, [100, 1]), exact)) < 0.06


def test_a_latent_fp8_cache_covers_both_of_its_parts(add, tmp_path):
    """transformers caches the latent as the key, and the part with RoPE as the value."""
    original = make("deepseek_v2", CONFIGS["deepseek_v2"])
    scales = {"k_scale": torch.tensor(1e-4), "v_scale": torch.tensor(0.1)}
    model = add(with_scales(original, tmp_path, scales), cache="fp8")
    exact, _ = reference(original, TOKENS)
    assert np.median(errors(feed_in_pieces(model, TOKENS, [100, 1]), exact)) < 0.06


@pytest.mark.parametrize("name", sorted(path.name for path in EXPORTED.glob("*/")) or [None])
def test_the_quantisers_own_exports(add, name):
    if not name:
        pytest.skip("needs exports of ModelOpt and llm-compressor beside the project")
    expected = {
        k: v.numpy() for k, v in load_file(EXPORTED / f"{name}.expected.safetensors").items()
    }
    tokens = expected["tokens"].tolist()
    assert_right_however_fed(
        add(EXPORTED / name), tokens, expected["logits"], expected["bf16_error"]
    )
