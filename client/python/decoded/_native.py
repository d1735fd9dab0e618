"""libdecoded and libdecoded_kernels through ctypes, which releases the GIL in every call."""

import ctypes
import itertools
import os
from collections.abc import Callable, Iterator
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_uint
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from ctypes import c_void_p as pointer
from pathlib import Path
from typing import Any

from . import errors

PREFIX = Path(os.environ.get("DECODED_BUILD") or Path(__file__).parent / "native").resolve()
MAX_DIMS = 6
FAILED_CALL = 2


class Failure(Structure):
    _fields_ = [("code", c_int), ("message", ctypes.c_char * 508)]

    def exception(self, call: int = -1) -> errors.Error:
        kind = errors.BY_CODE.get(client.dcd_code_name(self.code).decode(), errors.Error)
        made = kind(self.message.decode(errors="replace"))
        made.call = call if call >= 0 else None
        return made


class Layout(Structure):
    _fields_ = [
        ("dtype", c_int),
        ("ndim", c_int32),
        ("shape", c_int64 * MAX_DIMS),
        ("strides", c_int64 * MAX_DIMS),
    ]


class Tensor(Structure):
    _fields_ = [("buffer", u64), ("offset", u64), ("layout", Layout)]


class Options(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("name", c_char_p),
        ("auth", c_char_p),
        ("tls_ca_file", c_char_p),
        ("priority", c_int),
        ("timeout_ms", c_int32),
        ("connect_ms", c_int32),
        ("reconnect_ms", c_int32),
    ]


class Transfer(Structure):
    _fields_ = [
        ("buffer", u64),
        ("offset", u64),
        ("size", c_size_t),
        ("write", pointer),
        ("read", pointer),
    ]


class Entry(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("layout", Layout),
        ("bytes", u64),
        ("uid", c_int64),
        ("refusal", c_char_p),
    ]


class Argument(Structure):
    _fields_ = [("name", c_char_p), ("data", pointer), ("layout", Layout)]


class Setting(Structure):
    _fields_ = [("name", c_char_p), ("text", c_char_p), ("number", c_double)]


class KernelCall(Structure):
    _fields_ = [("op", c_char_p), ("tensors", POINTER(Argument)), ("options", POINTER(Setting))]


class TensorInfo(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("role", c_int),
        ("optional", c_int32),
        ("help", c_char_p),
        ("traits", u32),
        ("may_be", u32),
    ]


class OptionInfo(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("kind", c_int),
        ("initial", c_double),
        ("least", c_double),
        ("most", c_double),
        ("choices", POINTER(c_char_p)),
        ("help", c_char_p),
        ("required", c_int32),
    ]


Visitor = ctypes.CFUNCTYPE(c_int, POINTER(Entry), pointer)
ProgressFunction = ctypes.CFUNCTYPE(c_int, u64, u64, pointer)
NoteFunction = ctypes.CFUNCTYPE(None, c_char_p, pointer)
PartReader = ctypes.CFUNCTYPE(c_int, c_size_t, u64, pointer, c_size_t, pointer)
ArgumentVisitor = ctypes.CFUNCTYPE(
    None, c_char_p, c_int64, POINTER(Layout), POINTER(ctypes.c_float), pointer
)


class Sizes(Structure):
    _fields_ = [("tokens", ctypes.c_int32), ("sequences", ctypes.c_int32)]


class Observer(Structure):
    _fields_ = [("progress", ProgressFunction), ("note", NoteFunction), ("context", pointer)]


class LoadOptions(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("prefix", c_char_p),
        ("flags", c_uint),
        ("raw", c_int),
        ("observer", Observer),
    ]


class AddOptions(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("name", c_char_p),
        ("flags", c_uint),
        ("context", c_int32),
        ("pool_tokens", c_int64),
        ("pool_sequences", c_int32),
        ("observer", Observer),
        ("added_name", POINTER(ctypes.c_char)),
    ]


class Part(Structure):
    _fields_ = [("name", c_char_p), ("layout", Layout)]


def load(name: str, fallible: dict[str, list[Any]], others: dict[str, list[Any]]) -> ctypes.CDLL:
    """A fallible function also takes a dcd_error. Each of the others begins with its result."""
    try:
        library = ctypes.CDLL(str(PREFIX / "lib" / name))
    except OSError as cause:
        raise ImportError(
            f"{cause}. Install decoded with pip, or set DECODED_BUILD to a checkout's build folder"
        ) from None
    others |= {key: [c_int, *types, POINTER(Failure)] for key, types in fallible.items()}
    for key, (result, *types) in others.items():
        function = getattr(library, f"dcd_{key}")
        function.restype, function.argtypes = result, types
    return library


client = load(
    "libdecoded.so.0",
    fallible={
        "connect": [c_char_p, POINTER(Options), POINTER(pointer)],
        "sync": [pointer],
        "drain": [pointer],
        "cuda_find_device": [c_char_p, POINTER(c_int)],
        "cuda_ignore_captures": [],
        "cuda_allocation_id": [c_int, u64, POINTER(u64)],
        "cuda_allocation_range": [c_int, u64, POINTER(u64), POINTER(u64)],
        "cuda_wait_for_stream": [c_int, pointer],
        "cuda_wait_for_device": [c_int],
        "cuda_copy": [c_int, u64, u64, c_size_t],
        "alloc": [pointer, c_int, u64, POINTER(u64)],
        "free": [pointer, u64],
        "write": [pointer, u64, u64, pointer, c_size_t],
        "read": [pointer, u64, u64, pointer, c_size_t],
        "map": [pointer, u64, POINTER(pointer), POINTER(c_uint)],
        "unmap": [pointer, u64],
        "import_pointer": [pointer, pointer, u64, POINTER(u64)],
        "call_error": [pointer],
        "output_layout": [pointer, pointer, c_char_p, POINTER(Layout)],
        "submit": [pointer, POINTER(pointer), c_size_t, u32, POINTER(pointer)],
        "wait": [pointer, c_int],
        "prepare_open": [pointer, POINTER(pointer), c_size_t, Sizes, POINTER(u32)],
        "release": [pointer, u32],
        "submit_run_at": [pointer, u32, Sizes, POINTER(Transfer), c_size_t, u32, POINTER(pointer)],
        "doorbell_open": [pointer, POINTER(pointer)],
        "doorbell_ring_at": [pointer, u32, Sizes, u32],
        "doorbell_wait": [pointer, c_int],
        "doorbell_enqueue_at": [pointer, u32, Sizes, pointer],
        "doorbell_error": [pointer],
        "publish": [pointer, POINTER(c_char_p), POINTER(Tensor), c_size_t, c_uint],
        "model_add": [pointer, c_char_p, POINTER(AddOptions)],
        "load": [pointer, c_char_p, POINTER(LoadOptions), pointer],
        "read_layer": [
            c_char_p,
            POINTER(Part),
            c_size_t,
            c_char_p,
            PartReader,
            ArgumentVisitor,
            pointer,
            POINTER(c_char_p),
        ],
        "lookup": [pointer, c_char_p, POINTER(Tensor)],
        "remove": [pointer, POINTER(c_char_p), c_size_t],
        "list": [pointer, c_char_p, Visitor, pointer],
        "rope_frequencies": [pointer, pointer, POINTER(c_double)],
        "stats": [c_char_p, POINTER(Options), POINTER(pointer)],
    },
    others={
        "version": [c_char_p],
        "close": [None, pointer],
        "info_text": [c_char_p, pointer, c_char_p],
        "info_number": [c_int64, pointer, c_char_p],
        "has_feature": [c_int, pointer, c_char_p],
        "call_new": [pointer, c_char_p],
        "call_free": [None, pointer],
        "set_tensor": [c_int, pointer, c_char_p, POINTER(Tensor)],
        "set_published": [c_int, pointer, c_char_p, c_char_p],
        "set_inline": [c_int, pointer, c_char_p, pointer, POINTER(Layout)],
        "set_number": [c_int, pointer, c_char_p, c_double],
        "set_text": [c_int, pointer, c_char_p, c_char_p],
        "request_free": [None, pointer],
        "request_detail": [c_int64, pointer, c_int],
        "doorbell_close": [None, pointer],
        "doorbell_detail": [c_int64, pointer, c_int],
        "stats_free": [None, pointer],
        "mla_sm_scale": [c_double, pointer, c_int],
        "code_name": [c_char_p, c_int],
        "dtype_name": [c_char_p, c_int],
        "dtype_size": [c_size_t, c_int],
        "op_name": [c_char_p, c_int],
        "op_help": [c_char_p, c_char_p],
        "op_tensor": [POINTER(TensorInfo), c_char_p, c_int],
        "op_option": [POINTER(OptionInfo), c_char_p, c_int],
    },
)

kernels = load(
    "libdecoded_kernels.so.0",
    fallible={
        "kernels_open": [c_char_p, c_int, POINTER(pointer)],
        "kernels_output_layout": [POINTER(KernelCall), c_char_p, POINTER(Layout)],
        "kernels_workspace": [pointer, POINTER(KernelCall), POINTER(u64)],
        "kernels_launch": [pointer, POINTER(KernelCall), pointer, pointer, u64],
        "kernels_error": [pointer],
    },
    others={},
)


def check(function: Callable[..., int], *arguments: object) -> None:
    failure = Failure()
    if function(*arguments, failure):
        raise failure.exception()


def encode(text: str) -> bytes:
    """C would silently end the text at a NUL."""
    if not isinstance(text, str) or "\0" in text:
        raise errors.BadArgument(f"got {text!r}, needs a string with no NUL in it")
    return text.encode(errors="surrogateescape")


def each(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    return itertools.takewhile(bool, (function(*arguments, i) for i in itertools.count()))


_SIZES = list(each(lambda i: client.dcd_dtype_size(i + 1)))
DTYPE_CODES = {client.dcd_dtype_name(i + 1).decode(): i + 1 for i in range(len(_SIZES))}
DTYPE_SIZES: dict[str, int] = dict(zip(DTYPE_CODES, _SIZES, strict=True))
TIMEOUT = next(code for code in range(256) if client.dcd_code_name(code) == b"timeout")
