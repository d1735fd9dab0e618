"""A private daemon process, and a client made only of stock pynng and msgpack.

The client follows docs/protocol.md and shares no code with libdecoded. DECODED_BUILD names the
build folder, and DECODED_TEST_BACKEND the back end (default cpu).
"""

import http.client
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import numpy as np
import pynng
import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("DECODED_BUILD", ROOT / "build")).resolve()
BACKEND = os.environ.get("DECODED_TEST_BACKEND", "cpu")
PATIENCE_S = 60
NUMPY_TYPES = {"f16": "f2", "f32": "f4", "i32": "i4", "u8": "u1"}


def program(name):
    return str(BUILD / "bin" / name)


def tool(name):
    """The path of a program that is not ours. Without it, the test is skipped."""
    path = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    return path or pytest.skip(f"{name} is not installed")


def shipped(name):
    """A file of systemd/, which a bundle lacks."""
    path = ROOT / "systemd" / name
    return path if path.exists() else pytest.skip(f"there is no {path}")


def replaceable_daemon(folder):
    """A copy of the program, in a folder where a test may put other files."""
    (folder / "lib").symlink_to(BUILD / "lib")
    (folder / "bin").mkdir()
    return Path(shutil.copy(program("decoded"), folder / "bin"))


def http_get(port, path, method="GET"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def run_daemon(*flags, **env):
    command = [program("decoded"), *flags]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=60, env={**os.environ, **env}
    )


def ctl_command(daemon, *words):
    return [program("decodectl"), "--url", daemon.url, *map(str, words)]


def ctl(daemon, *words, status=0):
    command = ctl_command(daemon, *words)
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE_S)
    assert done.returncode == status and "Sanitizer" not in done.stderr, done.stderr
    return done


def eventually(condition, timeout=PATIENCE_S):
    """The first true value of condition(), which must come in time."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < end, "the condition did not come true in time"
        time.sleep(0.01)
    return value


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Socket(pynng.Req0):
    def __del__(self):
        """Python's collector may run on one of nng's threads, where a close never returns."""


def dial(url, **options):
    return Socket(
        dial=url,
        resend_time=-1,
        recv_timeout=PATIENCE_S * 1000,
        send_timeout=PATIENCE_S * 1000,
        recv_max_size=0,
        reconnect_time_min=10,
        reconnect_time_max=50,
        **options,
    )


class Refused(Exception):
    def __init__(self, reply):
        super().__init__(f"{reply['code']}: {reply['message']}")
        self.code, self.message, self.reply = reply["code"], reply["message"], reply


def checked(reply):
    if reply["code"] != "ok":
        raise Refused(reply)
    return reply


class Daemon:
    def __init__(self, folder, *flags, executable=None, env=None, wait=True, **popen):
        self.url = f"ipc://{folder}/d.sock"
        self.stats_url = f"{self.url}.stats"
        self.log_path = Path(folder) / "daemon.log"
        command = [executable or program("decoded"), "--backend", BACKEND, "--listen", self.url]
        with open(self.log_path, "w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, flags)], stderr=log, env={**os.environ, **(env or {})}, **popen
            )
        if wait:
            eventually(lambda: "ready:" in self.log() or self.process.poll() is not None)
            assert self.process.poll() is None, self.log()

    def log(self):
        return self.log_path.read_text(errors="replace")

    def admin(self, kind, **fields):
        with dial(self.stats_url) as stats:
            stats.send(msgpack.packb({"type": kind, **fields}))
            return checked(msgpack.unpackb(stats.recv()))

    def stats(self):
        return self.admin("stats")

    def metrics_port(self):
        return int(eventually(lambda: re.search(r"metrics on port (\d+)\n", self.log()))[1])

    def get(self, path, method="GET"):
        """The status and text of a page of --metrics."""
        return http_get(self.metrics_port(), path, method)

    def wait_for_queued(self, count):
        eventually(lambda: sum(client["queued"] for client in self.stats()["clients"]) == count)

    def wait_for_epoch(self, epoch):
        eventually(lambda: f"epoch {epoch}\n" in self.log())

    def kill_engine(self, number=signal.SIGKILL):
        """Signals the engine, and waits until the next one serves."""
        before = self.stats()
        os.kill(before["engine_pid"], number)
        self.wait_for_epoch(before["epoch"] + 1)

    def stop(self):
        """Stops it, if it still runs, and fails unless that was clean."""
        if self.process.poll() is None:
            self.process.terminate()
            try:
                assert self.process.wait(PATIENCE_S) == 0, self.log()
            finally:
                self.process.kill()
        assert "Sanitizer" not in self.log() and "runtime error" not in self.log(), self.log()


class Client:
    def __init__(self, url, socket_options=None, **hello):
        self.url = url
        self.socket = dial(url, **(socket_options or {}))
        self.numbers = itertools.count(1)
        try:
            self.hello = checked(self.exchange({"type": "hello", "version": 1, **hello}))
        except BaseException:
            self.socket.close()
            raise
        self.token = self.hello["token"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def redial(self):
        self.socket.close()
        self.socket = dial(self.url)

    def post(self, message):
        """Sends a map or raw bytes. Returns a function that waits for the reply."""
        context = self.socket.new_context()
        context.send(message if isinstance(message, bytes) else msgpack.packb(message))

        def reply():
            with context:
                return msgpack.unpackb(context.recv())

        return reply

    def exchange(self, message):
        return self.post(message)()

    def numbered(self, kind, **fields):
        return {"type": kind, "token": self.token, "seq": next(self.numbers), **fields}

    def submit(self, kind, **fields):
        return self.post(self.numbered(kind, **fields))

    def ask(self, kind, **fields):
        return checked(self.submit(kind, **fields)())

    def put(self, array, memory="device"):
        """A tensor in a new buffer."""
        buffer = self.ask("alloc", size=array.nbytes, memory=memory)["buffer"]
        data, piece = array.tobytes(), self.hello["limits"]["inline_bytes"]
        for offset in range(0, len(data), piece):
            self.ask("write", buffer=buffer, offset=offset, data=data[offset : offset + piece])
        return {"buffer": buffer, **layout_of(array)}

    def get(self, tensor):
        dtype = np.dtype(NUMPY_TYPES[tensor["dtype"]])
        size = int(np.prod(tensor["shape"])) * dtype.itemsize
        reply = self.ask("read", buffer=tensor["buffer"], offset=tensor.get("offset", 0), size=size)
        return np.frombuffer(reply["data"], dtype).reshape(tensor["shape"])

    def pass_descriptors(self, kind, fds=(), /, **fields):
        """One request on the descriptor socket: its reply and the descriptors that came with it."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
            side.settimeout(PATIENCE_S)
            side.connect(self.url.removeprefix("ipc://") + ".fd")
            message = msgpack.packb({"type": kind, "token": self.token, **fields})
            socket.send_fds(side, [message], list(fds))
            data, received, _, _ = socket.recv_fds(side, 4096, 2)
        return checked(msgpack.unpackb(data)), received


def layout_of(array):
    dtype = next(name for name, code in NUMPY_TYPES.items() if np.dtype(code) == array.dtype)
    return {"dtype": dtype, "shape": list(array.shape)}


def inline(array):
    return {**layout_of(array), "data": array.tobytes()}


def from_inline(tensor):
    return np.frombuffer(tensor["data"], NUMPY_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
