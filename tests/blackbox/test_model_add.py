"""decodectl model and generate, and --model, on random weights. tests/models has the arithmetic."""

import json

import pytest
from checkpoints import normal, write_single
from harness import ctl, run_daemon
from numpy.random import default_rng

LLAMA = dict(model_type="llama", vocab_size=300, hidden_size=128, num_hidden_layers=2)
LLAMA |= dict(num_attention_heads=2, intermediate_size=256, max_position_embeddings=256)
QWEN = LLAMA | dict(model_type="qwen3_5_moe_text", full_attention_interval=2, num_experts=16)
QWEN |= dict(linear_num_key_heads=1, linear_num_value_heads=1, num_experts_per_tok=2)
QWEN |= dict(
    moe_intermediate_size=256, shared_expert_intermediate_size=256, tie_word_embeddings=True
)
DEEPSEEK = LLAMA | dict(model_type="deepseek_v3", q_lora_rank=64, n_routed_experts=16)
DEEPSEEK |= dict(num_experts_per_tok=2, moe_intermediate_size=256, first_k_dense_replace=1)
SMALL_POOL = ["--pool-tokens", 512, "--pool-sequences", 2]


def add(daemon, folder, config, *flags, status=0):
    (folder / "config.json").write_text(json.dumps(config))
    return ctl(daemon, "model", "add", folder, "--random", *SMALL_POOL, *flags, status=status)


def models(daemon):
    return {each["name"]: each for each in json.loads(ctl(daemon, "model", "ls", "--json").stdout)}


def generate(daemon, name, *flags):
    said = ctl(daemon, "generate", name, "--tokens", "1,2,3", *flags).stdout
    return [int(token) for token in said.split(",")]


def test_add_list_generate_and_remove(daemon, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8, 9999]}')
    assert f"Added '{tmp_path.name}'" in add(daemon, tmp_path, LLAMA | {"eos_token_id": 2}).stdout
    assert "exists" in add(daemon, tmp_path, LLAMA, status=1).stderr
    add(daemon, tmp_path, LLAMA, "--if-absent")
    add(daemon, tmp_path, QWEN, "--name", "chat", "--context", 16, "--cache", "fp8")
    first, chat = models(daemon)[tmp_path.name], models(daemon)["chat"]
    assert (first["end_tokens"], first["source"], chat["context"]) == ([7, 8], str(tmp_path), 16)
    assert "chat (qwen3_5_moe_text)" in ctl(daemon, "model", "ls").stdout

    greedy = generate(daemon, "chat", "--max-tokens", 8, "--stop-tokens", "")
    assert len(greedy) == 8 and len(set(greedy)) > 4
    assert generate(daemon, "chat", "--stop-tokens", greedy[2]) == greedy[:3]
    drawn = [generate(daemon, "chat", "--temperature", 1, "--seed", seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert generate(daemon, "chat", "--top-p", 1, "--seed", 1) == drawn[0]
    for flags, cause in [
        (["--tokens", "1", "--top-p", "0"], "--top-p: got '0'"),
        (["--tokens", "1,x"], "--tokens: got 'x'"),
        (["--tokens", "300"], "300"),
        (["--tokens", "1", "--top-p", "high"], "--top-p: got 'high'"),
        ([], "needs a prompt"),
    ]:
        assert cause in ctl(daemon, "generate", "chat", *flags, status=1).stderr
    ctl(daemon, "model", "rm", "chat")
    assert list(models(daemon)) == [tmp_path.name]


@pytest.mark.parametrize("config", [QWEN, DEEPSEEK], ids=["qwen", "deepseek"])
def test_random_weights_have_the_formats_of_the_config(daemon, tmp_path, config):
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    experts = {f"model.layers.{n}.mlp.experts": {"quant_algo": "W4A16_NVFP4"} for n in (0, 1)}
    sizes = {}
    for name, settings in {
        "bf16": None,
        "fp8": blocks,
        "nvfp4": {"quant_algo": "NVFP4", "ignore": ["lm_head"]},
        "mixed": {"quant_algo": "MIXED_PRECISION", "quantized_layers": experts},
    }.items():
        add(daemon, tmp_path, config | {"quantization_config": settings}, "--name", name)
        sizes[name] = models(daemon)[name]["weight_bytes"]
        assert len(set(generate(daemon, name, "--max-tokens", 8))) > 4
    assert sizes["nvfp4"] < sizes["fp8"] < 0.65 * sizes["bf16"]
    assert sizes["nvfp4"] < sizes["mixed"] < 0.7 * sizes["bf16"]


def test_a_key_that_is_not_implemented_refuses_the_model_by_name(daemon, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2}
    for config, change, cause in [
        (
            LLAMA,
            {"model_type": "mistral"},
            'model_type = "mistral", and decoded needs one of llama',
        ),
        (LLAMA, {"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        (LLAMA, {"sliding_window": 64}, "sliding_window = 64"),
        (LLAMA, {"final_logit_softcapping": 30}, "final_logit_softcapping = 30"),
        (LLAMA, {"layer_types": ["sliding_attention"] * 2}, 'layer_types = "sliding_attention"'),
        (LLAMA, {"rope_scaling": {"type": "longrope"}}, 'rope_scaling.type = "longrope"'),
        (LLAMA, {"rope_parameters": {"alpha": 2}}, "rope_parameters.alpha = 2"),
        (LLAMA, {"rope_parameters": {"rope_type": "llama3"}}, "has no rope_parameters.factor"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        (LLAMA, {"is_causal": False}, "is_causal = false"),
        (LLAMA, {"is_causal": None}, "is_causal = null"),
        (LLAMA, {"rope_parameters": yarn | {"attention_factor": 0}}, "attention_factor = 0"),
        (LLAMA, {"head_dim": 96}, "head_dim 96"),
        (LLAMA, {"hidden_size": None}, "hidden_size = null"),
        (LLAMA, {"num_hidden_layers": "2"}, 'num_hidden_layers = "2"'),
        (LLAMA, {"num_key_value_heads": 3}, "num_key_value_heads = 3"),
        (LLAMA, {"quantization_config": {"quant_method": "awq"}}, "quant_method = awq"),
        (QWEN, {"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim = 3"),
        (QWEN, {"attn_output_gate": False}, "attn_output_gate = false"),
        (QWEN, {"attn_output_gate": None}, "attn_output_gate = null"),
        (QWEN, {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (QWEN, {"num_experts_per_tok": 17}, "num_experts_per_tok = 17"),
        (QWEN, {"layer_types": ["full_attention"]}, "an entry for each of num_hidden_layers"),
        (DEEPSEEK, {"scoring_func": "softmax"}, "scoring_func"),
        (DEEPSEEK, {"kv_lora_rank": 256}, "kv_lora_rank = 256"),
        (DEEPSEEK, {"index_topk": 2048}, "index_topk = 2048"),
        (DEEPSEEK, {"n_group": 3}, "n_group = 3"),
    ]:
        assert cause in add(daemon, tmp_path, config | change, status=1).stderr
    assert not models(daemon)
    harmless = {"_name_or_path": "a/b", "sliding_window": 64, "use_sliding_window": False}
    harmless |= {"anything": None, "attention_dropout": 0.1, "is_causal": True}
    add(daemon, tmp_path, LLAMA | harmless)


def test_a_model_that_does_not_fit_is_refused_with_what_it_needs(start_daemon, tmp_path):
    daemon = start_daemon("--max-memory", "64M")
    said = add(daemon, tmp_path, LLAMA | {"vocab_size": 1 << 20}, status=1).stderr
    assert "needs 512.6 MiB for its weights" in said and "64.0 MiB" in said


def test_a_model_that_is_refused_has_taken_no_memory(start_faulty, tmp_path):
    daemon = start_faulty("--max-memory", "64M", "--stall-ms", 500)
    (tmp_path / "stuck").touch()  # which the first allocation takes away
    assert (
        "does not fit" in add(daemon, tmp_path, LLAMA | {"num_hidden_layers": 500}, status=1).stderr
    )
    assert "sinks" in add(daemon, tmp_path, LLAMA | {"sinks": 4}, status=1).stderr
    assert (tmp_path / "stuck").exists()


def test_the_daemon_adds_its_models_before_it_is_ready(start_daemon, tmp_path):
    shapes = {f"self_attn.{name}_proj": (128, 128) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj": (128, 128) for name in ("gate", "up", "down")}
    shapes |= {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"model.norm": (128,), "model.embed_tokens": (300, 128), "lm_head": (300, 128)}
    write_single(tmp_path, {f"{n}.weight": normal(default_rng(0), *s) for n, s in shapes.items()})
    config = LLAMA | {"num_hidden_layers": 1, "intermediate_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))

    daemon = start_daemon("--load", tmp_path, env={"DECODED_MODEL": f"chat={tmp_path} {tmp_path}"})
    tokens = generate(daemon, "chat", "--max-tokens", 4)
    daemon.kill_engine()
    assert generate(daemon, tmp_path.name, "--max-tokens", 4) == tokens
    failed = run_daemon("--listen", f"{daemon.url}2", "--model", tmp_path / "none")
    assert failed.returncode == 1 and "--model: cannot load" in failed.stderr
