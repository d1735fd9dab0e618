"""Work in flight."""

import contextlib
import copy
import ctypes
import threading
from collections.abc import Callable

from . import _native, errors
from ._native import check
from ._native import client as lib
from ._placement import Placement
from ._session import Session, wait_in_slices


class Request:
    """From Step.submit. One that is dropped still runs. Several threads may wait for it."""

    _session: Session | None = None  # while the work is unfinished

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._handle, self._failure = ctypes.c_void_p(), _native.Failure()
        self._ticket = object()
        self._turn = threading.Lock()  # a C request is for one thread at a time
        self._outcome: errors.Error | None = None

    def _send(self, submit: Callable[..., int], *arguments: object) -> None:
        session = self._session = self._placement.link.session
        crowded = bool(session.unfinished)
        session.unfinished.add(self._ticket)

        def send() -> None:
            check(submit, session.handle, *arguments, self._handle)

        try:
            if crowded:  # a full queue blocks
                session.worker.call(send)
            else:
                send()
        except errors.Error:
            session.unfinished.discard(self._ticket)
            self._session = None
            raise

    def _finish(self, timeout: float | None) -> None:
        def take_turn(ms: int) -> int:
            if not self._turn.acquire(timeout=ms / 1000):
                return _native.TIMEOUT if self._session else 0
            try:
                return self._collect(ms)
            finally:
                self._turn.release()

        wait_in_slices(take_turn, timeout)

    def _collect(self, ms: int) -> int:
        """Gives the code for a timeout while the work is unfinished."""
        if not self._session:
            return 0
        code: int = lib.dcd_wait(self._handle, ms, self._failure)
        if code == _native.TIMEOUT:
            return code
        outcome = None
        if code:
            call = lib.dcd_request_detail(self._handle, _native.FAILED_CALL)
            outcome = self._failure.exception(call)
        if isinstance(outcome, errors.Disconnected | errors.Forked):
            raise outcome
        self._session.unfinished.discard(self._ticket)
        self._outcome = outcome  # first: a thread that sees no session reads it without the lock
        self._session = None
        self._free()
        return code

    def _free(self) -> None:
        handle, self._handle = self._handle, ctypes.c_void_p()
        lib.dcd_request_free(handle)

    def wait(self, timeout: float | None = None) -> None:
        """Raises the work's error. After Timeout, which 0 gives at once, it can be called again.

        Without a `timeout`, the client's applies.
        """
        if session := self._session:
            self._finish(session.timeout if timeout is None else timeout)
        if self._outcome:
            raise copy.copy(self._outcome)  # whose traceback then makes no cycle with this

    def __del__(self) -> None:
        if session := self._session:
            if self._handle:
                session.outlast(self._placement.loan, lambda: check(lib.dcd_drain, session.handle))
                self._free()
            session.unfinished.discard(self._ticket)


def complete(
    placement: Placement, moves: bool, submit: Callable[..., int], *arguments: object
) -> Request:
    """Sends work, waits, and brings back what it wrote. `moves`: the mirrors travel apart."""
    request, session = Request(placement), placement.link.session
    with session.rewriting if placement.rewrites else contextlib.nullcontext():
        placement.before()
        if moves:
            placement.move(reads=False)
        request._send(submit, *arguments)
        request._finish(session.timeout)
        if isinstance(request._outcome, errors.BadIndex | None):
            if moves:
                placement.move(reads=True)
            placement.after()
    return request


def run_by_socket(
    session: Session, placement: Placement, step: ctypes.c_uint32, sizes: _native.Sizes
) -> None:
    """`complete` for a step that copies nothing. Only a slow or failed run needs a Request."""
    handle, failure = ctypes.c_void_p(), _native.Failure()
    try:
        if lib.dcd_submit_run_at(session.handle, step, sizes, None, 0, 0, handle, failure):
            raise failure.exception()
        if not lib.dcd_wait(handle, session.first_slice_ms, failure):
            finished, handle = handle, ctypes.c_void_p()
            lib.dcd_request_free(finished)
            return
    finally:
        if handle:
            request = Request(placement)
            request._handle, request._session = handle, session
    request.wait()
