"""decoded.nvfp4, and decoded.hf with numpy. test_examples.py holds hf to the real modules."""

import ml_dtypes
import numpy as np
import pytest
from kits import BF16, E4M3
from problems import E2M1, assert_close, normal, packed, unpack, wide

import decoded
from decoded import hf, nvfp4


@pytest.mark.parametrize("shape", [(24, 64), (3, 8, 32)])
def test_quantising_takes_the_nearest_value(kit, shape):
    weight = normal(1, *shape, dtype=np.float32) * 10 ** normal(2, *shape[:-1], 1, dtype=np.float32)
    weight[..., 0, :16] = 0
    layer = nvfp4.quantize(kit.put(weight))
    w, scales, alpha = (kit.get(layer[name]) for name in ("w", "w_scale", "alpha"))
    unit = wide(scales).repeat(16, -1) * wide(alpha)[..., None]
    got = unpack(w, scales) * wide(alpha)[..., None]
    best = np.abs(weight[..., None] - unit[..., None] * E2M1).min(-1)
    assert (np.abs(got - weight) <= best + 1e-5 * unit).all()
    assert (wide(scales).max((-1, -2)) == 448).all()
    peaks = np.abs(weight).reshape(*scales.shape, 16).max(-1) / wide(alpha)[..., None]
    assert np.allclose(wide(scales), peaks / 6, rtol=2**-4, atol=2**-9)
    assert_close(kit.get(nvfp4.dequantize(**layer)), got, 1e-6)

    x = normal(3, 2, shape[-1])
    out = decoded.ops.nvfp4_gemv(x=kit.put(x), **layer, out_dtype="f32")
    assert_close(kit.get(out), wide(x) @ got.swapaxes(-1, -2), 1e-4)


def test_ties_go_to_even_and_zeros_stay(kit):
    ties = np.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]])
    weight = np.concatenate([ties, -ties], 1)
    got = kit.get(nvfp4.dequantize(**nvfp4.quantize(kit.put(weight * 448))))
    assert np.array_equal(got / 448, wide(weight.astype(ml_dtypes.float4_e2m1fn)))
    assert not kit.get(nvfp4.dequantize(**nvfp4.quantize(kit.put(weight * 0)))).any()


@pytest.mark.parametrize(
    "weight", [np.ones((4, 24)), np.ones(16), np.full((1, 16), np.inf), np.ones((1, 16), "u1")]
)
def test_weights_that_nvfp4_cannot_hold(kit, weight):
    with pytest.raises(decoded.BadArgument, match="weight: got"):
        nvfp4.quantize(kit.put(weight))


def test_blocked_scales_give_the_same_product(kit):
    (w, scales), x = packed(1, 2, 130, 80), normal(2, 1, 80)
    blocked = nvfp4.block_scales(kit.put(scales))
    given = dict(w=kit.put(w), x=kit.put(x), w_scale=blocked, scale_layout="blocked")
    assert_close(kit.get(decoded.ops.nvfp4_gemv(**given)), wide(x) @ unpack(w, scales).mT)


def test_both_checkpoint_conventions(kit):
    (w, scales), x, bias = packed(1, 8, 32), normal(2, 1, 32), normal(3, 8)
    tensors = {"a.weight": w, "a.weight_scale": scales, "a.weight_scale_2": np.array(0.25, "f4")}
    tensors |= {"b.weight_packed": w, "b.weight_scale": scales, "b.bias": bias}
    tensors |= {"b.weight_global_scale": np.array([4], "f4"), "c.weight": scales.astype(E4M3)}
    tensors, product = kit.put_all(tensors), wide(x) @ unpack(w, scales).T / 4
    for layer, expected in (("a", product), ("b", product + wide(bias))):
        out = decoded.ops.nvfp4_gemv(x=kit.put(x), **nvfp4.from_checkpoint(tensors, layer))
        assert_close(kit.get(out), expected)
    with pytest.raises(decoded.NotFound, match=r"'c' is no NVFP4 layer: it has \['weight'\]"):
        nvfp4.from_checkpoint(tensors, "c")
    for name, tensor, cause in [
        ("a.pre_quant_scale", x, "layer 'a': it has 'a.pre_quant_scale'"),
        ("a.lora_A.weight", x, "it has 'a.lora_A.weight'"),
        ("a.weight_scale_2", np.array(0, "f4"), "'a.weight_scale_2' is 0"),
        ("a.weight_scale_2", np.array(np.nan, BF16), "'a.weight_scale_2' is nan"),
    ]:
        with pytest.raises(decoded.BadArgument, match=cause):
            nvfp4.from_checkpoint(tensors | {name: kit.put(tensor)}, "a")
    with pytest.raises(decoded.BadArgument, match="rotate = true"):
        nvfp4.from_checkpoint(tensors, "a", {"quantization_config": {"rotate": True}})


def test_a_large_dict_is_searched_anew_once_it_changes():
    w, scales = packed(1, 8, 32)
    tensors = {f"{n}.weight": w for n in range(3000)}
    tensors |= {"7.weight_scale": scales, "7.weight_scale_2": np.float32(2), "7.input_scale": w}
    assert nvfp4.from_checkpoint(tensors, "7")["alpha"] == 2
    tensors["7.svdquant_lora_a"] = tensors.pop("7.input_scale")
    with pytest.raises(decoded.BadArgument, match="svdquant_lora_a"):
        nvfp4.from_checkpoint(tensors, "7")


def test_stacked_experts_keep_their_own_global_scales(kit):
    (w, scales), x, alphas = packed(1, 16, 16, 32), normal(2, 1, 32), np.arange(1, 17, dtype="f4")
    tensors = {"u.weight": w, "u.weight_scale": scales, "u.weight_scale_2": alphas}
    layer, wanted = nvfp4.from_checkpoint(kit.put_all(tensors), "u"), unpack(w, scales)
    wanted *= alphas[:, None, None]
    assert_close(kit.get(nvfp4.dequantize(**layer)), wanted, 1e-6)
    assert_close(kit.get(decoded.ops.nvfp4_gemv(x=kit.put(x), **layer)), wide(x) @ wanted.mT)
    with pytest.raises(decoded.BadArgument, match=r"alpha: got \[16\]"):
        nvfp4.dequantize(w, scales, alphas)
    with pytest.raises(decoded.BadArgument, match="w_scale: got float8_e4m3fnuz"):
        nvfp4.dequantize(w, scales.astype(ml_dtypes.float8_e4m3fnuz))


@pytest.mark.parametrize("scale_shapes", [[(), (), None, None], [()] * 4, ["blocks"] * 4])
def test_qwen3_5_projections_follow_each_other(kit, scale_shapes):
    weights = {"conv1d.weight": normal(1, 1024, 1, 4), "norm.weight": normal(2, 128)}
    weights |= {
        "A_log": normal(3, 4),
        "dt_bias": normal(4, 4),
        "out_proj.weight": normal(5, 8, 512),
    }
    wanted = []
    for seed, (kind, rows) in enumerate({"qkv": 1024, "z": 512, "b": 4, "a": 4}.items()):
        name, shape = f"in_proj_{kind}.weight", scale_shapes[seed]
        weights[name], scale = normal(seed, rows, 256), 1
        if shape is not None:
            grid = (-(-rows // 128), 2) if shape else (1, 1)
            scale = 2.0 ** (np.arange(np.prod(grid), dtype="f4").reshape(grid) - seed)
            weights[name], weights[f"{name}_scale"] = weights[name].astype(E4M3), scale
            scale = scale.repeat(128, 0).repeat(128, 1)[:rows] if shape else scale
        wanted.append(wide(weights[name]) * scale)
    got = hf.gated_delta_net(kit.put_all(weights))["in_proj"]
    assert isinstance(got, dict) == (None not in scale_shapes)
    got = {k: wide(kit.get(v)) for k, v in (got if isinstance(got, dict) else {"w": got}).items()}
    scale = got["w_scale"].repeat(128, 1) if "w_scale" in got else np.c_[got.get("alpha", 1)]
    assert np.array_equal(got["w"] * scale, np.concatenate(wanted))
    for extra in "in_proj_z.pre_quant_scale", "conv1d.bias", "in_proj_b.bias":
        with pytest.raises(decoded.BadArgument, match=extra.partition(".")[2] + "|conv1d"):
            hf.gated_delta_net(kit.put_all(weights | {extra: normal(6, 4)}))


def test_qwen3_next_rows_are_sorted_by_kind(kit):
    def labelled(kinds, sizes):
        rows = [kind + head / 2 for head in (0, 1) for kind in np.repeat(kinds, sizes)]
        return np.array(rows, BF16)[:, None]

    weights = {"in_proj_qkvz.weight": labelled([0, 1, 2, 3], [128, 128, 256, 256])}
    weights |= {"in_proj_ba.weight": labelled([4, 5], 2), "conv1d.weight": normal(1, 1024, 1, 4)}
    weights |= {name: normal(2, 4) for name in ("A_log", "dt_bias", "out_proj.weight")}
    made = hf.gated_delta_net(kit.put_all(weights | {"norm.weight": normal(3, 128)}))
    rows = np.repeat(np.arange(12) / 2, [128] * 4 + [256] * 4 + [2] * 4)
    assert np.array_equal(wide(kit.get(made["in_proj"]))[:, 0], rows)
    assert (kit.get(made["a_log"]).dtype, made["conv"].shape) == (np.float32, (1024, 4))


@pytest.mark.parametrize("names", [["qkvz", "ba"], ["qkvz"], ["ba"]])
def test_qwen3_next_in_nvfp4_gives_the_products_of_its_widened_weights(kit, names):
    rest = {"conv1d.weight": normal(1, 512, 1, 4), "norm.weight": normal(2, 128)}
    rest |= {"A_log": normal(3, 4), "dt_bias": normal(4, 4)}
    stored, widened = dict(rest), dict(rest)
    for seed, (name, rows) in enumerate(
        {"in_proj_qkvz": 1536, "in_proj_ba": 8, "out_proj": 8}.items()
    ):
        (w, scales), alpha = packed(seed, rows, 32), np.array(2.0**-seed, "f4")
        widened[f"{name}.weight"] = stored[f"{name}.weight"] = (unpack(w, scales) * alpha).astype(
            BF16
        )
        if name.removeprefix("in_proj_") in [*names, "out_proj"]:
            stored |= {f"{name}.weight": w, f"{name}.weight_scale": scales}
            stored[f"{name}.weight_scale_2"] = alpha
    got, wanted, x = (
        hf.gated_delta_net(kit.put_all(stored)),
        hf.gated_delta_net(widened),
        normal(5, 1, 32),
    )
    assert isinstance(got["in_proj"], dict) == (len(names) == 2)
    for name in ("in_proj", "out_proj"):
        if isinstance(got[name], dict):
            out = decoded.ops.nvfp4_gemv(x=kit.put(x), **got[name], out_dtype="f32")
        else:
            out = decoded.ops.gemv(x=kit.put(x), w=got[name], out_dtype="f32")
        assert_close(kit.get(out), wide(x) @ wide(wanted[name]).T, 1e-4)
    with pytest.raises(decoded.BadArgument, match="out_proj: got .*float8"):
        hf.gated_delta_net(widened | {"out_proj.weight": scales})


def test_a_config_is_held_against_the_modules_full_name():
    weights = {"conv1d.weight": normal(1, 512, 1, 4), "norm.weight": normal(2, 128)}
    weights |= {"A_log": normal(3, 4), "dt_bias": normal(4, 4)}
    for name, rows in {"in_proj_qkvz": 1536, "in_proj_ba": 8, "out_proj": 8}.items():
        weights[f"{name}.weight"] = normal(5, rows, 32)
    step = {"targets": ["re:.*1.linear_attn.out_proj$"], "location": "input"}
    config = {"transform_config": {"config_groups": {"r": {"type": "hadamard", "apply": [step]}}}}
    made = hf.gated_delta_net(weights, config, "model.layers.0.linear_attn")
    assert np.array_equal(made["out_proj"], weights["out_proj.weight"])
    with pytest.raises(decoded.BadArgument, match="out_proj.*rotation"):
        hf.gated_delta_net(weights, config, "model.layers.1.linear_attn")
    with pytest.raises(decoded.BadArgument, match="name: "):
        hf.gated_delta_net(weights, config)
    w, scales = packed(1, 8, 32)
    nameless = {"weight": w, "weight_scale": scales, "weight_scale_2": np.float32(2)}
    with pytest.raises(decoded.BadArgument, match="rotation"):
        nvfp4.from_checkpoint(nameless, "", config)


def test_a_layer_alone_refuses_the_fused_experts_that_load_does():
    codes = np.ones((2, 256, 256), E4M3)
    for shape, config in ((2, 256), None), ((2, 2, 2), {"model_type": "qwen3_vl_moe"}):
        tensors = {"up_proj": codes, "up_proj_scale_inv": np.ones(shape, "f4")}
        with pytest.raises(decoded.BadArgument, match="transposed"):
            nvfp4.from_checkpoint(tensors, "up_proj", config)


def test_layouts_of_other_models_are_refused():
    ones = np.ones((2, 4, 3, 192))
    other = {"in_proj_qkvz.weight": np.ones((768, 1)), "A_log": ones[:, 0], "norm.weight": ones[0]}
    for attempt in (
        lambda: hf.latent_rows(ones, ones),
        lambda: hf.absorb_kv_b(np.ones((512, 256)), 2),
        lambda: hf.absorb_kv_b(np.ones((512, 512), E4M3), 2),
        lambda: hf.conv_state(ones.astype(E4M3)),
        lambda: hf.gated_delta_net(other),
    ):
        with pytest.raises(decoded.BadArgument, match="needs"):
            attempt()
