"""A daemon of one's own, for scripts and tests."""

import atexit
import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import tempfile

from . import _native, errors
from ._worker import SLICE_MS, Worker

_SET_PARENT_DEATH_SIGNAL = 1
_LONGEST_FOLDER = 60  # a socket's path has 107 bytes
_prctl = ctypes.CDLL(None).prctl


def program(name: str) -> str:
    return str(_native.PREFIX / "bin" / name)


class Daemon:
    """Starts `decoded` with the flags, on a private socket at `url`, and waits for any `--load`.

    It ends with this process. The terminal's signals, such as Ctrl-C, do not reach it.
    """

    def __init__(self, *flags: str) -> None:
        is_short = len(tempfile.gettempdir()) <= _LONGEST_FOLDER
        self._folder = tempfile.mkdtemp(prefix="decoded-", dir=None if is_short else "/tmp")
        self.url = f"ipc://{self._folder}/decoded.sock"
        # The kernel signals the daemon when the thread that started it ends, so it gets its own.
        self._parent, self._starter = os.getpid(), Worker()
        atexit.register(self.stop)
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
                notices.bind(path := f"{self._folder}/notify")
                self._starter.call(lambda: self._start(flags, path))
                self._wait_until_ready(notices)
            os.unlink(path)
        except BaseException:
            self.stop()
            raise

    def _start(self, flags: tuple[str, ...], notify_path: str) -> None:
        def end_with_parent() -> None:
            _prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGTERM))
            if os.getppid() != self._parent:
                os._exit(1)

        self.process = subprocess.Popen(
            [program("decoded"), "--listen", self.url, *flags],
            env=os.environ | {"NOTIFY_SOCKET": notify_path},
            start_new_session=True,
            preexec_fn=end_with_parent,
        )

    def _wait_until_ready(self, notices: socket.socket) -> None:
        """A load may take any time. The daemon itself gives up on engines that do not start."""
        notices.settimeout(SLICE_MS / 1000)
        while self.process.poll() is None:
            with contextlib.suppress(TimeoutError):
                if b"READY=1" in notices.recv(4096).splitlines():
                    return
        raise errors.Disconnected("the daemon did not start; its log is on standard error")

    def stop(self) -> None:
        if os.getpid() != self._parent:
            return
        if hasattr(self, "process"):
            self.process.terminate()
            self.process.wait()
        self._starter.stop()
        shutil.rmtree(self._folder, ignore_errors=True)
        atexit.unregister(self.stop)

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
