"""NVFP4 weights. Each function takes PyTorch's tensors, on any device, or numpy's arrays."""

import warnings
from collections.abc import Mapping
from typing import Any

from . import _arrays, _dtypes, errors
from ._signatures import Array

_GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LARGEST_SCALE = 448.0
_TILE_ROWS, _TILE_GROUPS = 128, 4
_PARTS = (
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "weight_global_scale",
    "bias",
    "pre_quant_scale",
)


def quantize(weight: Array) -> dict[str, Array]:
    """[M, K] or [E, M, K] as the `w`, `w_scale` and `alpha` of nvfp4_gemv, rounded to nearest even.

    Each matrix has one `alpha`, which puts its largest block scale at the top of e4m3's range.
    """
    xp, shape = _arrays.namespace(weight), tuple(weight.shape)
    if len(shape) not in (2, 3) or 0 in shape or shape[-1] % _GROUP:
        raise errors.BadArgument(
            f"weight: got {list(shape)}, needs [M, K] or [E, M, K] with K a multiple of {_GROUP}"
        )
    values = _arrays.cast(weight.detach() if _arrays.is_torch(weight) else weight, "f32")
    blocks = values.reshape(-1, shape[-2], shape[-1] // _GROUP, _GROUP)
    peaks = xp.amax(abs(blocks), -1)
    if not xp.isfinite(peaks).all():
        raise errors.BadArgument("weight: got NaN or infinity, which NVFP4 cannot hold")
    alpha = xp.clip(xp.amax(peaks, (1, 2)) / (_MAGNITUDES[-1] * _LARGEST_SCALE), 2.0**-100, None)
    wanted = peaks / (_MAGNITUDES[-1] * alpha[:, None, None])
    scales = _arrays.cast(xp.clip(wanted, 2.0**-9, _LARGEST_SCALE), "e4m3")

    sizes = abs(blocks) / (_arrays.cast(scales, "f32") * alpha[:, None, None])[..., None]
    codes = _arrays.cast(blocks < 0, "u8") * 8
    for code in range(1, len(_MAGNITUDES)):
        middle = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
        codes += sizes > middle if code % 2 else sizes >= middle
    codes = codes.reshape(shape)
    return {
        "w": _arrays.contiguous(codes[..., 0::2] | codes[..., 1::2] << 4),
        "w_scale": _arrays.contiguous(scales.reshape(*shape[:-1], -1)),
        "alpha": alpha.reshape((-1, 1) if len(shape) == 3 else ()),
    }


def dequantize(w: Array, w_scale: Array, alpha: Array = 1.0) -> Array:
    """The float32 matrix that nvfp4_gemv multiplies by, from plain scales. Use it for prefill."""
    xp, packed = _arrays.namespace(w), _arrays.retyped(w, "u8")
    if tuple(w_scale.shape) != (*w.shape[:-1], w.shape[-1] * 2 / _GROUP):
        raise errors.BadArgument(
            f"w_scale: got {list(w_scale.shape)}, needs one for 8 bytes of w {list(w.shape)}"
        )
    table = _arrays.empty_beside(w, (16,), "f32")
    table[:] = xp.asarray([*_MAGNITUDES, *(-each for each in _MAGNITUDES)])
    codes = _arrays.cast(xp.stack([packed & 15, packed >> 4], -1), "i32")
    scales = _arrays.cast(_arrays.retyped(w_scale, "e4m3"), "f32")
    values = table[codes].reshape(*scales.shape, _GROUP) * scales[..., None]
    per_row = alpha[..., None] if getattr(alpha, "ndim", 0) else alpha
    return values.reshape(*w.shape[:-1], -1) * per_row


def block_scales(scales: Array) -> Array:
    """Plain scales [..., rows, K/16] as those of scale_layout="blocked", [..., bytes]."""
    *first, rows, groups = scales.shape
    down, across = -(-rows // _TILE_ROWS), -(-groups // _TILE_GROUPS)
    padded = _arrays.empty_beside(scales, (*first, down * _TILE_ROWS, across * _TILE_GROUPS), "u8")
    padded[...] = 0
    padded[..., :rows, :groups] = _arrays.retyped(scales, "u8")
    tiles = padded.reshape(-1, down, _TILE_ROWS // 32, 32, across, _TILE_GROUPS)
    return _arrays.retyped(_arrays.permute(tiles, 0, 1, 4, 3, 2, 5).reshape(*first, -1), "e4m3")


def from_checkpoint(tensors: Mapping[str, Any], layer: str) -> dict[str, Array]:
    """A linear layer of a ModelOpt or compressed-tensors checkpoint, as arguments of nvfp4_gemv."""
    # Looked up by name, since a model of experts has tens of thousands of layers.
    starts = [f"{layer}."] if layer else ["", "."]
    parts = {part: start + part for start in starts for part in _PARTS if start + part in tensors}
    if {"weight", "weight_scale", "weight_scale_2"} <= parts.keys():
        w, alpha = tensors[parts["weight"]], _arrays.cast(tensors[parts["weight_scale_2"]], "f32")
    elif {"weight_packed", "weight_scale", "weight_global_scale"} <= parts.keys():
        w = tensors[parts["weight_packed"]]
        alpha = _arrays.cast(1 / _arrays.cast(tensors[parts["weight_global_scale"]], "f32"), "f32")
    else:
        found = {name.rpartition(".")[2] for name in tensors if name.rpartition(".")[0] == layer}
        raise errors.NotFound(f"'{layer}' is no NVFP4 layer: it has {sorted(found) or 'no tensor'}")
    if _dtypes.name_of(w.dtype) not in ("u8", "e2m1"):
        raise errors.BadArgument(f"'{layer}' has {w.dtype} weights, and NVFP4's are packed bytes")
    if "pre_quant_scale" in parts:
        warning = f"layer '{layer}' has a pre_quant_scale: multiply x by it before each call"
        warnings.warn(warning, stacklevel=2)
    made = {"w": w, "w_scale": tensors[parts["weight_scale"]], "alpha": alpha}
    return made | ({"bias": tensors[parts["bias"]]} if "bias" in parts else {})
