"""The few calls of the CUDA driver that work alike for every library's tensors: decoded/cuda.h."""

import sys
from ctypes import c_int, c_uint64

from . import errors
from ._native import check, encode
from ._native import client as lib


def find_device(uuid: str) -> int:
    device = c_int()
    check(lib.dcd_cuda_find_device, encode(uuid), device)
    return device.value


def ignore_captures() -> None:
    check(lib.dcd_cuda_ignore_captures)


def allocation_id(device: int, address: int) -> int:
    number = c_uint64()
    check(lib.dcd_cuda_allocation_id, device, address, number)
    return number.value


def allocation_range(device: int, address: int) -> tuple[int, int]:
    start, size = c_uint64(), c_uint64()
    check(lib.dcd_cuda_allocation_range, device, address, start, size)
    return start.value, size.value


def current_stream(device: int) -> int:
    """PyTorch's, or else the default stream."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    return int(torch._C._cuda_getCurrentRawStream(device))


def is_capturing() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def refuse_capture() -> None:
    if is_capturing():
        raise errors.Unsupported(
            "this waits for the GPU, so a CUDA graph cannot capture it; use decoded.ops, or "
            "Step.enqueue with a local daemon and no tensor in ordinary host memory"
        )


def wait_for_streams(device: int) -> None:
    """For PyTorch's current stream, and the default one, on which DLPack hands tensors over."""
    if stream := current_stream(device):
        refuse_capture()
        check(lib.dcd_cuda_wait_for_stream, device, stream)
    check(lib.dcd_cuda_wait_for_stream, device, None)


def synchronize(device: int) -> None:
    check(lib.dcd_cuda_wait_for_device, device)


def copy(device: int, target: int, source: int, size: int) -> None:
    check(lib.dcd_cuda_copy, device, target, source, size)
