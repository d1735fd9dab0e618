"""Getting the tensors of a call or a step to the daemon, each by the cheapest way that works.

    the daemon's own memory, mapped or not      by its buffer
    this process's memory on the daemon's GPU   imported
    the rest, if a plain call has little        inline, inside the request
    the rest                                    mirrored: copied to a buffer before, and back after

A tensor that is mostly gaps, such as a column, is packed first, so that the gaps stay behind.
GPU memory that cannot be imported, as with a remote daemon, passes through the host on its way.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from . import _cuda, _native, errors
from ._binding import Binding
from ._buffer import Buffer, find_mapped
from ._catalogue import OPS
from ._imports import Loan
from ._native import check, encode
from ._native import client as lib
from ._regions import Region, Use, regions
from ._session import Link, Session
from ._view import View, dense_strides

_ALIGNMENT = 16  # that the ops ask for; a copy keeps its original's
_INLINE_SLACK = 4096


class Call:
    """A dcd_call. Until its tensors are placed, it knows only their layouts."""

    handle = None  # for the finaliser, if Ctrl-C ends __init__

    def __init__(self, bound: Binding) -> None:
        self.bound, self.handle = bound, lib.dcd_call_new(bound.op.encode())
        self._as_parameter_ = ctypes.c_void_p(self.handle)
        self.open_axes: dict[str, dict[int, int]] = {}  # of tensors: each one's open extent
        for name, value in bound.options.items():
            if isinstance(value, str):
                lib.dcd_set_text(self.handle, name.encode(), encode(value))
            else:
                lib.dcd_set_number(self.handle, name.encode(), value)
        for name, published in bound.names.items():
            lib.dcd_set_published(self.handle, name.encode(), encode(published))
        for name, view in bound.views.items():
            self.put(name, view, 0, 0)
        check(lib.dcd_call_error, self.handle)

    def put(self, name: str, view: View, buffer: int, offset: int) -> None:
        layout = view.layout
        for axis, extent in self.open_axes.get(name, {}).items():
            layout.shape[axis] = extent
        lib.dcd_set_tensor(self.handle, name.encode(), _native.Tensor(buffer, offset, layout))

    def __del__(self, free: Callable[[int | None], None] = lib.dcd_call_free) -> None:
        free(self.handle)


_Use = Use[Call]
_Region = Region[Call]


def _overlap(a: View, b: View) -> bool:
    if a.buffer is not b.buffer or a.device != b.device:
        return False
    return max(a.address, b.address) < min(a.address + a.span, b.address + b.span)


def refuse_stale_indices(session: Session, calls: Sequence[Call]) -> None:
    """int64 indices are narrowed before a run, so they would miss what its earlier calls write."""
    written: list[tuple[int, View]] = []
    for at, bound in enumerate(call.bound for call in calls):
        for name, given in bound.narrowed.items():
            indices = find_mapped(session, given)
            for writer in (writer for writer, view in written if _overlap(indices, view)):
                refusal = errors.BadArgument(
                    f"{name}: got i64 in memory that the step's call {writer} writes, but indices "
                    "are narrowed before the step runs: make it int32"
                )
                refusal.call = at
                raise refusal
        for view in (view for name, view in bound.views.items() if bound.writes(name)):
            written.append((at, find_mapped(session, view)))


class Placement:
    def __init__(self, link: Link, calls: Sequence[Call], may_inline: bool) -> None:
        self.link, self.loan = link, Loan()
        self.handles = (ctypes.c_void_p * len(calls))(*(call.handle for call in calls))
        self.transfers: list[_native.Transfer] = []
        self._calls = calls
        self._buffers: list[Buffer] = []
        self._downloads: list[tuple[int, int, _Region]] = []  # the GPU, the copy's address
        self._loads: list[tuple[View, View]] = []  # targets and sources
        self._stores: list[tuple[View, View]] = []  # targets and sources, last to first

        rest = [use for call in calls for use in self._place_shared(call)]
        self.copies = bool(rest)
        # Such a tensor is written back whole, over whatever another thread has written meanwhile.
        self.rewrites = any(u.is_written and (u.is_read or not u.view.is_dense) for u in rest)
        for region in regions(rest):
            for uses in region.sparse_parts():
                self._pack(uses)
        for region in regions(use for use in rest if use.view.device is not None):
            self._move_to_host(region)
        size = sum(use.view.nbytes for use in rest)
        if may_inline and 2 * size + _INLINE_SLACK <= link.session.inline_bytes:
            for use in rest:
                layout = use.view.layout
                lib.dcd_set_inline(use.call.handle, use.name.encode(), use.view.address, layout)
        else:
            for region in regions(rest):
                self._mirror(region)

    def _place_shared(self, call: Call) -> Iterator[_Use]:
        """Places what needs no copy, and gives the rest."""
        session, tensors = self.link.session, OPS[call.bound.op].tensors
        for name, given in call.bound.views.items():
            view = find_mapped(session, given)
            if view.buffer:
                if view.buffer.link is not self.link and view.buffer.memory:
                    raise errors.BadHandle(f"{name}: the tensor belongs to another client")
                call.put(name, view, view.buffer.handle, view.address)
            elif view.device is not None and session.can_import and view.span:
                try:
                    call.put(name, view, *session.imports.lend(view, view.device, self.loan))
                except errors.Error as cause:
                    raise type(cause)(f"{name}: {cause}") from None
                session.gpu = view.device
            elif view.span == 0:
                self._buffers.append(Buffer.allocate(self.link, 0, "device"))
                call.put(name, view, self._buffers[-1].handle, 0)
            else:
                # An open output comes back whole, so its other rows must have gone there.
                is_read = not tensors[name].is_output or name in call.open_axes
                yield _Use(call, name, view, is_read, call.bound.writes(name))

    def _pack(self, uses: list[_Use]) -> None:
        """Puts a dense copy on the host in the place of the tensor that these all use."""
        original = uses[0].view
        copy = np.empty(original.nbytes + _ALIGNMENT, np.uint8)
        start, shape = copy.ctypes.data + -copy.ctypes.data % _ALIGNMENT, original.shape
        packed = View(original.dtype, shape, dense_strides(shape), start, owner=copy)
        if any(use.is_read for use in uses):
            self._loads.append((packed, original))
        if any(use.is_written for use in uses):
            self._stores.append((original, packed))
        for use in uses:
            use.view = packed

    def _move_to_host(self, region: _Region) -> None:
        copy = np.empty(region.size + _ALIGNMENT, np.uint8)
        start = copy.ctypes.data + (region.start - copy.ctypes.data) % _ALIGNMENT
        for use in region.uses:
            original, address = use.view, start + use.view.address - region.start
            use.view = original._replace(address=address, device=None, owner=copy)
            if use.is_written:
                self._stores.append((original, use.view))
        self._downloads.append((original.device or 0, start, region))

    def _mirror(self, region: _Region) -> None:
        first = region.start % _ALIGNMENT
        buffer = Buffer.allocate(self.link, first + region.size, "device")
        self._buffers.append(buffer)
        if region.is_read:
            write = _native.Transfer(buffer.handle, first, region.size, region.start, None)
            self.transfers.append(write)
        for use in region.uses:
            view, offset = use.view, first + use.view.address - region.start
            use.call.put(use.name, view, buffer.handle, offset)
            if not use.is_written:
                continue
            target = view.address
            if not view.is_dense:
                landing = np.empty(view.span, np.uint8)
                target = landing.ctypes.data
                self._stores.append((view, view._replace(address=target, owner=landing)))
            self.transfers.append(_native.Transfer(buffer.handle, offset, view.span, None, target))

    @property
    def transfers_fit_a_request(self) -> bool:
        size = sum(each.size + _ALIGNMENT * 16 for each in self.transfers)
        return size + _INLINE_SLACK <= self.link.session.inline_bytes

    def before(self) -> None:
        """Waits for the work that makes the inputs, and brings them to the host."""
        session = self.link.session
        if any(call.bound.narrowed for call in self._calls):  # earlier work may write the indices
            session.wait_for_streams()
            if session.unfinished:
                session.ask(lib.dcd_drain)
            for call in self._calls:
                call.bound.refresh()
        session.wait_for_streams()
        for target, source in self._loads:
            target.store(source.load())
        for device, start, region in self._downloads:
            _cuda.wait_for_streams(device)
            if region.is_read:
                _cuda.copy(device, start, region.start, region.size)

    def move(self, reads: bool) -> None:
        """The mirrors' writes or reads, as requests of their own."""
        session = self.link.session

        def job() -> None:
            for each in self.transfers:
                function, data = (lib.dcd_read, each.read) if reads else (lib.dcd_write, each.write)
                if data:
                    check(function, session.handle, each.buffer, each.offset, data, each.size)

        if self.transfers:
            session.worker.call(job)

    def after(self) -> None:
        for target, source in reversed(self._stores):
            target.store(source.load())
