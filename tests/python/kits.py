"""Each library whose tensors the package takes, as conversions from and to numpy."""

import functools
import importlib.util
import time

import ml_dtypes
import numpy as np
import pytest

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@functools.cache
def has_cuda():
    return bool(importlib.util.find_spec("torch")) and __import__("torch").cuda.is_available()


def eventually(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end, "the condition did not come true in time"
        time.sleep(0.01)


class Numpy:
    put = staticmethod(np.array)
    get = staticmethod(np.asarray)
    permute = staticmethod(np.transpose)

    def put_all(self, arguments):
        return {k: self.put(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}


class Torch(Numpy):
    def __init__(self, device):
        self.torch, self.device = pytest.importorskip("torch"), device
        self.permute = self.torch.permute

    def put(self, array):
        raw = self.torch.empty(array.nbytes, dtype=self.torch.uint8)
        raw.numpy()[:] = np.frombuffer(array.tobytes(), np.uint8)
        return raw.to(self.device).view(getattr(self.torch, array.dtype.name)).view(array.shape)

    def get(self, tensor):
        assert tensor.device.type == self.device
        name = str(tensor.dtype).removeprefix("torch.")
        raw = tensor.detach().cpu().reshape(-1).contiguous().view(self.torch.uint8).numpy()
        return raw.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


class OnlyDLPack:
    """A library that the package has never heard of."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


KITS = {"numpy": Numpy, "torch": lambda: Torch("cpu"), "cuda": lambda: Torch("cuda")}
