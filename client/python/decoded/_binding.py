"""From the tensors that people hold to those of the ops' contract."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import _arrays, _dtypes, _k_major, _native, errors
from ._catalogue import GEMVS, OPS, OptionFacts
from ._view import View

_INT32 = (-(2**31), 2**31 - 1)

Allocator = Callable[[Sequence[int], str], Any]


def _option_value(option: OptionFacts, value: Any) -> str | float:
    name = option.name
    if option.is_dtype and not isinstance(value, str):
        return _dtypes.name_of(value)
    if isinstance(value, str):
        return value
    if not isinstance(value, numbers.Real | np.bool_):
        raise errors.BadArgument(f"{name}: got {type(value).__name__}, needs a number or a name")
    return float(value)


def _narrow(array: Any, view: View) -> tuple[Any, Callable[[], object]]:
    """An int32 twin and what fills it. Values are clamped, so a huge index stays a bad one."""
    if _arrays.is_torch(array):
        with _arrays.namespace(array).inference_mode(False):  # a step may run outside that mode
            twin = _arrays.empty_beside(array, view.shape, "i32")
        return twin, lambda: twin.copy_(array.clamp(*_INT32))
    twin = np.empty(view.shape, np.int32)
    return twin, lambda: np.clip(view.load(), *_INT32, out=twin, casting="unsafe")


@dataclass
class Binding:
    """A call by the contract. `refreshers` must run before each run of it."""

    op: str
    views: dict[str, View] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # of published tensors
    options: dict[str, str | float] = field(default_factory=dict)
    refreshers: list[Callable[[], object]] = field(default_factory=list)
    narrowed: dict[str, View] = field(default_factory=dict)  # what the refreshers read
    k_major: bool = False

    def _add(self, name: str, array: Any) -> None:
        facts = OPS[self.op].tensors[name]
        if facts.is_scalar and isinstance(array, float | int):
            array = np.float32(array)
        view = _arrays.view_of(array)
        if view.dtype == "i64" and facts.is_index:
            if view.buffer:
                raise errors.BadArgument(
                    "got i64 in the daemon's memory, needs i32: convert it to int32 before "
                    "client.tensor, or pass a tensor of this process"
                )
            if facts.is_written:
                raise errors.BadArgument(f"got i64, needs i32, since {self.op} writes it")
            twin, refresh = _narrow(array, view)
            self.narrowed[name] = view
            self.refreshers.append(refresh)
            view = _arrays.view_of(twin)
        if not view.writable and self._writes(name, view):
            raise errors.BadArgument(f"got a read-only array, and {self.op} writes it")
        self.views[name] = view

    def _writes(self, name: str, view: View) -> bool:
        facts = OPS[self.op].tensors[name]
        return facts.is_written and not (facts.is_scalar and view.dtype == "f32")

    def writes(self, name: str) -> bool:
        return self._writes(name, self.views[name])

    def output_form(self, layout: _native.Layout) -> tuple[str, tuple[int, ...]]:
        """The dtype and shape of an output that the contract lays out so, as the inputs have it."""
        dtype, shape, *_ = View.of_layout(layout)
        x = self.views.get("x") if self.op in GEMVS and not self.k_major else None
        return dtype, shape[1:] if x and len(x.shape) == 2 and shape[0] == 1 else shape

    def add_output(self, name: str, layout: _native.Layout, allocate: Allocator) -> Any:
        dtype, shape = self.output_form(layout)
        made = allocate(shape, dtype)
        self.views[name] = _arrays.view_of(made)
        return _arrays.permute(made, 2, 1, 0) if self.k_major else made

    def refresh(self) -> None:
        for each in self.refreshers:
            each()


def bind(op: str, arguments: dict[str, Any]) -> Binding:
    bound, tensors, options, name = Binding(op), OPS[op].tensors, OPS[op].options, ""
    given = {key: value for key, value in arguments.items() if value is not None}
    bound.options = {
        key: _option_value(options[key], given[key]) for key in given if key not in tensors
    }
    try:
        for name in filter(given.__contains__, tensors):
            if isinstance(given[name], str):
                bound.names[name] = given[name]
            else:
                bound._add(name, given[name])
        w = bound.views.get("w") if op in GEMVS else None
        if w and _k_major.is_k_major(w):
            bound.k_major = True
            for name, view in bound.views.items():
                bound.views[name] = _k_major.by_contract(name, view, bound.options)
    except errors.BadArgument as cause:
        raise errors.BadArgument(f"{name}: {cause}") from None
    return bound
