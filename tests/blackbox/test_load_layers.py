"""A layer is made only when all of it is understood. Otherwise `load` and a call give the cause."""

import json

import numpy as np
import pytest
from checkpoints import (
    INDEX,
    K,
    M,
    Nvfp4,
    compressed_tensors,
    fused_experts,
    modelopt,
    normal,
    write_header,
    write_sharded,
    write_single,
)
from harness import Refused, ctl
from loads import MOE, assert_product, moe_tensors, multiply, names, refusal
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.numpy import save_file

RNG = np.random.default_rng(1)
LAYER, PLAIN = Nvfp4.draw(RNG), normal(RNG, M, K)
GOOD = modelopt("a", LAYER) | compressed_tensors("b", LAYER) | {"plain.weight": PLAIN}


@pytest.fixture
def check(daemon, client):
    """Loads, and holds each of GOOD's layers to its product, and each of `refused` to its cause."""

    def check(path, refused, cause=""):
        said = ctl(daemon, "load", "--replace", path).stderr
        for name in {"a", "b", "plain", *refused}:
            op = "gemv" if name == "plain" else "nvfp4_gemv"
            if name in refused:
                assert any(
                    f"'{name}' is no" in line and cause in line for line in said.split("\n")
                ), said
                with pytest.raises(Refused) as raised:
                    multiply(client, name, op)
                assert cause in str(raised.value)
            else:
                wanted = PLAIN if name == "plain" else LAYER.values()
                assert_product(multiply(client, name, op), wanted)

    return check


def changed(tensors, changes):
    return {name: t for name, t in (tensors | changes).items() if t is not None}


def test_a_config_may_hold_pythons_infinity(check, tmp_path):
    write_single(tmp_path, GOOD)
    config = {"time_step_limit": [-np.inf, np.inf], "note": '\\"', "after": np.inf}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, [])
    config["quantization_config"] = {"quant_algo": "Infinity"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, ["a", "b"], "quant_algo = Infinity")


def test_a_tensor_that_is_not_understood_refuses_its_layer_alone(check, tmp_path):
    good, last = GOOD | moe_tensors(modelopt, [LAYER] * 3), f"{MOE}.2.up_proj"
    for name, tensor, cause in [
        ("a.pre_quant_scale", normal(RNG, K), "'a.pre_quant_scale', which decoded does not apply"),
        ("a.svdquant_lora_a", normal(RNG, 4, K), "'a.svdquant_lora_a'"),
        ("a.input_quantizer._pre_quant_scale", normal(RNG, K), "_pre_quant_scale"),
        ("b.weight_g_idx", np.zeros(K, "i4"), "'b.weight_g_idx'"),
        ("b.weight_zero_point", np.ones((M, K // 16), "u1"), "'b.weight_zero_point'"),
        ("b.weight", PLAIN, "it has 'b.weight'"),
        ("plain.weight_scale", np.ones(1, "f4"), "'plain.weight_scale'"),
        ("plain.lora_A", PLAIN, "'plain.lora_A'"),
        ("plain.weight", PLAIN.astype("f4"), "is f32 [24, 96], a format that"),
        ("a.weight", None, "NVFP4 and has no weight"),
        ("a.weight_scale", None, "has no weight_scale"),
        ("a.weight_scale_2", None, "has no weight_scale_2"),
        ("b.weight_global_scale", None, "has no weight_global_scale"),
        ("b.weight_scale_2", np.ones(1, "f4"), "both a weight_scale_2 and a weight_global_scale"),
        ("a.weight", LAYER.packed[:, :-1].copy(), "K a multiple of 16"),
        ("a.weight_scale", LAYER.scales[1:], f"needs e4m3 [{M}, {K // 16}]"),
        ("a.weight_scale_2", np.ones(M, "f4"), "one float for each matrix"),
        ("a.weight_scale_2", np.array(np.nan, "f4"), "'a.weight_scale_2' is nan"),
        ("a.weight_scale_2", np.array(0, "f4"), "'a.weight_scale_2' is 0"),
        ("b.weight_global_scale", np.zeros(1, "f4"), "'b.weight_global_scale' is 0"),
        ("b.weight_global_scale", np.full(1, np.inf, "f4"), "'b.weight_global_scale' is inf"),
        ("a.bias", normal(RNG, M + 1), "'a.bias' is bf16 [25]"),
        (f"{MOE}.1.up_proj.weight", None, "expert 1: it is NVFP4 and has no weight"),
        (f"{last}.weight_scale_2", np.array(0, "f4"), "expert 2: "),
        (f"{last}.bias", normal(RNG, M), "its experts differ"),
        (f"{MOE}.3.down_proj.input_scale", np.ones(1, "f4"), f"'{MOE}.3.up_proj' is missing"),
    ]:
        layer = f"{MOE}.up_proj" if MOE in name else name.partition(".")[0]
        check(write_single(tmp_path, changed(good, {name: tensor})), [layer], cause)


def test_parts_that_change_nothing_are_let_be(check, tmp_path, client):
    zeros = Nvfp4(LAYER.packed & 0x88, LAYER.scales, np.float32(0))
    idle = {"a.k_scale": np.ones(1, "f4"), "b.weight_zero_point": np.zeros((M, K // 16), "u1")}
    check(write_single(tmp_path, GOOD | idle | modelopt("zeros", zeros)), [])
    assert not multiply(client, "zeros").any()


def test_formats_that_no_op_reads_keep_their_tensors(check, daemon, tmp_path):
    fused = fused_experts("q", [LAYER] * 2, 1)
    codes = np.ones((M, K), float8_e4m3fn)
    for tensors, cause in [
        ({n: t.swapaxes(1, 2).copy() if t.ndim else t for n, t in fused.items()}, "transposed"),
        ({"q.weight_packed": LAYER.packed, "q.weight_scale": np.ones((M, 3), "u1")}, "MXFP4"),
        ({"q.weight_packed": np.ones((M, 12), "i4"), "q.weight_scale": PLAIN}, "is i32 [24, 12]"),
        ({"q.qweight": np.ones((12, M), "i4")}, "'q.qweight'"),
        ({"q.W_q": LAYER.packed, "q.zero": PLAIN}, "'q.W_q'"),
        ({"q._weight_qdata": codes}, "'q._weight_qdata'"),
        ({"q.dqweight": PLAIN}, "'q.dqweight'"),
        ({"q.weight": codes}, "e4m3 and has no weight_scale"),
        ({"q.weight": codes, "q.weight_scale": np.ones((M, 3), "u1")}, "is u8 [24, 3]"),
        ({"q.weight": codes, "q.weight_scale": np.zeros(M, "f4")}, "'q.weight_scale' holds 0"),
    ]:
        check(write_single(tmp_path, GOOD | tensors), ["q"], cause)
        assert names(daemon) > set(tensors)


@pytest.mark.parametrize(
    ("part", "shape"),
    [("scale", ()), ("scale", (200,)), ("scale", (200, 1)), ("scale_inv", (2, 1))],
)
def test_e4m3_layers_and_their_stack(daemon, client, tmp_path, part, shape):
    tensors, wanted = {}, []
    for n in range(2):
        codes = normal(RNG, 200, K).astype(float8_e4m3fn)
        scales = RNG.uniform(1, 9, shape).astype(bfloat16)
        tensors |= {f"{MOE}.{n}.up.weight": codes, f"{MOE}.{n}.up.weight_{part}": scales}
        by_row = scales.astype("f8").reshape(-1, 1)
        wanted.append(
            codes.astype("f8") * (by_row.repeat(128, 0)[:200] if len(by_row) == 2 else by_row)
        )
    assert ctl(daemon, "load", write_single(tmp_path, tensors)).stderr == ""
    assert_product(multiply(client, f"{MOE}.1.up", "fp8_gemv"), wanted[1])
    assert_product(multiply(client, f"{MOE}.up", "fp8_gemv", [1, 0]), wanted[1], wanted[0])


def group(targets, **weights):
    weights = {"num_bits": 4, "type": "float", "group_size": 16, "symmetric": True} | weights
    return {"targets": targets, "weights": weights, "input_activations": {"anything": 1}}


def transform(location, targets, ignore=()):
    step = {"targets": targets, "location": location, "ignore": ignore}
    return {"transform_config": {"config_groups": {"r": {"type": "hadamard", "apply": [step]}}}}


def test_a_setting_that_is_not_understood_refuses_the_layers_that_it_concerns(check, tmp_path):
    write_single(tmp_path, GOOD)
    everything, quantised = ["a", "b", "plain"], ["a", "b"]
    mixed = {"0": group(["Linear"]), "1": group(["re:(?:b|\\d)$"], type="int")}
    attention = {"targets": ["LlamaAttention"], "format": "dense", "weights": None}
    for settings, refused, cause in [
        ({"config_groups": {"0": group(["Linear"], num_bits=4.0)}, "new": None}, [], ""),
        (transform("weight_input", ["Linear"]), [], ""),
        (transform("input", ["Linear"]), everything, "hadamard rotation at run time"),
        (transform("output", ["Linear"], ["plain"]), quantised, "transform_config"),
        (transform("input", ["re:.*b$"]), ["b"], "transform_config"),
        (transform("input", ["re:(?!a).*"]), everything, "transform_config"),
        (transform("input", ["re:b\\Z"]), ["b"], "transform_config"),
        ({"config_groups": {"0": group(["Linear"]), "1": attention}}, [], ""),
        ({"weight_per_tensor": False, "act_per_tensor": False, "fmt": "float8_e4m3fn"}, [], ""),
        ({"kv_cache_quantized_layers": {"a": {"x": 1}}, "kv_cache_schema_version": 1}, [], ""),
        ({"config_groups": mixed}, ["b"], "weights.type = int"),
        ({"config_groups": {"0": group(["Linear"], actorder="group")}}, quantised, "actorder"),
        ({"config_groups": {"0": group(["Linear"], group_size=32)}}, quantised, "group_size = 32"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, everything, "sparse-24"),
        ({"weight_block_size": [64, 64]}, quantised, "weight_block_size = [64,64]"),
        ({"smooth": {"on": 1}}, everything, 'smooth = {"on":1}'),
        ({"smooth": True, "ignore": ["pl*"]}, quantised, "smooth = true"),
        ({"quant_method": "gptq", "bits": 4}, quantised, "quant_method = gptq"),
        ({"quant_method": "fp_quant"}, everything, "quant_method = fp_quant"),
        (
            {"quantized_layers": {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "X"}}},
            ["b"],
            "X",
        ),
    ]:
        config = {"quantization_config": {"quant_method": "compressed-tensors"} | settings}
        (tmp_path / "config.json").write_text(json.dumps(config))
        check(tmp_path, refused, cause)
    for whole, refused, cause in [
        ({"text_config": config}, ["b"], "quant_algo = X"),
        ({"thinker_config": {"llm_config": config}}, ["b"], "quant_algo = X"),
        ({"transform_config": {"kind": "hadamard"}}, everything, "transform_config.kind"),
        ({"quantization": "int4"}, everything, "quantization = int4"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(whole))
        check(tmp_path / "model.safetensors", refused, cause)
    (tmp_path / "config.json").write_text("{")
    check(tmp_path / "model.safetensors", everything, "config.json is not JSON")
    (tmp_path / "config.json").unlink()
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_SVD"}}')
    check(tmp_path, quantised, "quant_algo = NVFP4_SVD")


def test_a_rotation_spares_only_the_modules_that_it_names_in_full(check, tmp_path):
    write_single(tmp_path, GOOD | modelopt("block.q", LAYER))
    for ignored in "block", "q":
        config = {"quantization_config": transform("input", ["block.q"], [ignored])}
        (tmp_path / "config.json").write_text(json.dumps(config))
        check(tmp_path, ["block.q"], "rotation at run time")


def test_square_experts_of_a_family_that_transposes_them_are_refused(check, tmp_path):
    codes, scales = np.ones((2, 256, 256), float8_e4m3fn), np.ones((2, 2, 2), "f4")
    write_single(tmp_path, GOOD | {"up_proj": codes, "up_proj_scale_inv": scales})
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_vl_moe"}')
    check(tmp_path, ["up_proj"], "transposed")


def test_files_are_chosen_as_transformers_chooses_them(check, daemon, tmp_path):
    old = modelopt("a", Nvfp4.draw(RNG))
    write_sharded(tmp_path, GOOD | old)
    path = write_single(tmp_path, GOOD)
    check(tmp_path, [])
    path.rename(tmp_path / "named.safetensors")
    write_single(tmp_path, GOOD | old)
    (tmp_path / "config.json").write_text('{"transformers_weights": "named.safetensors"}')
    check(tmp_path, [])
    (tmp_path / "adapter_config.json").write_text("{}")
    for path in tmp_path, tmp_path / "named.safetensors":
        check(path, ["a", "b", "plain"], "adds an adapter")


@pytest.mark.parametrize("pickled", ["pytorch_model.bin", "pytorch_model.bin.index.json"])
def test_a_stray_file_does_not_stand_in_for_pickled_weights(check, daemon, tmp_path, pickled):
    save_file(GOOD, tmp_path / "model.fp16.safetensors")
    (tmp_path / pickled).write_text("{}")
    assert f"would load {pickled}" in ctl(daemon, "load", tmp_path, status=1).stderr
    check(tmp_path / "model.fp16.safetensors", [])
    (tmp_path / pickled).unlink()
    check(tmp_path, [])


def test_an_index_that_git_has_not_fetched_says_so(daemon, tmp_path):
    (tmp_path / INDEX).write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    assert "git lfs pull" in ctl(daemon, "load", tmp_path, status=1).stderr


def test_a_tensor_that_the_index_does_not_give_to_its_shard_refuses_its_layer(check, tmp_path):
    weight_map = dict.fromkeys(GOOD, "one") | {"other": "two"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    save_file(GOOD, tmp_path / "one")
    for name, listed in ("a.bias", "no shard"), ("a.weight_scale_2", "one"):
        save_file({"other": PLAIN[0], name: PLAIN[:, 0].copy()}, tmp_path / "two")
        check(tmp_path, ["a"], f"'{name}' is in two, but the index gives it to {listed}")


def test_one_shard_gives_only_the_layers_that_are_whole_in_it(check, daemon, tmp_path):
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    save_file(GOOD, tmp_path / first)
    weight_map = dict.fromkeys(GOOD, first) | {"b.bias": second}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    check(tmp_path / first, ["b"], f"'b.bias' is in another shard, {second}")
    (tmp_path / INDEX).unlink()
    check(tmp_path / first, ["a", "b", "plain"], "one shard of several")
    assert "one shard of several" in refusal(daemon, tmp_path)


def test_every_dtype_of_safetensors_loads(daemon, tmp_path):
    bits = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "C64": 64, "BOOL": 8, "BF16": 16}
    bits |= {f"F8_{kind}": 8 for kind in ("E5M2", "E4M3", "E8M0", "E4M3FNUZ", "E5M2FNUZ")}
    bits |= {f"{kind}{n}": n for kind in "IUF" for n in (8, 16, 32, 64) if f"{kind}{n}" != "F8"}
    header, end = {}, 0
    for dtype, size in bits.items():
        for shape in [3, 8], [8, 3]:
            start, end = end, end + 3 * size
            header[f"{dtype}{shape}"] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [start, end],
            }
    ctl(daemon, "load", write_header(tmp_path / "all", header, end))
    listed = json.loads(ctl(daemon, "ls", "--json").stdout)
    assert sum(each["bytes"] for each in listed) == end
    assert len({each["dtype"] for each in listed}) == len(bits)
