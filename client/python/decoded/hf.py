"""From the layouts of Hugging Face's modules to the ops'. For PyTorch's tensors or numpy's."""

from collections.abc import Mapping

from . import _arrays, _dtypes, errors, nvfp4
from ._signatures import Array

_HEAD, _LATENT, _ROPE = 128, 512, 64


def _by_kind(weight: Array, key_heads: int, sizes: list[int]) -> list[Array]:
    """Rows come key head by key head, each with so many of every kind. Gives each kind's."""
    grouped = weight.reshape(key_heads, sum(sizes), -1)
    starts = [sum(sizes[:at]) for at in range(len(sizes) + 1)]
    kinds = [grouped[:, start:end] for start, end in zip(starts, starts[1:], strict=False)]
    return [kind.reshape(-1, weight.shape[-1]) for kind in kinds]


def _projection(weights: Mapping[str, Array], name: str) -> Array:
    """Its matrix, or the arguments of an NVFP4 layer."""
    if f"{name}.weight_scale" in weights:
        return nvfp4.from_checkpoint(weights, name)
    matrix = weights[f"{name}.weight"]
    if matrix.dtype.itemsize == 1:
        raise errors.BadArgument(f"{name}: got {matrix.dtype}, needs NVFP4 or 16 bits or more")
    return matrix


def _by_row(layer: Mapping[str, Array]) -> list[Array]:
    """An NVFP4 layer's codes, scales and alpha, each with a row for every output."""
    alphas = _arrays.empty_beside(layer["w"], (layer["w"].shape[0], 1), "f32")
    alphas[...] = layer["alpha"].reshape(-1, 1)
    return [_arrays.retyped(layer["w"], "u8"), _arrays.retyped(layer["w_scale"], "u8"), alphas]


def _join(qkvz: Array, ba: Array, key_heads: int, share: int) -> Array:
    def join(first: Array, second: Array) -> Array:
        rows = _by_kind(first, key_heads, [_HEAD, _HEAD, share * _HEAD, share * _HEAD])
        rows += _by_kind(second, key_heads, [share, share])
        return _arrays.namespace(first).concatenate(rows)

    if isinstance(qkvz, dict) and isinstance(ba, dict):
        w, scales, alphas = map(join, _by_row(qkvz), _by_row(ba))
        return {"w": w, "w_scale": _arrays.retyped(scales, "e4m3"), "alpha": alphas[:, 0]}
    if isinstance(qkvz, dict):
        qkvz = _arrays.cast(nvfp4.dequantize(**qkvz), _dtypes.name_of(ba.dtype))
    if isinstance(ba, dict):
        ba = _arrays.cast(nvfp4.dequantize(**ba), _dtypes.name_of(qkvz.dtype))
    return join(qkvz, ba)


def gated_delta_net(weights: Mapping[str, Array]) -> dict[str, Array]:
    """The state_dict of a Qwen3NextGatedDeltaNet, with H key heads and HV value heads.

    `in_proj` joins its two input projections. Its rows are `mixed_qkv` ((2H + HV) * 128),
    `output_gate` (HV * 128), `b` (HV) and `a` (HV). The rest is `out_proj`, gdn_conv's weight
    `conv`, and `a_log`, `dt_bias` and `norm_weight`.

    A projection in NVFP4 comes as a layer, for nvfp4_gemv. If only one of the two input projections
    is, it is widened to the other's type.
    """
    qkvz = _projection(weights, "in_proj_qkvz")
    shape = (qkvz["w"] if isinstance(qkvz, dict) else qkvz).shape
    value_heads = weights["A_log"].shape[0]
    key_heads = shape[0] // (2 * _HEAD) - value_heads
    if tuple(weights["norm.weight"].shape) != (_HEAD,) or key_heads < 1 or value_heads % key_heads:
        raise errors.BadArgument(
            f"got in_proj_qkvz {list(shape)} for {value_heads} value heads, needs heads of 128"
        )
    ba, share = _projection(weights, "in_proj_ba"), value_heads // key_heads
    return {
        "in_proj": _join(qkvz, ba, key_heads, share),
        "out_proj": _projection(weights, "out_proj"),
        "conv": weights["conv1d.weight"][:, 0],
        "a_log": _arrays.cast(weights["A_log"], "f32"),
        "dt_bias": weights["dt_bias"],
        "norm_weight": weights["norm.weight"],
    }


def recurrent_state(state: Array) -> Array:
    """[B, HV, k, v] as slots of gdn_decode's `state`, or those back again."""
    return _arrays.contiguous(state.swapaxes(-1, -2))


def conv_state(state: Array) -> Array:
    """[B, C, 4 or 3] as the first three rows of slots of gdn_conv's `conv_state`."""
    return _arrays.contiguous(state[..., -3:].swapaxes(-1, -2))


def absorb_kv_b(weight: Array, heads: int, key_size: int = _HEAD) -> tuple[Array, Array]:
    """DeepSeek's kv_b_proj as the matrices around mla_decode, one for each head.

    The first, [H, key_size, 512], takes a query's part without RoPE to the first 512 values of `q`.
    The second, [H, 512, value size], takes `out` to the input of o_proj.
    """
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
    return _arrays.namespace(latents).concatenate([latents[:, 0], rotated_keys[:, 0]], -1)
