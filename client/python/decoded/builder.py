"""Building a model of one's own from ops. See docs/models.md."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from . import _arrays, _dtypes, _native, _native_models, _tokens, errors
from ._native import check, encode
from ._native_models import lib
from ._session import Link
from ._view import View, dense_strides
from .model import Model, find_models

Extent = int | Literal["tokens", "sequences", "pages", "slots"]
_OPEN = {"tokens": -1, "sequences": -2, "sequences + 1": -3, "pages": -4, "slots": -5}


def _layout(shape: Sequence[Extent], dtype: Any) -> _native.Layout:
    if len(shape) > _native.MAX_DIMS:
        raise errors.BadArgument(f"got {len(shape)} axes, needs 0 to {_native.MAX_DIMS}")
    extents = tuple(
        _OPEN[each] if each in _OPEN else _tokens.whole("shape", each, 2**56) for each in shape
    )
    return View(_dtypes.name_of(dtype), extents, dense_strides(extents)).layout


class Value:
    """A tensor of a model that is being built. Slices of it are views."""

    def __init__(self, tensor: _native.Tensor) -> None:
        if tensor.layout.ndim < 0:
            raise errors.BadArgument("the tensor has no such view; an open axis cannot be cut")
        self._tensor = tensor

    @property
    def shape(self) -> tuple[int | str, ...]:
        names = {number: name for name, number in _OPEN.items()}
        return tuple(names.get(each, each) for each in View.of_layout(self._tensor.layout).shape)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Value:
        made = self
        for axis, part in reversed(list(enumerate(index if isinstance(index, tuple) else [index]))):
            if not isinstance(part, slice):
                made = Value(lib.dcd_select(made._tensor, axis, part))
            elif part != slice(None):
                span = range(*part.indices(max(self._tensor.layout.shape[axis], 0)))
                count = len(span) if span.step == 1 else -1
                made = Value(lib.dcd_slice(made._tensor, axis, span.start, count))
        return made

    def split(self, axis: int, count: int) -> Value:
        """An axis as two, of which the first has `count`."""
        return Value(lib.dcd_split(self._tensor, axis, count))

    def join(self, axis: int) -> Value:
        """An axis and the next as one."""
        return Value(lib.dcd_join(self._tensor, axis))

    def swap(self, axis: int, other: int) -> Value:
        return Value(lib.dcd_swap(self._tensor, axis, other))


class ModelBuilder:
    """From Client.build_model. It lists the calls of one pass: some tokens of some sequences."""

    def __init__(self, link: Link, spec: _native_models.Spec) -> None:
        self._link, self._name, session = link, spec.name.decode(), link.session
        self._handle: int | None = None
        self._handle = session.worker.call(lambda: lib.dcd_model_builder_new(session.handle, spec))
        self._check()
        # What the daemon fills in for each pass; docs/models.md has their shapes.
        self.token_ids, self.positions, self.cache_slots, self.block_table = map(
            self._input, range(4)
        )
        self.lengths, self.starts, self.state_slots, self.rows = map(self._input, range(4, 8))

    def __enter__(self) -> ModelBuilder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights, unless they were published."""
        handle, self._handle = self._handle, None
        if handle and (session := self._link.current):
            session.worker.post(lambda: lib.dcd_model_builder_free(handle))

    def _open(self) -> int:
        if self._handle is None:
            raise errors.BadHandle("the builder was closed")
        return self._handle

    def _check(self) -> None:
        check(lib.dcd_model_builder_error, self._handle)

    def _input(self, number: int) -> Value:
        return Value(lib.dcd_model_input(self._open(), number))

    def weight(self, array: Any, dtype: Any = None) -> Value:
        """A copy of a numpy or PyTorch array on the daemon's device, converted to `dtype`."""
        if dtype is not None:
            array = _arrays.cast(array, _dtypes.name_of(dtype))
        view = _arrays.view_of(_arrays.contiguous(array))
        layout, handle = _layout(view.shape, view.dtype), self._open()
        values = np.asarray(view.load(), order="C")
        job = lambda: lib.dcd_model_constant(handle, layout, values.ctypes)  # noqa: E731
        return Value(self._link.session.worker.call(job))

    def temporary(self, shape: Sequence[Extent], dtype: Any = "bf16") -> Value:
        """Lives within a pass. Its first extent may be "tokens" or "sequences"."""
        return Value(lib.dcd_model_temporary(self._open(), _layout(shape, dtype)))

    def pool(self, shape: Sequence[Extent], dtype: Any = "bf16") -> Value:
        """Lives from pass to pass: a cache if its first extent is "pages", and each sequence's
        state, which starts as zeros, if that is "slots"."""
        return Value(lib.dcd_model_pool(self._open(), _layout(shape, dtype)))

    def call(self, op: str, /, **arguments: Value | float | str | None) -> None:
        """Appends a call, with the op's tensors, outputs too, and its options by name."""
        made = []
        for name, value in arguments.items():
            if isinstance(value, Value):
                made.append(_native_models.Argument(encode(name), ctypes.pointer(value._tensor)))
            elif isinstance(value, str):
                made.append(_native_models.Argument(encode(name), text=encode(value)))
            elif isinstance(value, int | float | np.number):
                made.append(_native_models.Argument(encode(name), number=float(value)))
            elif value is not None:
                raise errors.BadArgument(
                    f"{name}: got {type(value).__name__}, needs an option or the builder's own "
                    "tensor, as from weight()"
                )
        listed = (_native_models.Argument * len(made))(*made)
        lib.dcd_model_call(self._open(), encode(op), listed, len(made))

    def publish(self, logits: Value) -> Model:
        """Gives the model to the daemon, or raises the first mistake that was made in building it.

        `logits` is a temporary, f32 ["sequences", vocabulary], for the tokens of `rows`.
        """
        handle = self._open()
        self._link.session.worker.call(lambda: check(lib.dcd_model_publish, handle, logits._tensor))
        return find_models(self._link, self._name)[0]


def make_spec(
    name: str, end_tokens: _tokens.Tokens, sampling: Mapping[str, Any], **counts: int
) -> _native_models.Spec:
    text, ends = encode(name), _tokens.token_array("end_tokens", end_tokens)
    if len(text) >= _native_models.Spec.name.size:
        raise errors.BadArgument(f"name: got {len(text)} bytes, needs 1 to 255")
    return _native_models.Spec(
        ctypes.sizeof(_native_models.Spec),
        text,
        end_token_count=ends.size,
        end_tokens=tuple(ends[: _native_models.MAX_STOP_TOKENS]),
        sampling=_tokens.sampling(dict(sampling)),
        **{key: _tokens.whole(key, value) for key, value in counts.items()},
    )
