"""NVFP4 weights. Each function takes PyTorch's tensors, on any device, or numpy's arrays."""

from collections.abc import Mapping
from typing import Any

from . import _arrays, _checkpoint, _dtypes, errors
from ._signatures import Array

_GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LARGEST_SCALE = 448.0
_TILE_ROWS, _TILE_GROUPS = 128, 4


def _require_bytes(name: str, array: Array, dtype: str) -> None:
    if _dtypes.name_of(array.dtype) not in (dtype, "u8"):
        raise errors.BadArgument(f"{name}: got {array.dtype}, needs {dtype} or u8")


def _by_row(alpha: Array, rows: tuple[int, ...]) -> Array:
    """`alpha` as nvfp4_gemv takes it, ready to multiply the matrices with."""
    shape = tuple(getattr(alpha, "shape", ()))
    if shape in ((), (1,)):
        return alpha
    experts = rows[0] if len(rows) == 2 else 1
    if (1,) * (2 - len(shape)) + shape not in ((experts, 1), (experts, rows[-1])):
        raise errors.BadArgument(f"alpha: got {list(shape)}, needs [], [E, 1] or [E, M]")
    return alpha.reshape(*rows[:-1], -1, 1)


def quantize(weight: Array) -> dict[str, Array]:
    """[M, K] or [E, M, K] as the `w`, `w_scale` and `alpha` of nvfp4_gemv, rounded to nearest even.

    Each matrix has one `alpha`, which puts its largest block scale at the top of e4m3's range.
    """
    xp, shape = _arrays.namespace(weight), tuple(weight.shape)
    if len(shape) not in (2, 3) or 0 in shape or shape[-1] % _GROUP:
        raise errors.BadArgument(
            f"weight: got {list(shape)}, needs [M, K] or [E, M, K] with K a multiple of {_GROUP}"
        )
    if weight.dtype.itemsize == 1:
        raise errors.BadArgument(
            f"weight: got {weight.dtype}, needs 16 bits or more: dequantise it first"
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
    _require_bytes("w", w, "e2m1")
    _require_bytes("w_scale", w_scale, "e4m3")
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
    return values.reshape(*w.shape[:-1], -1) * _by_row(alpha, tuple(w.shape[:-1]))


def block_scales(scales: Array) -> Array:
    """Plain scales [..., rows, K/16] as those of scale_layout="blocked", [..., bytes]."""
    _require_bytes("scales", scales, "e4m3")
    *first, rows, groups = scales.shape
    down, across = -(-rows // _TILE_ROWS), -(-groups // _TILE_GROUPS)
    padded = _arrays.empty_beside(scales, (*first, down * _TILE_ROWS, across * _TILE_GROUPS), "u8")
    padded[...] = 0
    padded[..., :rows, :groups] = _arrays.retyped(scales, "u8")
    tiles = padded.reshape(-1, down, _TILE_ROWS // 32, 32, across, _TILE_GROUPS)
    return _arrays.retyped(_arrays.permute(tiles, 0, 1, 4, 3, 2, 5).reshape(*first, -1), "e4m3")


def from_checkpoint(
    tensors: Mapping[str, Any], layer: str, config: Mapping[str, Any] | None = None
) -> dict[str, Array]:
    """A linear layer of a ModelOpt or compressed-tensors checkpoint, as arguments of nvfp4_gemv.

    It is refused, with the cause, unless all its tensors are understood. Pass the contents of
    config.json too: only that tells of a rotation that the layer's input needs.
    """
    start = f"{layer}." if layer else ""
    parts = sorted(name.removeprefix(start) for name in _checkpoint.names_from(tensors, start))
    if layer in tensors or any(part.lstrip(".").startswith("weight_") for part in parts):
        op, arguments = _checkpoint.read_layer(tensors, layer, config)
        if op == "nvfp4_gemv":
            return arguments
    raise errors.NotFound(f"'{layer}' is no NVFP4 layer: it has {parts or 'no tensor'}")
