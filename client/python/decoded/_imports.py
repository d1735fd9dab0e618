"""Lending this process's own GPU allocations to the daemon.

The daemon opens a whole allocation, of which a PyTorch tensor is a slice. Opening is slow, so it
stays open for the next call. For that long it must not be freed, so the table holds the tensor that
used it last. An allocation that nothing has used for a moment is closed, and its tensor let go.
"""

import ctypes
import threading
import time
import weakref
from dataclasses import dataclass, field

from . import _cuda, errors
from ._native import check
from ._native import client as lib
from ._view import View
from ._worker import Worker

LINGER_SECONDS = 1.0


class Loan:
    """For as long as it lives, these tensors stay allocated and the daemon has them open."""

    def __init__(self) -> None:
        self.owners: list[object] = []


@dataclass
class _Allocation:
    buffer: int
    start: int
    anchor: object
    used_at: float
    loans: weakref.WeakSet[Loan] = field(default_factory=weakref.WeakSet)


class Imports:
    def __init__(self, client: ctypes.c_void_p, worker: Worker) -> None:
        self._client, self._worker = client, worker
        self._lock = threading.Lock()
        self._open: dict[int, _Allocation] = {}

    def lend(self, view: View, device: int, loan: Loan) -> tuple[int, int]:
        """The buffer that has the view, and its offset there."""
        key = _cuda.allocation_id(device, view.address)
        loan.owners.append(view.owner)
        found = self._use(key, view, loan)
        if found is None:
            found = self._worker.call(lambda: self._add(key, view, device, loan))
        return found.buffer, view.address - found.start

    def _use(self, key: int, view: View, loan: Loan) -> _Allocation | None:
        with self._lock:
            found = self._open.get(key)
            if found:
                found.loans.add(loan)
                found.anchor, found.used_at = view.owner, time.monotonic()
        return found

    def _add(self, key: int, view: View, device: int, loan: Loan) -> _Allocation:
        if found := self._use(key, view, loan):
            return found
        _cuda.ignore_captures()
        start, size = _cuda.allocation_range(device, view.address)
        buffer = ctypes.c_uint64()
        check(lib.dcd_import_pointer, self._client, start, size, buffer)
        made = _Allocation(buffer.value, start, view.owner, time.monotonic())
        made.loans.add(loan)
        with self._lock:
            self._open[key] = made
        return made

    def close_idle(self, seconds: float = LINGER_SECONDS) -> bool:
        """On the worker's thread. Tells whether any allocation is still open."""
        for key, each in list(self._open.items()):
            with self._lock:
                if each.loans or time.monotonic() - each.used_at < seconds:
                    continue
                del self._open[key]
            try:
                check(lib.dcd_free, self._client, each.buffer)
            except (errors.BadHandle, errors.Expired):
                pass
            except errors.Error:  # the daemon may still have it: keep it aside and ask again
                each.used_at = time.monotonic()
                with self._lock:
                    self._open[-each.buffer] = each
        return bool(self._open)

    def forget(self) -> None:
        """Once the daemon has dropped the client."""
        self._open.clear()
