"""A connection's life.

Closing a C client unmaps its memory and may not meet another thread inside it. So a Session is
closed by its last reference, which a call in progress or an array over mapped memory may hold.
Everything else reaches it through a Link, which Client.close and a fork cut.
"""

from __future__ import annotations

import ctypes
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import _cuda, _native, errors
from ._imports import Imports, Loan
from ._native import check
from ._native import client as lib
from ._wakeups import Wakeups
from ._worker import SLICE_MS, Worker


class Doorbell:
    def __init__(self) -> None:
        self.handle, self.failure = ctypes.c_void_p(), _native.Failure()

    def exception(self) -> errors.Error:
        return self.failure.exception(lib.dcd_doorbell_detail(self.handle, _native.FAILED_CALL))


def wait_in_slices(wait: Callable[[int], int], seconds: float | None) -> int:
    """Calls `wait(milliseconds)` until it gives another code than timeout."""
    end = time.monotonic() + (math.inf if seconds is None else seconds)
    while True:
        code = wait(math.ceil(min(SLICE_MS, max(end - time.monotonic(), 0) * 1000)))
        if code != _native.TIMEOUT:
            return code
        if time.monotonic() >= end:
            raise errors.Timeout(f"no answer within {seconds:g} s; the work may still run")


class Session:
    def __init__(self, handle: ctypes.c_void_p, worker: Worker, timeout: float | None) -> None:
        self.handle, self.worker, self.timeout = handle, worker, timeout
        self.first_slice_ms = math.ceil(min(SLICE_MS, (timeout or math.inf) * 1000))
        self.imports = Imports(handle, worker)
        worker.tidy = self.imports.close_idle
        self.backend: str = lib.dcd_info_text(handle, b"backend").decode()
        self.uuid: str = (lib.dcd_info_text(handle, b"device.uuid") or b"").decode()
        self.inline_bytes: int = lib.dcd_info_number(handle, b"limits.inline_bytes")
        self.can_import = bool(lib.dcd_has_feature(handle, b"ipc_imports"))
        self.can_ring = bool(lib.dcd_has_feature(handle, b"doorbells"))

        self.gpu: int | None = None  # the daemon's, once this process shares memory on it
        self.mapped: list[tuple[int, int, weakref.ref[Any]]] = []  # buffers; sorted, replaced whole
        self.postponed: list[tuple[Callable[..., int], int]] = []  # frees of mapped GPU memory

        self.rewriting = threading.Lock()  # held by work that updates a copied tensor
        self.unfinished: set[object] = set()  # work that a doorbell must not overtake
        self.stranded: list[Loan] = []  # of work that was never seen to end
        self.doorbells: list[Doorbell] = []
        self.idle_doorbells: list[Doorbell] = []
        self.stream_doorbells: dict[int, Doorbell] = {}
        self.enqueued: set[object] = set()  # steps that a graph may replay at any time
        self.stream_failure: errors.Error | None = None

        self.closers: dict[int, Callable[[], None]] = {}  # of the open sequences
        self.wakeups = Wakeups(handle)

    def ask(self, function: Callable[..., int], *arguments: object) -> None:
        """Calls a blocking function of the C client."""
        self.worker.call(lambda: check(function, self.handle, *arguments))

    def post(self, function: Callable[..., int], *arguments: object) -> None:
        self.worker.post(lambda: check(function, self.handle, *arguments))

    def wait_for_streams(self) -> None:
        if self.gpu is not None:
            _cuda.wait_for_streams(self.gpu)

    def free_postponed(self) -> None:
        """Frees mapped GPU memory, once this process's own kernels are done with it."""
        if not self.postponed or self.gpu is None or _cuda.is_capturing():
            return
        frees, self.postponed = self.postponed, []
        _cuda.synchronize(self.gpu)
        for function, buffer in frees:
            self.post(function, buffer)

    def open_doorbell(self) -> Doorbell:
        made = Doorbell()

        def job() -> None:
            check(lib.dcd_doorbell_open, self.handle, made.handle)
            self.doorbells.append(made)

        self.worker.call(job)
        return made

    def outlast(self, loan: Loan, wait: Callable[[], object]) -> None:
        """Keeps the tensors of work that nobody waits for any more, until `wait` sees it end."""
        self.unfinished.add(wait)
        self.stranded.append(loan)

        def job() -> None:
            try:
                wait()
                self.stranded.remove(loan)
            finally:
                self.unfinished.discard(wait)

        self.worker.post(job)

    def __del__(self) -> None:
        handle, doorbells, imports = self.handle, self.doorbells, self.imports
        closers = self.closers
        loans = [*self.stranded, *self.enqueued]
        gpu = self.gpu if self.mapped or self.stream_doorbells else None

        def close() -> None:
            try:
                if gpu is not None:
                    _cuda.synchronize(gpu)
            finally:
                for doorbell in doorbells:
                    lib.dcd_doorbell_close(doorbell.handle)
                lib.dcd_close(handle)
                while closers:
                    closers.popitem()[1]()
                imports.forget()
                loans.clear()

        self.worker.post(close)
        self.worker.stop()


class Link:
    def __init__(self, session: Session) -> None:
        self.current: Session | None = session
        self._process = os.getpid()
        _links.add(self)

    @property
    def session(self) -> Session:
        if session := self.current:
            return session
        if os.getpid() == self._process:
            raise errors.Disconnected("the client was closed")
        raise errors.Forked(
            "this process was forked from one that had connected; connect after the fork, or use "
            "multiprocessing's spawn method"
        )


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _cut_links() -> None:
    for link in list(_links):
        link.current = None


os.register_at_fork(after_in_child=_cut_links)
# Later than atexit, whose handlers may still use a client.
ctypes.pythonapi.Py_AtExit(lib.dcd_leave)
