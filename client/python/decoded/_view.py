"""Where a tensor's elements lie, whichever library made it."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from . import _cuda, _dtypes, _native, errors

Shape = tuple[int, ...]
_WORTHWHILE_GAP = 1 << 14  # bytes


class Memory(Protocol):
    """What a view needs to know of one of the daemon's buffers."""

    handle: int
    memory: str | None

    @property
    def link(self) -> object: ...


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def host_bytes(address: int, size: int, owner: object) -> NDArray[np.uint8]:
    """An array over memory that `owner` keeps."""
    if size == 0:
        return np.empty(0, np.uint8)
    return np.asarray(Bytes("__array_interface__", address, size, owner))


class Bytes:
    """Memory by one of the array interfaces, whose takers hold on to this object."""

    def __init__(self, interface: str, address: int, size: int, owner: object) -> None:
        self.owner = owner
        facts = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
        setattr(self, interface, facts)


class View(NamedTuple):
    dtype: str
    shape: Shape
    strides: Shape  # in elements
    address: int = 0  # with a buffer, the offset in it
    buffer: Memory | None = None
    device: int | None = None  # the GPU that `address` is on
    owner: object = None  # keeps `address` allocated
    writable: bool = True

    @staticmethod
    def of_layout(layout: _native.Layout) -> View:
        dtype = _native.client.dcd_dtype_name(layout.dtype).decode()
        return View(dtype, tuple(layout.shape[: layout.ndim]), tuple(layout.strides[: layout.ndim]))

    @property
    def layout(self) -> _native.Layout:
        code = _native.DTYPE_CODES[self.dtype]
        return _native.Layout(code, len(self.shape), self.shape, self.strides)

    @property
    def itemsize(self) -> int:
        return _native.DTYPE_SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        reach = sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return (reach + 1) * self.itemsize

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(extent < 2 or stride == dense for extent, stride, dense in axes)

    @property
    def is_sparse(self) -> bool:
        """Whether its span is mostly gaps, so that it is quicker to move the elements alone."""
        repeats = any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))
        return self.span > 2 * self.nbytes + _WORTHWHILE_GAP and not repeats

    def permuted(self, *axes: int) -> View:
        if sorted(axes) != list(range(len(self.shape))):
            raise errors.BadArgument(f"{axes} is no order of the axes of {list(self.shape)}")
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def sliced(self, key: Any) -> View:
        keys = list(key) if isinstance(key, tuple) else [key]
        rest = len(self.shape) - sum(each is not ... for each in keys)
        if rest < 0:
            raise IndexError(f"too many indices for the shape {list(self.shape)}")
        at = next((i for i, each in enumerate(keys) if each is ...), len(keys))
        keys[at : at + 1] = [slice(None)] * rest
        first, shape, strides = 0, [], []
        for each, extent, stride in zip(keys, self.shape, self.strides, strict=True):
            chosen = range(extent)[each]
            if isinstance(chosen, int):
                first += chosen * stride
                continue
            if chosen.step < 0:
                raise errors.BadArgument("a slice of a tensor cannot run backwards")
            first += chosen.start * stride
            shape.append(len(chosen))
            strides.append(chosen.step * stride)
        address = self.address + (0 if 0 in shape else first * self.itemsize)
        return self._replace(shape=tuple(shape), strides=tuple(strides), address=address)

    def reshaped(self, *wanted: int) -> View:
        """The same memory in another shape, in which one extent may be -1."""
        count = math.prod(self.shape)
        shape = tuple(count // max(-math.prod(wanted), 1) if n == -1 else n for n in wanted)
        refusal = errors.BadArgument(
            f"{list(self.shape)} with strides {list(self.strides)} has no view as {list(wanted)}"
        )
        if math.prod(shape) != count or min(shape, default=0) < 0 or len(shape) > _native.MAX_DIMS:
            raise refusal
        if count == 0:
            return self._replace(shape=shape, strides=dense_strides(shape))
        old = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides: Shape = ()
        left, step = 1, 1  # the evenly spaced elements that no new axis covers yet
        for extent in reversed(shape):
            while left % extent:
                more, stride = old.pop()
                if left > 1 and stride != left * step:
                    raise refusal
                left, step = left * more, stride if left == 1 else step
            strides = (step, *strides)
            left, step = left // extent, step * extent
        return self._replace(shape=shape, strides=strides)

    def over(self, memory: Any) -> NDArray[Any]:
        """An array of this layout that starts where the host's `memory` does."""
        strides = tuple(stride * self.itemsize for stride in self.strides)
        return np.ndarray(self.shape, _dtypes.TO_NUMPY[self.dtype], memory, 0, strides)

    def _torch_bytes(self) -> Any:
        """Sparse GPU memory, as PyTorch's tensor of the elements' bytes. Otherwise None."""
        torch = sys.modules.get("torch")
        if self.device is None or not self.is_sparse or not (torch and torch.cuda.is_initialized()):
            return None
        memory = Bytes("__cuda_array_interface__", self.address, self.span, self.owner)
        strides = (stride * self.itemsize for stride in self.strides)
        _cuda.wait_for_streams(self.device)
        flat = torch.as_tensor(memory, device=f"cuda:{self.device}")
        return flat.as_strided((*self.shape, self.itemsize), (*strides, 1))

    def load(self) -> NDArray[Any]:
        """The elements on the host: the very memory if it is there, else a copy."""
        if self.device is None:
            return self.over(host_bytes(self.address, self.span, self.owner))
        if (elements := self._torch_bytes()) is not None:
            packed = self._replace(strides=dense_strides(self.shape))
            return packed.over(elements.contiguous().cpu().numpy())
        memory = np.empty(self.span, np.uint8)
        _cuda.wait_for_streams(self.device)
        _cuda.copy(self.device, memory.ctypes.data, self.address, self.span)
        return self.over(memory)

    def store(self, values: NDArray[Any]) -> None:
        """Writes the elements, and leaves the bytes between them as they are."""
        if self.device is not None and (elements := self._torch_bytes()) is not None:
            data = np.array(values, order="C").view(np.uint8).reshape(elements.shape)
            elements.copy_(sys.modules["torch"].from_numpy(data))
            return _cuda.wait_for_streams(self.device)
        if self.device is not None and self.is_dense:
            whole = np.asarray(values, order="C")
        else:
            whole = self.load()
            whole[...] = values
        if self.device is not None:
            _cuda.copy(self.device, self.address, whole.ctypes.data, self.span)
