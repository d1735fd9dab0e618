"""Launching through libdecoded_kernels."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

from . import _arrays, _native, errors
from ._binding import Binding
from ._native import check, encode
from ._native import kernels as lib

_lock = threading.Lock()
opened: dict[tuple[str, int], ctypes.c_void_p] = {}  # by back end and device
promises: set[bytes] = set()  # options that every call gets, as flags


def open_kernels(backend: str, device: int) -> ctypes.c_void_p:
    with _lock:
        if (backend, device) not in opened:
            handle = ctypes.c_void_p()
            check(lib.dcd_kernels_open, backend.encode(), device, handle)
            opened[backend, device] = handle
        return opened[backend, device]


def describe(bound: Binding) -> _native.KernelCall:
    for name in [*bound.names, *(name for name, view in bound.views.items() if view.buffer)]:
        raise errors.BadArgument(
            f"{name}: decoded.ops has no daemon, so it needs a tensor of this process"
        )
    tensors = [
        _native.Argument(name.encode(), view.address, view.layout)
        for name, view in bound.views.items()
    ]
    options = [
        _native.Setting(name.encode(), encode(value), 0)
        if isinstance(value, str)
        else _native.Setting(name.encode(), None, value)
        for name, value in bound.options.items()
    ]
    options += [_native.Setting(name, None, 1) for name in promises]
    return _native.KernelCall(
        bound.op.encode(),
        (_native.Argument * (len(tensors) + 1))(*tensors),
        (_native.Setting * (len(options) + 1))(*options),
    )


def output_layout(bound: Binding, name: str) -> _native.Layout:
    layout = _native.Layout()
    check(lib.dcd_kernels_output_layout, describe(bound), name.encode(), layout)
    return layout


def launch(
    kernels: ctypes.c_void_p,
    bound: Binding,
    device: int | None,
    stream: int,
    allocate: Callable[[tuple[int], str], Any],
) -> None:
    for name, view in bound.views.items():
        if view.device != device:
            got, needs = ("the CPU" if d is None else f"GPU {d}" for d in (view.device, device))
            raise errors.BadArgument(f"{name}: got a tensor on {got}, needs one on {needs}")
    call, size = describe(bound), ctypes.c_uint64()
    check(lib.dcd_kernels_workspace, kernels, call, size)
    workspace = _arrays.view_of(allocate((size.value,), "u8")) if size else None
    bound.refresh()
    check(lib.dcd_kernels_launch, kernels, call, stream, workspace and workspace.address, size)
