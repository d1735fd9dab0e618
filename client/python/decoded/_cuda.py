"""The few calls of the CUDA driver that work alike for every library's tensors."""

import ctypes
import functools
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from . import errors

_BUFFER_ID, _RELAXED_CAPTURE = 7, 2


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as cause:
        raise errors.NoDevice(f"cannot load the CUDA driver: {cause}") from None
    if status := driver.cuInit(0):
        raise errors.NoDevice(f"the CUDA driver does not start: error {status}")
    return driver


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        reason = ctypes.c_char_p(b"unknown CUDA error")
        _driver().cuGetErrorString(status, byref(reason))
        raise errors.DeviceError(f"{name}: {(reason.value or b'').decode()}")


@functools.cache
def _context(device: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def _call_on(device: int, name: str, *arguments: object) -> None:
    _call("cuCtxPushCurrent_v2", _context(device))
    try:
        _call(name, *arguments)
    finally:
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


def find_device(uuid: str) -> int:
    count, found = c_int(), ctypes.create_string_buffer(16)
    _call("cuDeviceGetCount", byref(count))
    for device in range(count.value):
        _call("cuDeviceGetUuid_v2", found, device)
        if uuid.replace("-", "").endswith(found.raw.hex()):
            return device
    raise errors.NoDevice(f"this process cannot see the daemon's GPU, {uuid}")


def ignore_captures() -> None:
    """Keeps this thread's driver calls from spoiling a graph that another thread is capturing."""
    _call("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED_CAPTURE)))


def allocation_id(device: int, address: int) -> int:
    """A number that the driver never gives to another allocation, even at the same address."""
    number = c_uint64()
    _call_on(device, "cuPointerGetAttribute", byref(number), _BUFFER_ID, c_uint64(address))
    return number.value


def allocation_range(device: int, address: int) -> tuple[int, int]:
    start, size = c_uint64(), c_size_t()
    _call_on(device, "cuMemGetAddressRange_v2", byref(start), byref(size), c_uint64(address))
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
        _call_on(device, "cuStreamSynchronize", c_void_p(stream))
    _call_on(device, "cuStreamSynchronize", None)


def synchronize(device: int) -> None:
    _call_on(device, "cuCtxSynchronize")


def copy(device: int, target: int, source: int, size: int) -> None:
    """Between the host and the device, and done when it returns."""
    if size:
        _call_on(device, "cuMemcpy", c_uint64(target), c_uint64(source), c_size_t(size))
        _call_on(device, "cuStreamSynchronize", None)
