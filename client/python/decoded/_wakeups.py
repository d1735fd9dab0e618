"""One thread that waits for all of a client's generations, on behalf of event loops."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import Iterator

from . import _native
from ._native_models import lib
from ._worker import SLICE_MS

_IDS = 1024


def _wake(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Wakeups:
    def __init__(self, client: ctypes.c_void_p) -> None:
        self._client, self._lock = client, threading.Lock()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._serving = False

    @contextlib.contextmanager
    def expect(self, sequence_id: int) -> Iterator[asyncio.Future[None]]:
        """The future is done once the sequence may have news. Poll it before awaiting that."""
        future = self._waiting[sequence_id] = asyncio.get_running_loop().create_future()
        try:
            yield future
        finally:
            self._waiting.pop(sequence_id, None)

    def serve(self, session: object) -> None:
        """Has the thread run while anyone waits. It keeps `session`, and so the client, open."""
        with self._lock:
            if not self._serving:
                threading.Thread(
                    target=self._run, args=[session], name="decoded", daemon=True
                ).start()
                self._serving = True

    def wake(self, ids: list[int]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for each in ids:
            if future := self._waiting.pop(each, None):
                by_loop.setdefault(future.get_loop(), []).append(future)
        for loop, futures in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(_wake, futures)

    def wake_all(self) -> None:
        self.wake(list(self._waiting))

    def _run(self, _session: object) -> None:
        ids, count = (ctypes.c_uint64 * _IDS)(), ctypes.c_size_t()
        while True:
            code = lib.dcd_wait_sequences(self._client, SLICE_MS, ids, _IDS, count, None)
            if code == 0:
                self.wake(ids[: count.value])
                continue
            if code != _native.TIMEOUT:  # each finds the cause when it polls
                self.wake_all()
            with self._lock:
                if not self._waiting:
                    self._serving = False
                    return
