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


def _place(name: str, value: Any, count: int) -> int:
    """One of `count`. As in numpy, a negative number counts from the end."""
    if not isinstance(value, int | np.integer) or not -count <= value < count:
        raise errors.BadArgument(
            f"{name}: got {value!r}, needs a whole number from {-count} to {count - 1}"
        )
    return int(value) % count


def _extent_name(extent: int) -> int | str:
    names = {number: name for name, number in _OPEN.items()}
    if extent >= 0 or extent in names:
        return names.get(extent, extent)
    return f"tokens * {(-1 - extent) // 8 + 1}"  # DCD_TOKENS_TIMES


class Value:
    """A tensor of a model that is being built. Slices of it are views."""

    def __init__(self, tensor: _native.Tensor, owner: object = None) -> None:
        # Each builder numbers its own temporaries and pools, so those have an owner.
        self._tensor, self._owner = tensor, owner

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(map(_extent_name, View.of_layout(self._tensor.layout).shape))

    def _axis(self, axis: int) -> int:
        return _place("axis", axis, len(self.shape))

    def _view(self, tensor: _native.Tensor, otherwise: str) -> Value:
        if tensor.layout.ndim < 0:
            raise errors.BadArgument(f"{self.shape} has no such view: {otherwise}")
        return Value(tensor, self._owner)

    def _cut(self, axis: int, part: int | slice) -> Value:
        extent = self.shape[axis]
        if isinstance(part, slice) and part == slice(None):
            return self
        if isinstance(extent, str):
            raise errors.BadArgument(f'axis {axis} is open, as "{extent}", and cannot be cut')
        if not isinstance(part, slice):
            index = _place("index", part, extent)
            return Value(lib.dcd_select(self._tensor, axis, index), self._owner)
        span = range(*part.indices(extent))
        count = len(span) if span.step == 1 else -1
        cut = lib.dcd_slice(self._tensor, axis, span.start, count)
        return self._view(cut, "a slice needs a step of 1")

    def __getitem__(self, index: Any) -> Value:
        parts, axes = list(index) if isinstance(index, tuple) else [index], len(self.shape)
        if dots := [at for at, part in enumerate(parts) if part is ...]:
            parts[dots[0] : dots[0] + 1] = [slice(None)] * (axes + 1 - len(parts))
        if len(parts) > axes:
            raise errors.BadArgument(f"got {len(parts)} indices for {self.shape}")
        made = self
        for axis, part in reversed(list(enumerate(parts))):
            made = made._cut(axis, part)
        return made

    def split(self, axis: int, count: int) -> Value:
        """An axis as two, of which the first has `count`."""
        made = lib.dcd_split(self._tensor, self._axis(axis), _tokens.whole("count", count, 2**56))
        return self._view(made, f"axis {axis} cannot be split into {count}")

    def join(self, axis: int) -> Value:
        """An axis and the next as one."""
        made = lib.dcd_join(self._tensor, self._axis(axis))
        return self._view(made, f"axis {axis} cannot be joined with the next")

    def swap(self, axis: int, other: int) -> Value:
        return Value(lib.dcd_swap(self._tensor, self._axis(axis), self._axis(other)), self._owner)


class ModelBuilder:
    """From Client.build_model. It lists the calls of one pass: some tokens of some sequences."""

    def __init__(self, link: Link, spec: _native_models.Spec) -> None:
        self._link, self._name, session = link, spec.name.decode(), link.session
        self._handle: int | None = None
        self._mark = object()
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

    def _own(self, name: str, value: object) -> _native.Tensor:
        if not isinstance(value, Value):
            raise errors.BadArgument(f"{name}: got {type(value).__name__}, needs a temporary")
        if value._owner not in (None, self._mark):
            raise errors.BadArgument(f"{name}: belongs to another builder")
        return value._tensor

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
        return Value(lib.dcd_model_temporary(self._open(), _layout(shape, dtype)), self._mark)

    def pool(self, shape: Sequence[Extent], dtype: Any = "bf16") -> Value:
        """Lives from pass to pass: a cache if its first extent is "pages", and each sequence's
        state, which starts as zeros, if that is "slots"."""
        return Value(lib.dcd_model_pool(self._open(), _layout(shape, dtype)), self._mark)

    def call(self, op: str, /, **arguments: Value | float | str | None) -> None:
        """Appends a call, with the op's tensors, outputs too, and its options by name."""
        made = []
        for name, value in arguments.items():
            if isinstance(value, Value):
                tensor = ctypes.pointer(self._own(name, value))
                made.append(_native_models.Argument(encode(name), tensor))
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
        handle, tensor = self._open(), self._own("logits", logits)
        self._link.session.worker.call(lambda: check(lib.dcd_model_publish, handle, tensor))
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
