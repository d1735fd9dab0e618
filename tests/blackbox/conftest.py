import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from harness import BUILD, Client, Daemon, replaceable_daemon

LEAKS = Path(__file__).with_name("nng_leaks.txt")
os.environ.setdefault("LSAN_OPTIONS", f"suppressions='{LEAKS}':print_suppressions=0")


@pytest.fixture
def start_daemon():
    """Starts private daemons with the given flags; each must stop cleanly at the end."""
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            # Not pytest's own folder, whose path is too long for a socket.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dcd"))
            started = Daemon(folder, *flags, **options)
            stack.callback(started.stop)
            return started

        yield start


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def client(daemon):
    with Client(daemon.url) as connected:
        yield connected


@pytest.fixture
def start_faulty(start_daemon, tmp_path):
    """Starts daemons on faulty_backend.c, whose faults are files in tmp_path."""
    path = replaceable_daemon(tmp_path)
    (path.parent / "libdecoded_cuda.so").symlink_to(BUILD / "lib/libfaulty_backend.so")
    flags = ["--backend", "cuda", "--metrics", "127.0.0.1:0"]
    env = {"FAULT_FOLDER": str(tmp_path)}
    return lambda *more: start_daemon(*flags, *more, executable=path, env=env)
