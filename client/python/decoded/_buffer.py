"""The daemon's buffers, and their mappings in this process."""

from __future__ import annotations

import bisect
import ctypes
import weakref
from typing import NamedTuple

from . import _cuda, errors
from ._native import check
from ._native import client as lib
from ._session import Link, Session
from ._view import View

MEMORIES = ("device", "host", "weights", "mappable_weights")
_ON_DEVICE, _READ_ONLY = 1, 2


class Mapping(NamedTuple):
    address: int
    device: int | None
    writable: bool


class Buffer:
    """Freed with its last reference. `memory` is None for a published one, which is not ours."""

    def __init__(self, link: Link, handle: int, size: int, memory: str | None) -> None:
        self.link, self.handle, self.size, self.memory = link, handle, size, memory
        self.mapping: Mapping | None = None

    @staticmethod
    def allocate(link: Link, size: int, memory: str) -> Buffer:
        session = link.session
        if size >= 2**63:
            raise errors.Limit(f"{size} bytes are more than any memory")

        def job() -> Buffer:
            handle = ctypes.c_uint64()
            check(lib.dcd_alloc, session.handle, MEMORIES.index(memory), size, handle)
            return Buffer(link, handle.value, size, memory)

        session.free_postponed()
        return session.worker.call(job)

    def map(self) -> Mapping:
        session = self.link.session
        return self.mapping or session.worker.call(lambda: self._map(session))

    def _map(self, session: Session) -> Mapping:
        if self.mapping:
            return self.mapping
        address, flags, device = ctypes.c_void_p(), ctypes.c_uint(), None
        check(lib.dcd_map, session.handle, self.handle, address, flags)
        if flags.value & _ON_DEVICE:
            _cuda.ignore_captures()
            device = session.gpu = _cuda.find_device(session.uuid)
        self.mapping = Mapping(address.value or 0, device, not flags.value & _READ_ONLY)
        table = [entry for entry in session.mapped if entry[2]()]
        entry = (self.mapping.address, self.size, weakref.ref(self))
        bisect.insort(table, entry, key=lambda each: each[:2])
        session.mapped = table
        return self.mapping

    def __del__(self) -> None:
        session = self.link.current
        if session is None or not (self.memory or self.mapping):
            return
        function, handle = lib.dcd_free if self.memory else lib.dcd_unmap, self.handle
        if self.mapping and self.mapping.device is not None:
            session.postponed.append((function, handle))
            session.free_postponed()
        else:
            session.post(function, handle)


def find_mapped(session: Session, view: View) -> View:
    """The view as a part of a buffer, if it lies in one that is mapped."""
    if view.buffer:
        return view
    table, end, nearest = session.mapped, view.address + view.span, None
    for at in reversed(range(bisect.bisect(table, view.address, key=lambda each: each[0]))):
        start, size, reference = table[at]
        if nearest not in (None, start):  # a published buffer has an entry for each lookup
            break
        if buffer := reference():
            if end <= start + size:
                return View(view.dtype, view.shape, view.strides, view.address - start, buffer)
            nearest = start
    return view
