"""Failures that nobody waited for, work behind a crash, and a client that simply exits."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import start_daemon
from kits import eventually

import decoded
from decoded._native import PREFIX


def counting_step(client):
    value, before = client.empty((1, 1, 1), "f32"), client.empty((1, 1), "f32")
    one = client.tensor(np.eye(1, 16, dtype="f2"))
    with client.record() as step:
        step.copy(src=value[0], dst=before)
        step.gemv(w=one, x=one, bias=before, out=value)
    return step, lambda: int(client.read(value).item())


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """A daemon whose device hangs while the file exists; see tests/blackbox/faulty_backend.c."""
    (tmp_path / "decoded").write_bytes(Path(decoded.daemon.program("decoded")).read_bytes())
    (tmp_path / "decoded").chmod(0o755)
    (tmp_path / "libdecoded_cuda.so").symlink_to(PREFIX / "lib/libfaulty_backend.so")
    monkeypatch.setenv("FAULT_FOLDER", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(PREFIX / "lib"), prepend=os.pathsep)
    monkeypatch.setattr(decoded.daemon, "program", lambda name: str(tmp_path / name))
    with start_daemon("--backend", "cuda") as daemon:
        yield daemon, tmp_path / "hang"


def crash(client, hang):
    eventually(hang.with_name("hanging").exists)
    os.kill(client.stats()["engine_pid"], signal.SIGKILL)
    hang.unlink()


@pytest.mark.parametrize("kept", [True, False])
def test_a_crash_under_submitted_steps_comes_out_and_stops_the_rest(faulty, kept):
    daemon, hang = faulty
    with decoded.connect(daemon.url) as client:
        step, count = counting_step(client)
        hang.touch()
        requests = [step.submit() for _ in range(30)]
        crash(client, hang)
        if not kept:
            requests.clear()
        eventually(lambda: client.info("epoch") == 2)
        last = step.submit()  # by a caller who has not been told yet
        with pytest.raises(decoded.OutcomeUnknown):
            client.synchronize()
        for request in [*requests[1:], last]:
            with pytest.raises(decoded.OutOfOrder):
                request.wait()
        client.synchronize()
        torn = count()
        assert torn <= 1
        step.run()
        assert count() == torn + 1


def test_a_doorbell_does_not_overtake_a_failure_that_nobody_has_seen(faulty):
    daemon, hang = faulty
    with decoded.connect(daemon.url) as client:
        step, count = counting_step(client)
        step.run()
        hang.touch()
        step.submit()
        crash(client, hang)
        eventually(lambda: not client._link.session.unfinished)
        with pytest.raises(decoded.OutOfOrder):
            step.run()
        assert count() <= 2


def test_a_dropped_run_that_failed_comes_out_of_synchronize_once(cpu_daemon):
    with decoded.connect(cpu_daemon.url) as client:
        rows = client.empty((2, 4), "f32")
        with client.record() as step:
            wrong = client.tensor(np.array([0, 7], "i4"))
            step.copy(src=rows, src_rows=wrong, dst=client.empty((2, 4), "f32"))
        step.submit()
        with pytest.raises(decoded.BadIndex):
            client.synchronize()
        client.synchronize()


@pytest.mark.parametrize("cpu_daemon", [("--lease-ms", "600000")], indirect=True)
@pytest.mark.parametrize("ending", ["", "del client, kept", "raise SystemExit(0)"])
def test_a_client_that_simply_exits_says_bye(cpu_daemon, ending):
    script = "import decoded, sys; client = decoded.connect(sys.argv[1])\n"
    script += f"kept = client.empty(4, 'f32')\n{ending}"
    subprocess.run([sys.executable, "-c", script, cpu_daemon.tcp_url], check=True, timeout=120)
    with decoded.connect(cpu_daemon.url) as client:
        eventually(lambda: len(client.stats()["clients"]) == 1)
