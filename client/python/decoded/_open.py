"""Which axes of a step's tensors follow the counts that each run is given.

What is open is remembered by memory, so that slices and other views of an open tensor are open too.
"""

from collections.abc import Sequence
from typing import NamedTuple

from . import _native, errors
from ._buffer import find_mapped
from ._catalogue import OPS
from ._native import client as lib
from ._placement import Call
from ._session import Link
from ._view import View

# The open extents of decoded/types.h, for a count and for one more than it.
_EXTENTS = {"tokens": (-1, -6), "sequences": (-2, -3)}
_TIMES_STEP = 8  # between DCD_TOKENS_TIMES(n) and the next


class _Rows(NamedTuple):
    """Memory with an open axis."""

    view: View
    axis: int
    follows: str

    @property
    def reach(self) -> int:
        return self.view.shape[self.axis] * self.view.strides[self.axis] * self.view.itemsize

    def holds(self, other: View) -> bool:
        rows = self.view
        if rows.buffer is not other.buffer or rows.device != other.device:
            return False
        if not rows.address <= other.address < rows.address + rows.span:
            return False
        # Beside a slice of columns lie the other columns, which may be another tensor's.
        pitch = rows.strides[self.axis] * rows.itemsize
        row = rows.sliced((*[slice(None)] * self.axis, 0))
        return not pitch or row.span > pitch or (other.address - rows.address) % pitch < row.span


class OpenAxes:
    def __init__(self, link: Link, tokens: int, sequences: int) -> None:
        self._link, self._most = link, {"tokens": tokens, "sequences": sequences}
        self._known: list[_Rows] = []

    def _extent(self, count: str, largest: int) -> int | None:
        most, (plain, plus_one) = self._most[count], _EXTENTS[count]
        if largest in (most, most + 1):
            return plain if largest == most else plus_one
        if count == "tokens" and largest > 0 and largest % most == 0:
            return plain - _TIMES_STEP * (largest // most - 1)
        return None

    def add(self, given: View, axis: int, count: str) -> None:
        most = self._most.get(count)
        if not most:
            raise errors.BadArgument(f"the step was not recorded with a number of {count}")
        if not -len(given.shape) <= axis < len(given.shape):
            raise errors.BadArgument(f"the shape {list(given.shape)} has no axis {axis}")
        if self._extent(count, given.shape[axis]) is None:
            raise errors.BadArgument(
                f"axis {axis} of {list(given.shape)} cannot follow at most {most} {count}: it "
                f"needs {most} or {most + 1} entries, or the same number for each token"
            )
        view = find_mapped(self._link.session, given)
        self._known.append(_Rows(view, axis % len(view.shape), count))

    def _find(self, name: str, given: View) -> dict[int, int]:
        view, found = find_mapped(self._link.session, given), None
        for found in (rows for rows in reversed(self._known) if rows.holds(view)):
            axes = list(enumerate(zip(view.shape, view.strides, strict=True)))
            for axis, (largest, stride) in reversed(axes):
                extent = self._extent(found.follows, largest)
                if extent and largest * stride * view.itemsize == found.reach:
                    return {axis: extent}
        if found and self._most[found.follows] > 1:
            raise errors.BadArgument(
                f"{name}: got {list(view.shape)}, a part of an open tensor, and needs all of its "
                f"open axis, since a run may have fewer {found.follows}"
            )
        return {}

    def _follow_inputs(self, call: Call, name: str, view: View) -> None:
        layout = _native.Layout()
        self._link.session.ask(lib.dcd_output_layout, call, name.encode(), layout)
        extents: Sequence[int] = layout.shape[: layout.ndim]
        for axis, extent in enumerate(extents, len(view.shape) - len(extents)):
            if extent < 0 <= axis:
                call.open_axes.setdefault(name, {})[axis] = extent
                self.add(view, axis, "sequences" if extent in _EXTENTS["sequences"] else "tokens")

    def apply(self, call: Call) -> None:
        """Opens the axes of the call's tensors, and notes those of its outputs."""
        bound, tensors = call.bound, OPS[call.bound.op].tensors
        for name, view in bound.views.items():
            if not tensors[name].is_output and (
                axes := self._find(name, bound.narrowed.get(name, view))
            ):
                call.open_axes[name] = axes
                call.put(name, view, 0, 0)
        for name, view in bound.views.items():
            if tensors[name].is_output and call.open_axes:
                self._follow_inputs(call, name, view)
