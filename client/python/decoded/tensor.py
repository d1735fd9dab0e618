"""Tensors in the daemon's memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from . import _dlpack, _dtypes, errors
from ._buffer import Buffer
from ._view import Bytes, Shape, View, host_bytes

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor


class Tensor:
    """From Client.empty, Client.tensor or Client.lookup. Every op takes one, over any URL.

    Slices and views share its memory, which is freed when the last of them goes.
    """

    def __init__(self, view: View) -> None:
        assert isinstance(view.buffer, Buffer)
        self._view = view
        self._buffer: Buffer = view.buffer

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> str:
        """By the names of docs/ops.md, such as "bf16"."""
        return self._view.dtype

    def __repr__(self) -> str:
        where = self._buffer.memory or "published"
        return f"<decoded.Tensor {self.dtype} {list(self.shape)} in {where} memory>"

    def __getitem__(self, key: Any) -> Tensor:
        """Takes integers, slices and `...`."""
        return Tensor(self._view.sliced(key))

    def view(self, *shape: int) -> Tensor:
        return Tensor(self._view.reshaped(*shape))

    def permute(self, *axes: int) -> Tensor:
        return Tensor(self._view.permuted(*axes))

    def _bytes(self) -> Any:
        """The mapped memory, as an object that keeps the buffer and its connection."""
        mapping, owner = self._buffer.map(), (self._buffer, self._buffer.link.session)
        address, size = mapping.address + self._view.address, self._view.span
        if mapping.device is None:
            return host_bytes(address, size, owner)
        return Bytes("__cuda_array_interface__", address, size, owner)

    def numpy(self) -> NDArray[Any]:
        """The very memory, for a local client: host memory, or any of a daemon on the CPU."""
        backend = self._buffer.link.session.backend
        if backend != "cpu" and self._buffer.memory != "host":
            raise errors.BadArgument(
                f"{self} is on the GPU: use torch() or Client.read, or allocate memory='host'"
            )
        array = self._view.over(self._bytes())
        array.flags.writeable = self._buffer.map().writable
        return array

    def torch(self) -> TorchTensor:
        """The very memory, for a local client. A write to a published one is a fault."""
        import torch

        view, device = self._view, self._buffer.map().device
        dtype = getattr(torch, _dtypes.TO_TORCH[view.dtype])
        where = "cpu" if device is None else f"cuda:{device}"
        if view.span == 0:
            return torch.empty(view.shape, dtype=dtype, device=where)
        flat = torch.as_tensor(self._bytes(), device=where)
        return flat.view(dtype).as_strided(view.shape, view.strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._buffer.map().device
        return (_dlpack.CPU, 0) if device is None else (_dlpack.CUDA, device)

    def __dlpack__(self, **options: Any) -> Any:
        """Needs PyTorch, unless this is host memory of a dtype that numpy itself has."""
        by_numpy = self._buffer.map().device is None and self.dtype not in _dtypes.BEYOND_NUMPY
        return (self.numpy() if by_numpy else self.torch()).__dlpack__(**options)
