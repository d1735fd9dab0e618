"""Lists of calls that the daemon checks once and launches as one graph."""

import ctypes
import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np

from . import _arrays, _cuda, _native, errors
from ._catalogue import OPS
from ._native import check
from ._native import client as lib
from ._open import OpenAxes
from ._placement import Call, Placement, refuse_stale_indices
from ._served import allocate, make_call
from ._session import Doorbell, Link, Session, wait_in_slices
from ._signatures import Array, Ops
from .request import Request, complete, run_by_socket

_ring, _wait = lib.dcd_doorbell_ring_at, lib.dcd_doorbell_wait
_MOST_DEADLINE_US = 2**32 - 1


@functools.lru_cache(maxsize=4096, typed=True)
def _sizes(tokens: int, sequences: int) -> _native.Sizes:
    for name, count in (("tokens", tokens), ("sequences", sequences)):
        if not isinstance(count, int | np.integer) or not 0 <= count < 2**31:
            raise errors.BadArgument(f"{name}: got {count!r}, needs a count")
    return _native.Sizes(tokens, sequences)


class _Prepared:
    """A step in the daemon, which is released with the last reference to this."""

    def __init__(self, placement: Placement) -> None:
        self.placement, self.number = placement, ctypes.c_uint32()
        inside = placement.transfers if placement.transfers_fit_a_request else []
        self.transfers, self.count = (_native.Transfer * len(inside))(*inside), len(inside)

    def __del__(self) -> None:
        session, loan, number = self.placement.link.current, self.placement.loan, self.number
        if session and number:
            session.outlast(loan, lambda: check(lib.dcd_release, session.handle, number))


class Step(Ops):
    """From Client.record. Its ops add calls, and give the tensors that each run will write.

    A step keeps its tensors alive. Change their contents between runs, in place, and do not
    resize them or move them to shared memory.
    """

    def __init__(self, link: Link, tokens: int, sequences: int) -> None:
        self._link, self._most = link, _sizes(tokens, sequences)
        self._open = OpenAxes(link, tokens, sequences) if tokens or sequences else None
        self._calls: list[Call] | None = []  # None once recording has ended
        self._prepared: _Prepared | None = None
        self._refreshers: list[Any] = []
        self._storages: dict[int, tuple[str, Callable[[], int]]] = {}  # PyTorch's, by address

    def open(self, *tensors: Array, axis: int = 0, follows: str = "tokens") -> None:
        """Lets an axis of these tensors follow each run's "tokens" or "sequences".

        It must have an entry for each of the most, or one more, or several for each token. Views
        of the tensors, and the outputs of calls that take them, are then open too.
        """
        if self._open is None:
            raise errors.BadArgument("only a step from client.record(tokens=...) can be open")
        for each in tensors:
            self._open.add(_arrays.view_of(each), axis, follows)

    def _call(self, op: str, outputs: tuple[str, ...], arguments: dict[str, Any]) -> list[Array]:
        if self._calls is None:
            raise errors.BadArgument("the step's recording has ended; record another")
        for name, facts in OPS[op].tensors.items():
            if facts.is_scalar and isinstance(arguments[name], float | int | np.generic):
                value = np.array(arguments[name], np.float32).tobytes()
                arguments[name] = constant = allocate(self._link, (), "f32", "device")
                self._link.session.ask(lib.dcd_write, constant._buffer.handle, 0, value, len(value))
        call, results = make_call(self._link, op, outputs, arguments)
        if self._open:
            self._open.apply(call)
        for name, view in call.bound.views.items():
            if view.span and (locate := getattr(view.owner, "data_ptr", None)):
                self._storages.setdefault(locate(), (f"{name} of call {len(self._calls)}", locate))
        self._calls.append(call)
        return results

    def _refuse_moved(self) -> None:
        """PyTorch can give a storage new memory and free the old, whoever holds the storage."""
        for address, (name, locate) in self._storages.items():
            if locate() != address:
                raise errors.BadArgument(
                    f"{name}: its memory has moved since it was recorded, as by resize_, "
                    "share_memory_ or a multiprocessing queue; record the step again"
                )

    def __enter__(self) -> "Step":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: object, traceback: TracebackType | None
    ) -> None:
        calls, self._calls, self._open = self._calls, None, None
        if kind or calls is None:
            return
        session = self._link.session
        self._refuse_moved()
        refuse_stale_indices(session, calls)
        placement = Placement(self._link, calls, may_inline=False)
        prepared = _Prepared(placement)
        session.worker.call(
            lambda: check(
                lib.dcd_prepare_open,
                session.handle,
                placement.handles,
                len(calls),
                self._most,
                prepared.number,
            )
        )
        self._refreshers = [each for call in calls for each in call.bound.refreshers]
        self._prepared = prepared

    def _ready(self) -> _Prepared:
        if prepared := self._prepared:
            self._refuse_moved()
            return prepared
        if self._calls is None:
            raise errors.BadHandle("the step was released, or could not be prepared")
        raise errors.BadArgument("a step can run only after its `with client.record()` block")

    def run(self, tokens: int = 0, sequences: int = 0) -> None:
        """Runs the step and waits: by doorbell if the daemon is local and no tensor is copied."""
        session, prepared, sizes = self._link.current, self._prepared, _sizes(tokens, sequences)
        if not (session and prepared) or session.unfinished or prepared.placement.copies:
            return self._complete(sizes).wait()
        if self._storages:
            self._refuse_moved()
        for refresh in self._refreshers:
            refresh()
        if session.gpu is not None:
            _cuda.wait_for_streams(session.gpu)
        if not session.can_ring:
            return run_by_socket(session, prepared.placement, prepared.number, sizes)
        try:
            bell = session.idle_doorbells.pop()
        except IndexError:
            try:
                bell = session.open_doorbell()
            except errors.Limit:
                return run_by_socket(session, prepared.placement, prepared.number, sizes)
        try:
            code = _ring(bell.handle, prepared.number, sizes, 0, bell.failure)
            code = code or _wait(bell.handle, session.first_slice_ms, bell.failure)
            if code == _native.TIMEOUT:
                code = _await(bell, session.timeout)
        except BaseException:
            session.outlast(prepared.placement.loan, functools.partial(_reclaim, session, bell))
            raise
        failure = bell.exception() if code else None
        session.idle_doorbells.append(bell)
        if failure:
            raise failure

    def _complete(self, sizes: _native.Sizes, deadline_us: int = 0) -> Request:
        prepared = self._ready()
        moves = len(prepared.placement.transfers) > prepared.count
        submission = (prepared.number, sizes, prepared.transfers, prepared.count, deadline_us)
        return complete(prepared.placement, moves, lib.dcd_submit_run_at, *submission)

    def submit(
        self, deadline: float | None = None, *, tokens: int = 0, sequences: int = 0
    ) -> Request:
        """Starts a run. It fails with Deadline if the daemon has not begun it in so many seconds.

        A step that copies tensors has finished when this returns.
        """
        if deadline is not None and not 0 < deadline * 1e6 <= _MOST_DEADLINE_US:
            raise errors.BadArgument(f"deadline: got {deadline}, needs above 0 and up to 4294 s")
        prepared, deadline_us = self._ready(), max(round(deadline * 1e6), 1) if deadline else 0
        sizes = _sizes(tokens, sequences)
        if prepared.placement.copies:
            return self._complete(sizes, deadline_us)
        request = Request(prepared.placement)
        prepared.placement.before()
        request._send(lib.dcd_submit_run_at, prepared.number, sizes, None, 0, deadline_us)
        return request

    def enqueue(self, stream: Any = None, *, tokens: int = 0, sequences: int = 0) -> None:
        """Puts a run on a CUDA stream, by default PyTorch's current one, and returns at once.

        A CUDA graph can capture this. Client.synchronize raises the run's error. Where there is no
        stream order, as with a remote daemon, it waits for the run instead.
        """
        session, prepared = self._link.session, self._ready()
        can_ring = session.can_ring and not prepared.placement.copies
        if can_ring and stream is None and session.gpu is None and _cuda.is_capturing():
            session.gpu = _cuda.find_device(session.uuid)
        if not can_ring or (stream is None and session.gpu is None):
            _cuda.refuse_capture()
            try:
                self.run(tokens, sequences)
            except errors.BadIndex as failure:
                session.stream_failure = session.stream_failure or failure.with_traceback(None)
            return
        current = 0 if session.gpu is None else _cuda.current_stream(session.gpu)
        raw = current if stream is None else int(getattr(stream, "cuda_stream", stream))
        if self._refreshers and raw != current:
            raise errors.BadArgument("a step with int64 indices runs on the current stream only")
        if session.unfinished:
            session.ask(lib.dcd_drain)
        for refresh in self._refreshers:
            refresh()
        if session.gpu is None:
            session.gpu = _cuda.find_device(session.uuid)
        bell = session.stream_doorbells.get(raw)
        if bell is None:
            bell = session.stream_doorbells.setdefault(raw, session.open_doorbell())
        session.enqueued.add(prepared)
        sizes = _sizes(tokens, sequences)
        if lib.dcd_doorbell_enqueue_at(bell.handle, prepared.number, sizes, raw, bell.failure):
            raise bell.failure.exception()

    def release(self) -> None:
        """Frees the step now. Only this or closing the client frees one that was enqueued."""
        session, prepared = self._link.current, self._prepared
        if session and session.gpu is not None and prepared in session.enqueued:
            session.worker.call(functools.partial(_cuda.synchronize, session.gpu))
            session.enqueued.discard(prepared)
        self._calls, self._prepared, self._refreshers, self._storages = None, None, [], {}


def _await(bell: Doorbell, timeout: float | None) -> int:
    return wait_in_slices(lambda ms: _wait(bell.handle, ms, bell.failure), timeout)


def _reclaim(session: Session, bell: Doorbell) -> None:
    if _await(bell, session.timeout):
        session.stream_failure = session.stream_failure or bell.exception()
    session.idle_doorbells.append(bell)
