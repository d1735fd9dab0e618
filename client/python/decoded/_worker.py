"""A thread for the C library's blocking functions.

Python handles Ctrl-C only between its own instructions, so the caller waits on a lock while this
thread is in C. Finalisers, which must not block, leave their work here too. Jobs run in order.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from . import errors

T = TypeVar("T")
SLICE_MS = 50  # of a wait, between two looks for a signal
_TIDY_SECONDS = 0.25


class Worker:
    def __init__(self) -> None:
        # Runs after each job, and then regularly for as long as it answers True.
        self.tidy: Callable[[], bool] = lambda: False
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="decoded", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while self._serve_one(_TIDY_SECONDS if self.tidy() else None):
            pass
        self.tidy = lambda: False

    def _serve_one(self, patience: float | None) -> bool:
        with contextlib.suppress(queue.Empty, errors.Error):
            job = self._jobs.get(timeout=patience)
            if job is None:
                return False
            job()
        return True

    def post(self, job: Callable[[], object]) -> None:
        """Never blocks, and tells nobody if the daemon refuses."""
        self._jobs.put(job)

    def call(self, job: Callable[[], T]) -> T:
        """The job lets go of all it holds before the caller goes on. Ctrl-C leaves it running."""
        jobs, outcomes, failures, done = [job], list[T](), list[BaseException](), threading.Lock()
        del job

        def run() -> None:
            try:
                outcomes.append(jobs.pop()())
            except errors.Error as failure:
                failures.append(failure.with_traceback(None))
            except BaseException as failure:
                failures.append(failure)
            done.release()

        done.acquire()
        self.post(run)
        while not done.acquire(timeout=SLICE_MS / 1000):
            pass
        if failures:
            raise failures.pop()
        return outcomes.pop()

    def stop(self) -> None:
        self._jobs.put(None)

    def join(self) -> None:
        self._thread.join()
