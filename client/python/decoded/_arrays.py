"""Taking PyTorch's, numpy's and others' tensors, without importing PyTorch."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _dlpack, _dtypes, _native, errors
from ._view import View
from .tensor import Tensor


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def namespace(array: object) -> Any:
    """The module `torch` for its tensors, else `numpy`."""
    return sys.modules["torch"] if is_torch(array) else np


def dtype_for(array: object, dtype: str) -> Any:
    """The dtype as the library of `array` spells it."""
    if is_torch(array):
        return getattr(namespace(array), _dtypes.TO_TORCH[dtype])
    return _dtypes.TO_NUMPY[dtype]


def cast(array: Any, dtype: str) -> Any:
    wanted = dtype_for(array, dtype)
    return array.to(wanted) if is_torch(array) else np.asarray(array, wanted)


def retyped(array: Any, dtype: str) -> Any:
    return array.view(dtype_for(array, dtype))


def permute(array: Any, *axes: int) -> Any:
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(*axes)


def contiguous(array: Any) -> Any:
    if is_torch(array):
        return array.contiguous()
    return np.asarray(array, order="C") if isinstance(array, np.ndarray) else array


def empty_beside(array: Any, shape: Sequence[int], dtype: str) -> Any:
    """PyTorch's on the device of `array` if that is PyTorch's, else numpy's."""
    if is_torch(array):
        return array.new_empty(shape, dtype=dtype_for(array, dtype))
    return np.empty(shape, _dtypes.TO_NUMPY[dtype])


def _view_of_torch(tensor: Any) -> View:
    if not (tensor.is_cuda or tensor.is_cpu) or tensor.layout != sys.modules["torch"].strided:
        raise errors.BadArgument(
            f"got {tensor.layout} on {tensor.device}, needs a dense tensor on the CPU or a GPU"
        )
    if tensor.is_neg():
        raise errors.BadArgument("got a view whose sign is still to be changed: use resolve_neg()")
    dtype, device = _dtypes.name_of(tensor.dtype), tensor.get_device() if tensor.is_cuda else None
    shape, storage = tuple(tensor.shape), tensor.untyped_storage()
    return View(dtype, shape, tensor.stride(), tensor.data_ptr(), None, device, storage)


def _view_of_numpy(array: np.ndarray[Any, Any]) -> View:
    dtype, size = _dtypes.name_of(array.dtype), array.itemsize
    if any(stride % size for stride in array.strides):
        raise errors.BadArgument(f"got strides of {array.strides} bytes, needs whole elements")
    strides, address = tuple(stride // size for stride in array.strides), array.ctypes.data
    return View(dtype, array.shape, strides, address, None, None, array, array.flags.writeable)


def view_of(array: Any) -> View:
    if isinstance(array, View):
        return array
    if isinstance(array, Tensor):
        return array._view
    if is_torch(array):
        view = _view_of_torch(array)
    elif isinstance(array, np.ndarray | np.generic):
        view = _view_of_numpy(np.asarray(array))
    elif hasattr(array, "__dlpack__"):
        view = _dlpack.view_of(array)
    else:
        raise errors.BadArgument(f"got {type(array).__name__}, needs a tensor")
    if len(view.shape) > _native.MAX_DIMS:
        raise errors.BadArgument(f"got {len(view.shape)} axes, needs 0 to {_native.MAX_DIMS}")
    if min(view.strides, default=0) < 0:
        raise errors.BadArgument(f"got strides {list(view.strides)}, and none may be negative")
    return view
