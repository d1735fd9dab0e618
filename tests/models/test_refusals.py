"""A checkpoint that is not wholly understood is refused by name, and leaves nothing behind."""

import pytest
from exports import edit_json, make, modelopt_nvfp4, save, save_file, torch
from safetensors.torch import load_file
from tiny import CONFIGS

import decoded

LAYER = "model.layers.1"


def test_tensors(add, client, tmp_path):
    original = make("deepseek_v2", CONFIGS["deepseek_v2"])
    path = save(original, tmp_path, {"proj": modelopt_nvfp4}) / "model.safetensors"
    good = {name: tensor.clone() for name, tensor in load_file(path).items()}
    spoilt = good[f"{LAYER}.self_attn.o_proj.weight_scale"].clone()
    spoilt[3, 1] = torch.nan
    for name, tensor, cause in [
        (f"{LAYER}.self_attn.o_proj.pre_quant_scale", torch.ones(256), "does not apply"),
        (f"{LAYER}.self_attn.o_proj.bias", torch.ones(256), "config.json asks for none"),
        (f"{LAYER}.self_attn.o_proj.weight_scale", spoilt, "holds NaN"),
        (f"{LAYER}.self_attn.sinks", torch.ones(2), "no part of the model"),
        (f"{LAYER}.input_layernorm.bias", torch.ones(256), "no part of the model"),
        (f"{LAYER}.mlp.gate.e_score_correction_bias", torch.ones(8), "no part of the model"),
        (f"{LAYER}.mlp.experts.8.up_proj.weight", torch.ones(8), "no part of the model"),
        (f"{LAYER}.mlp.experts.5.up_proj.weight_scale_2", torch.zeros(()), "is 0"),
        ("model.layers.2.input_layernorm.weight", torch.ones(256), "no part of the model"),
        (f"{LAYER}.input_layernorm.weight", None, "has no tensor"),
        (f"{LAYER}.input_layernorm.weight", torch.ones(255), "makes it floats [256]"),
        ("lm_head.weight", None, "has no matrix"),
        ("lm_head.weight", torch.ones(509, 256), "is f32"),
        ("lm_head.weight", torch.ones(512, 256).bfloat16(), "makes it [509, 256]"),
    ]:
        save_file({n: t for n, t in (good | {name: tensor}).items() if t is not None}, path)
        with pytest.raises(decoded.Error) as raised:
            add(tmp_path)
        assert name in str(raised.value) and cause in str(raised.value)
    assert not client.models()

    save_file(good, path)
    step = {"targets": ["re:.*down_proj$"], "location": "input"}
    rotation = {"transform_config": {"config_groups": {"r": {"type": "hadamard", "apply": [step]}}}}
    edit_json(tmp_path / "config.json", lambda config: config | {"quantization_config": rotation})
    with pytest.raises(decoded.Unsupported, match="down_proj.*transform_config"):
        add(tmp_path)


def test_progress_reaches_its_total_and_can_abandon_the_load(add, client, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    save(make("qwen3_next", CONFIGS["qwen3_next"]), tmp_path, {"proj": modelopt_nvfp4})
    with pytest.raises(KeyboardInterrupt):
        add(tmp_path, progress=interrupt)
    assert not client.models()
    seen = []
    add(tmp_path, progress=lambda *both: seen.append(both))
    assert seen == sorted(seen) and seen[0][0] < seen[-1][0] == seen[-1][1]
