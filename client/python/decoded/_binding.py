"""From the tensors that people hold to those of the ops' contract."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import _arrays, _dtypes, _native, errors
from ._view import View

_INDICES = frozenset(
    "qo_indptr kv_indptr kv_indices kv_lens block_table topk_indices slots expert_ids src_rows "
    "dst_rows state_indices cu_seqlens num_accepted_tokens".split()
)
SCALARS = ("q_scale", "kv_scale", "alpha")
GEMVS = ("nvfp4_gemv", "gemv")
_INT32 = (-(2**31), 2**31 - 1)
PADDED_ROWS = 128

Allocator = Callable[[Sequence[int], str], Any]


def is_k_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether weights are the view [M, K, L]. No [E, M, K] looks like that."""
    return len(shape) == 3 and strides[1] == 1 and (shape[2] == 1 or strides[2] != 1)


def option_value(name: str, value: Any) -> str | float:
    if name == "out_dtype" and not isinstance(value, str):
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
        if name in SCALARS and isinstance(array, float | int):
            array = np.float32(array)
        view = _arrays.view_of(array)
        if view.dtype == "i64" and name in _INDICES:
            if view.buffer:
                raise errors.BadArgument(
                    "got i64 in the daemon's memory, needs i32: convert it to int32 before "
                    "client.tensor, or pass a tensor of this process"
                )
            twin, refresh = _narrow(array, view)
            self.narrowed[name] = view
            self.refreshers.append(refresh)
            view = _arrays.view_of(twin)
        if not view.writable and self._writes(name, view):
            raise errors.BadArgument(f"got a read-only array, and {self.op} writes it")
        self.views[name] = view

    def _writes(self, name: str, view: View) -> bool:
        is_scalar = name in SCALARS and view.dtype == "f32"
        return _native.OPS[self.op].roles[name] != _native.INPUT and not is_scalar

    def writes(self, name: str) -> bool:
        return self._writes(name, self.views[name])

    def _from_k_major(self, name: str, view: View) -> View:
        if name in ("w_scale", "x_scale") and len(view.shape) == 6:
            self.options["scale_layout"] = "blocked"
            return view.permuted(5, 2, 4, 0, 1, 3).reshaped(view.shape[5], -1)
        if name not in ("w", "w_scale", "x", "x_scale", "out") or len(view.shape) != 3:
            return view
        if name == "out":
            return view.permuted(2, 1, 0)
        if name in ("x", "x_scale") and view.shape[0] == PADDED_ROWS:
            view = view.sliced(slice(1))
        return view.permuted(2, 0, 1)

    def add_output(self, name: str, layout: _native.Layout, allocate: Allocator) -> Any:
        """Makes an output that the contract lays out so, in the form that the inputs have."""
        dtype, shape, *_ = View.of_layout(layout)
        x = self.views.get("x")
        if self.op in GEMVS and x and len(x.shape) == 2 and shape[0] == 1 and not self.k_major:
            shape = shape[1:]
        made = allocate(shape, dtype)
        self.views[name] = _arrays.view_of(made)
        return _arrays.permute(made, 2, 1, 0) if self.k_major else made

    def refresh(self) -> None:
        for each in self.refreshers:
            each()


def bind(op: str, arguments: dict[str, Any]) -> Binding:
    bound, roles, name = Binding(op), _native.OPS[op].roles, ""
    given = {key: value for key, value in arguments.items() if value is not None}
    bound.options = {key: option_value(key, given[key]) for key in given if key not in roles}
    try:
        for name in filter(given.__contains__, roles):
            if isinstance(given[name], str):
                bound.names[name] = given[name]
            else:
                bound._add(name, given[name])
        w = bound.views.get("w")
        if w and is_k_major(w.shape, w.strides):
            bound.k_major = True
            for name, view in bound.views.items():
                bound.views[name] = bound._from_k_major(name, view)
    except errors.BadArgument as cause:
        raise errors.BadArgument(f"{name}: {cause}") from None
    return bound
