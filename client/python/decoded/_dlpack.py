"""Reading a DLPack capsule. The capsule is never consumed, so it keeps the memory until it goes."""

import ctypes
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

from . import _dtypes, errors
from ._view import View, dense_strides

CPU, CUDA, PINNED = 1, 2, 3
_DEFAULT_STREAM, _READ_ONLY = 1, 1


class _Tensor(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


class _Versioned(Structure):
    _fields_ = [
        ("version", c_int32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def view_of(array: Any) -> View:
    kind = array.__dlpack_device__()[0]
    if kind not in (CPU, CUDA, PINNED):
        raise errors.BadArgument(f"got DLPack device type {kind}, needs the CPU or a CUDA GPU")
    stream = _DEFAULT_STREAM if kind == CUDA else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        whole = _Versioned.from_address(address)
        tensor, writable = whole.tensor, not whole.flags & _READ_ONLY
    else:
        tensor, writable = _Tensor.from_address(address), True

    dtype = _dtypes.FROM_DLPACK.get((tensor.code, tensor.bits * tensor.lanes))
    if dtype is None or tensor.lanes != (2 if dtype == "e2m1" else 1):
        raise errors.BadArgument(
            f"decoded has no DLPack dtype {tensor.code} of {tensor.lanes} x {tensor.bits} bits"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    start, device = (tensor.data or 0) + tensor.byte_offset, tensor.device if kind == CUDA else None
    return View(dtype, shape, strides, start, None, device, capsule, writable)
