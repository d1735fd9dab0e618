"""The dtypes of decoded, as numpy, PyTorch and DLPack spell them."""

from typing import Any

import ml_dtypes
import numpy as np

from . import errors

# PyTorch's name, numpy's type and DLPack's code. A packed type that one lacks is bytes there.
_SPELLINGS: dict[str, tuple[str, Any, int]] = {
    "e2m1": ("float4_e2m1fn_x2", np.uint8, 17),
    "e2m3": ("uint8", np.uint8, 15),
    "e3m2": ("uint8", np.uint8, 16),
    "u8": ("uint8", np.uint8, 1),
    "i32": ("int32", np.int32, 0),
    "f32": ("float32", np.float32, 2),
    "f16": ("float16", np.float16, 2),
    "bf16": ("bfloat16", ml_dtypes.bfloat16, 4),
    "e4m3": ("float8_e4m3fn", ml_dtypes.float8_e4m3fn, 10),
    "e8m0": ("float8_e8m0fnu", ml_dtypes.float8_e8m0fnu, 14),
    "e5m2": ("float8_e5m2", ml_dtypes.float8_e5m2, 12),
    "e4m3fnuz": ("float8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz, 11),
    "e5m2fnuz": ("float8_e5m2fnuz", ml_dtypes.float8_e5m2fnuz, 13),
    "c64": ("complex64", np.complex64, 5),
    "bool": ("bool", np.bool_, 6),
    "i8": ("int8", np.int8, 0),
    "i16": ("int16", np.int16, 0),
    "u16": ("uint16", np.uint16, 1),
    "u32": ("uint32", np.uint32, 1),
    "i64": ("int64", np.int64, 0),
    "u64": ("uint64", np.uint64, 1),
    "f64": ("float64", np.float64, 2),
}
TO_TORCH = {name: spelling[0] for name, spelling in _SPELLINGS.items()}
TO_NUMPY = {name: np.dtype(spelling[1]) for name, spelling in _SPELLINGS.items()}
FROM_DLPACK = {(each[2], TO_NUMPY[name].itemsize * 8): name for name, each in _SPELLINGS.items()}
BEYOND_NUMPY = {"bf16", "e4m3", "e5m2", "e8m0", "e2m1", "e4m3fnuz", "e5m2fnuz"}
_FROM_NUMPY = {dtype: name for name, dtype in TO_NUMPY.items()}
FROM_TEXT = {f"torch.{text}": name for name, text in TO_TORCH.items()} | {n: n for n in TO_TORCH}


def name_of(dtype: Any) -> str:
    """Takes decoded's own name, or a dtype of numpy's or PyTorch's."""
    if isinstance(dtype, np.dtype | type):
        name = _FROM_NUMPY.get(np.dtype(dtype))
    else:
        name = FROM_TEXT.get(str(dtype))
    if name is None:
        raise errors.BadArgument(f"got dtype {dtype}, needs one of {', '.join(TO_TORCH)}")
    return name
