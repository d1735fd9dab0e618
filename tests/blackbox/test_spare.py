"""The keeper holds the memory, whatever becomes of the program on disk and of the addresses."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import (
    BACKEND,
    BUILD,
    Client,
    ctl,
    eventually,
    free_port,
    program,
    replaceable_daemon,
    run_daemon,
)
from workloads import Counter


def put_script(path, text):
    path.unlink()
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def installed(start_daemon, tmp_path):
    """A daemon whose program, back end and libuv are copies that a test may spoil."""
    path = replaceable_daemon(tmp_path)
    (tmp_path / "lib").unlink()  # or the real back end would stand in for a missing one
    shutil.copy(BUILD / "lib/libfaulty_backend.so", path.parent / "libdecoded_cuda.so")
    needed = subprocess.check_output(["ldd", path], text=True)
    shutil.copy(re.search(r"libuv\S* => (\S+)", needed)[1], path.parent / "libuv.so.1")
    env = {"FAULT_FOLDER": str(tmp_path), "LD_LIBRARY_PATH": str(path.parent)}
    env["ASAN_OPTIONS"] = "verify_asan_link_order=0"  # it knows its library by a name alone
    return start_daemon("--backend", "cuda", executable=path, env=env), path.parent


@pytest.mark.parametrize("name", ["decoded", "libdecoded_cuda.so", "libuv.so.1"])
@pytest.mark.parametrize("content", [None, "damaged"])
def test_a_crash_goes_back_to_the_last_program_that_served(installed, name, content):
    daemon, folder = installed
    if name == "libuv.so.1" and not content:
        content = "\n"  # if it were missing, the system's would serve
    with Client(daemon.url) as client:
        counter = Counter(client)
        saved = (folder / name).rename(folder / "saved")
        if content:
            (folder / name).write_text(content)
        for turn in 1, 2:
            daemon.kill_engine()
            client.redial()
            client.ask("calls", calls=counter.calls)
            assert counter.read() == turn and daemon.stats()["spare"]
        assert "the program on disk did not start" in ctl(daemon, "doctor", status=1).stdout
        assert "not restarting" in ctl(daemon, "restart", status=1).stderr
        saved.replace(folder / name)
        ctl(daemon, "restart")
        client.redial()
        assert counter.read() == 2 and not daemon.stats()["spare"]


def test_a_program_that_passes_its_check_and_fails_loses_nothing(installed):
    daemon, folder = installed
    with Client(daemon.url) as client:
        kept = client.put(np.ones(1, "f4"))
        put_script(folder / "decoded", "exit 0")
        assert "has taken over again" in ctl(daemon, "restart", status=1).stderr
        client.redial()
        assert client.get(kept) == 1


def test_the_spare_is_the_newest_program_that_served(installed):
    daemon, folder = installed
    newer = Path(program("decoded")).read_bytes() + b"newer"
    (folder / "decoded").unlink()
    (folder / "decoded").write_bytes(newer)
    (folder / "decoded").chmod(0o755)
    for _ in range(2):  # an engine that drains has served
        ctl(daemon, "restart")
    (folder / "decoded").unlink()
    daemon.kill_engine()
    assert Path(f"/proc/{daemon.stats()['engine_pid']}/exe").read_bytes() == newer


def test_memory_is_held_for_as_long_as_no_engine_starts(installed, tmp_path):
    daemon, _ = installed
    with Client(daemon.url) as client:
        kept = client.put(np.ones(1, "f4"))
        (tmp_path / "absent").touch()
        os.kill(daemon.stats()["engine_pid"], signal.SIGKILL)
        eventually(lambda: daemon.log().count("the device is absent") > 8)
        (tmp_path / "absent").unlink()
        daemon.wait_for_epoch(2)
        client.redial()
        assert client.get(kept) == 1


def test_a_healthy_engine_resets_the_count_of_crashes(installed):
    """Or the third early crash of a program's life would set it aside."""
    daemon, folder = installed
    for _ in range(4):
        os.replace(shutil.copy(program("decoded"), folder / "new"), folder / "decoded")
        daemon.kill_engine()
        assert not daemon.stats()["spare"]
        ctl(daemon, "restart")


@pytest.mark.parametrize("kind", ["ipc", "tcp"])
def test_a_second_daemon_cannot_start_between_two_engines(start_daemon, tmp_path, kind):
    path, tcp = replaceable_daemon(tmp_path), f"tcp://127.0.0.1:{free_port()}"
    daemon = start_daemon("--listen", tcp, "--insecure", executable=path)
    url = daemon.url if kind == "ipc" else tcp
    wait = f'touch "{tmp_path}/waits"; until [ -e "{tmp_path}/go" ]; do sleep 0.02; done'
    put_script(path, f'{wait}; exec "{program("decoded")}" "$@"')
    with Client(url) as client:
        kept = client.put(np.ones(1, "f4"))
        os.kill(daemon.stats()["engine_pid"], signal.SIGKILL)
        eventually((tmp_path / "waits").exists)
        for _ in range(2):
            second = run_daemon("--backend", BACKEND, "--listen", url, "--insecure")
            assert second.returncode == 1 and "another daemon" in second.stderr
        (tmp_path / "go").touch()
        daemon.wait_for_epoch(2)
        client.redial()
        assert client.get(kept) == 1


def test_a_killed_daemon_leaves_no_lock_in_the_way(daemon):
    daemon.process.kill()
    daemon.process.wait()
    eventually(lambda: "no back end" in run_daemon("--backend=x", "--listen", daemon.url).stderr)
