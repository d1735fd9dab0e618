"""From the layouts of Hugging Face's modules to the ops'. For PyTorch's tensors or numpy's."""

from collections.abc import Mapping
from typing import Any

from . import _arrays, _checkpoint, _dtypes, errors, nvfp4
from ._signatures import Array

Layer = dict[str, Array]

_HEAD, _LATENT, _ROPE, _FP8_BLOCK = 128, 512, 64, 128
_INTERLEAVED = ("in_proj_qkvz", "in_proj_ba")
_SEPARATE = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_GDN_VECTORS = ("conv1d.weight", "A_log", "dt_bias", "norm.weight")


def _floats(name: str, array: Array, *accepted: str) -> Array:
    """`array` in one of the dtypes that an op accepts: its own, or else the first."""
    dtype = _dtypes.name_of(array.dtype)
    if dtype not in ("bf16", "f16", "f32", "f64"):
        raise errors.BadArgument(
            f"{name}: got {array.dtype}, needs floats of 16 bits or more: dequantise it first"
        )
    return array if dtype in accepted else _arrays.cast(array, accepted[0])


def _projection(weights: Mapping[str, Array], name: str, config: Mapping[str, Any] | None) -> Layer:
    alone = _checkpoint.names_from(weights, f"{name}.") == [f"{name}.weight"]
    if alone:
        weights = {f"{name}.weight": _floats(name, weights[f"{name}.weight"], "bf16", "f16")}
    if alone and config is None:
        return {"w": weights[f"{name}.weight"]}
    return _checkpoint.read_layer(weights, name, config)[1]


def _by_row(layer: Layer) -> Layer:
    """A layer's tensors, each with a row for every output, and bytes as u8."""
    w, rows = layer["w"], layer["w"].shape[0]
    if w.dtype.itemsize > 1:
        return layer
    made = {"w": _arrays.retyped(w, "u8")}
    if "alpha" in layer:
        made["alpha"] = _arrays.empty_beside(w, (rows, 1), "f32")
        made["alpha"][...] = layer["alpha"].reshape(-1, 1)
    if (scales := layer.get("w_scale")) is not None and scales.dtype.itemsize == 1:
        made["w_scale"] = _arrays.retyped(scales, "u8")
    elif scales is not None:
        height = 1 if len(scales) == rows else _FP8_BLOCK
        made["w_scale"] = scales[[row // height for row in range(rows)]]
    return made


def _format(layer: Layer) -> tuple[str, ...]:
    return (_dtypes.name_of(layer["w"].dtype).replace("e2m1", "u8"), *sorted(layer))


def _widened(layer: Layer, dtype: str) -> Layer:
    w, parts = layer["w"], _by_row(layer)
    if _format(layer)[0] == "u8":
        w = nvfp4.dequantize(**layer)
    elif "alpha" in parts:
        w = _arrays.cast(w, "f32") * parts["alpha"]
    elif "w_scale" in parts:
        blocks = [column // _FP8_BLOCK for column in range(w.shape[1])]
        w = _arrays.cast(w, "f32") * parts["w_scale"][:, blocks]
    return {"w": _arrays.cast(w, dtype)}


def _join(layers: list[Layer], sizes: list[list[int]], groups: int) -> Layer:
    """Each layer's rows come in `groups`, each with so many of every kind. Sorts them by kind."""
    if len({_format(layer) for layer in layers}) > 1:
        plain = {_format(layer)[0] for layer in layers} & {"bf16", "f16"}
        layers = [_widened(layer, min(plain, default="bf16")) for layer in layers]
    pieces: dict[str, list[Array]] = {}
    for layer, kinds in zip(layers, sizes, strict=True):
        for name, array in _by_row(layer).items():
            grouped = array.reshape(groups, sum(kinds), -1)
            for at, size in enumerate(kinds):
                kind = grouped[:, sum(kinds[:at]) :][:, :size]
                pieces.setdefault(name, []).append(kind.reshape(-1, array.shape[-1]))
    xp, dtype = _arrays.namespace(layers[0]["w"]), _format(layers[0])[0]
    joined = {name: xp.concatenate(each) for name, each in pieces.items()}
    joined["w"] = _arrays.retyped(joined["w"], dtype)
    if dtype == "u8":
        joined["w_scale"] = _arrays.retyped(joined["w_scale"], "e4m3")
    return joined | ({"alpha": joined["alpha"][:, 0]} if "alpha" in joined else {})


def _in_proj(inputs: dict[str, Layer], value_heads: int) -> Layer:
    rows = [layer["w"].shape[0] for layer in inputs.values()]
    key_heads = (sum(rows) - 2 * value_heads) // (2 * _HEAD) - value_heads
    share = value_heads // max(key_heads, 1)
    if tuple(inputs) == _INTERLEAVED:
        sizes, groups = [[_HEAD, _HEAD, share * _HEAD, share * _HEAD], [share, share]], key_heads
    else:
        qkv = (2 * key_heads + value_heads) * _HEAD
        sizes, groups = [[qkv], [value_heads * _HEAD], [value_heads], [value_heads]], 1
    if key_heads < 1 or value_heads % key_heads or rows != [groups * sum(each) for each in sizes]:
        raise errors.BadArgument(
            f"got {dict(zip(inputs, rows, strict=True))} rows for {value_heads} value heads, "
            "needs heads of 128"
        )
    if any("bias" in layer for layer in inputs.values()):
        raise errors.BadArgument("got an input projection with a bias, needs none")
    return _join(list(inputs.values()), sizes, groups)


def gated_delta_net(
    weights: Mapping[str, Array], config: Mapping[str, Any] | None = None, name: str | None = None
) -> dict[str, Array]:
    """The state_dict of Qwen3-Next's or Qwen3.5's GatedDeltaNet, with H key and HV value heads.

    `in_proj` joins its input projections. Its rows are `mixed_qkv` ((2H + HV) * 128),
    `output_gate` (HV * 128), `b` (HV) and `a` (HV). The rest is `out_proj`, gdn_conv's weight
    `conv`, and `a_log`, `dt_bias` and `norm_weight`.

    A quantised projection comes as a layer: for nvfp4_gemv, or for fp8_gemv if its `w` is e4m3.
    Input projections of different formats are widened to 16 bits, and f32 ones rounded to bf16.
    `config` is as in nvfp4.from_checkpoint. It needs the module's `name` in the checkpoint.
    """
    if config is not None and not name:
        raise errors.BadArgument(
            "name: missing; a config picks layers by it, as in 'model.layers.0.linear_attn'"
        )
    start = f"{name}." if name else ""
    placed = {start + key: array for key, array in weights.items()}
    names = _INTERLEAVED if _checkpoint.names_from(weights, "in_proj_qkvz.") else _SEPARATE
    modules = {*names, "out_proj"}
    found = {key if key in _GDN_VECTORS else key.partition(".")[0] for key in weights}
    if odd := sorted(found ^ {*modules, *_GDN_VECTORS}):
        raise errors.BadArgument(
            f"got {sorted(weights)}, needs the tensors of a GatedDeltaNet: it differs in {odd}"
        )
    if (norm := tuple(weights["norm.weight"].shape)) != (_HEAD,):
        raise errors.BadArgument(f"got a norm.weight of {list(norm)}, needs heads of 128")
    inputs = {key: _projection(placed, start + key, config) for key in names}
    layers = {
        "in_proj": _in_proj(inputs, weights["A_log"].shape[0]),
        "out_proj": _projection(placed, f"{start}out_proj", config),
    }
    return {key: layer if len(layer) > 1 else layer["w"] for key, layer in layers.items()} | {
        "conv": _floats("conv1d", weights["conv1d.weight"][:, 0], "f32", "bf16", "f16"),
        "a_log": _floats("A_log", weights["A_log"], "f32"),
        "dt_bias": _floats("dt_bias", weights["dt_bias"], "f32", "bf16", "f16"),
        "norm_weight": _floats("norm", weights["norm.weight"], "f32", "bf16"),
    }


def recurrent_state(state: Array) -> Array:
    """[B, HV, k, v] as slots of gdn_decode's `state`, or those back again."""
    return _arrays.contiguous(_floats("state", state, "f32", "bf16").swapaxes(-1, -2))


def conv_state(state: Array) -> Array:
    """[B, C, 4 or 3] as the first three rows of slots of gdn_conv's `conv_state`."""
    return _arrays.contiguous(_floats("state", state[..., -3:], "bf16").swapaxes(-1, -2))


def absorb_kv_b(weight: Array, heads: int, key_size: int = _HEAD) -> tuple[Array, Array]:
    """DeepSeek's kv_b_proj as the matrices around mla_decode, one for each head.

    The first, [H, key_size, 512], takes a query's part without RoPE to the first 512 values of `q`.
    The second, [H, 512, value size], takes `out` to the input of o_proj.
    """
    if isinstance(weight, Mapping):
        raise errors.BadArgument("weight: got a layer, needs a matrix: dequantise it first")
    weight = _floats("weight", weight, "f32", "bf16", "f16", "f64")
    if (
        weight.shape[-1] != _LATENT
        or weight.shape[0] % heads
        or weight.shape[0] <= heads * key_size
    ):
        raise errors.BadArgument(
            f"weight: got {list(weight.shape)}, needs [{heads} * ({key_size} + value size), 512]"
        )
    by_head = weight.reshape(heads, -1, _LATENT)
    return by_head[:, :key_size], by_head[:, key_size:].swapaxes(1, 2)


def latent_rows(latents: Array, rotated_keys: Array) -> Array:
    """DeepSeek-V3's cached keys [B, 1, T, 512] and values [B, 1, T, 64] as [B, T, 576]."""
    if (latents.shape[1], latents.shape[-1], rotated_keys.shape[-1]) != (1, _LATENT, _ROPE):
        raise errors.BadArgument(
            f"got a cache of {list(latents.shape)} and {list(rotated_keys.shape)}, needs the "
            "compressed one, [B, 1, T, 512] and [B, 1, T, 64], which recent transformers keep"
        )
    parts = [_floats("cache", part[:, 0], "bf16", "f16") for part in (latents, rotated_keys)]
    return _arrays.namespace(latents).concatenate(parts, -1)
