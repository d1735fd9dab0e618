"""The daemon's life: starting, stopping, and engines that end."""

import mmap
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import (
    BACKEND,
    BUILD,
    Client,
    Refused,
    checked,
    ctl,
    eventually,
    is_gone,
    replaceable_daemon,
    run_daemon,
)
from workloads import MIB, Counter, Doorbell, call_lasting, holdings, import_memfd, sealed_memfd


def calls_started(daemon):
    plans = daemon.stats()["plans"]
    return plans["hits"] + plans["misses"]


@pytest.mark.threads
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_everything_survives_the_engine(daemon, client, number):
    values = np.arange(64, dtype="f4")
    with Client(daemon.url) as publisher:
        publisher.ask(
            "publish", tensors={"kept": publisher.put(values), "gone": publisher.put(values)}
        )
        publisher.ask("remove", names=["gone"])
        publisher.ask("bye")
    owned, mapped, hidden = client.put(values), client.put(values, "host"), client.put(values + 1)
    freed = client.put(values)
    fd = sealed_memfd(2 * MIB)
    imported = {**owned, "buffer": import_memfd(client, fd, 2 * MIB)["buffer"]}
    counter = Counter(client)
    copy = {"op": "copy", "tensors": {"src": hidden, "dst": imported}}
    step = client.ask("prepare", calls=[*counter.calls, copy])["step"]
    client.ask("free", buffer=hidden["buffer"])
    client.ask("free", buffer=freed["buffer"])
    where, (slab_fd,) = client.pass_descriptors("map", buffer=mapped["buffer"])
    before = holdings(daemon)

    with Doorbell(client) as bell, mmap.mmap(slab_fd, where["slab_size"]) as slab:
        for turn in [1, 2]:
            daemon.kill_engine(number)
            assert holdings(daemon) == before and daemon.stats()["restarts"] == turn
            assert bell.run(step) is None
            client.ask("run", step=step)
            assert counter.read() == 2 * turn
        slab[where["offset"] : where["offset"] + 4] = np.float32(-1).tobytes()
    assert client.get(mapped)[:2].tolist() == [-1, 1]
    assert (client.get(owned) == values).all()
    assert os.pread(fd, 256, 0) == (values + 1).tobytes()
    assert [entry["name"] for entry in client.ask("list")["names"]] == ["kept"]
    kept = client.ask("lookup", name="kept")["tensor"]
    assert (client.get(kept) == values).all()
    assert client.submit("write", buffer=kept["buffer"], data=b"x")()["code"] == "denied"
    for stale in [hidden, freed]:
        with pytest.raises(Refused, match="bad_handle"):
            client.get(stale)
    fresh = client.ask("alloc", size=256)["buffer"]
    assert fresh > kept["buffer"] and client.ask("read", buffer=fresh, size=256)["data"] == bytes(
        256
    )

    client.ask("remove", names=["kept"])
    client.ask("bye")
    eventually(lambda: holdings(daemon) == (0, 0, 0))
    os.close(fd), os.close(slab_fd)


def test_thousands_of_records_reach_the_next_engine(daemon, client):
    tensor = client.put(np.ones(1, "f4"))
    names = sorted("n" * (number % 200) + str(number) for number in range(3000))
    client.ask("publish", tensors=dict.fromkeys(names, tensor))
    late = client.put(np.arange(4, dtype="f4"), "host")  # a record with a descriptor
    daemon.kill_engine()
    client.redial()
    pages = [client.ask("list", after=after)["names"] for after in ["", names[999], names[1999]]]
    assert [entry["name"] for page in pages for entry in page] == names
    assert client.get(late).tolist() == [0, 1, 2, 3]


def test_a_call_in_flight_at_a_crash_is_not_run_again(daemon, client):
    counter = Counter(client)
    calls = counter.calls + call_lasting(client, 3)["calls"]
    before = calls_started(daemon)
    running, waiting = client.numbered("calls", calls=calls), client.numbered("sync")
    client.post(running), client.post(waiting)
    eventually(lambda: calls_started(daemon) > before)
    daemon.kill_engine()
    client.redial()
    assert client.exchange(running)["code"] == "outcome_unknown"
    assert client.exchange(waiting)["code"] == "ok"
    assert counter.read() <= 1 and daemon.stats()["ops"]["gemv"]["calls"] == 0


def test_a_doorbell_in_flight_at_a_crash_is_released(daemon, client):
    step = client.ask("prepare", **call_lasting(client, 3))["step"]
    with Doorbell(client) as bell:
        bell.ring(step)
        eventually(lambda: bell.words[68 // 4])
        daemon.kill_engine()
        assert bell.outcome()[0] == "outcome_unknown"


@pytest.mark.threads
def test_a_restart_drains_and_runs_the_program_now_on_disk(start_daemon, tmp_path):
    path = replaceable_daemon(tmp_path)
    daemon = start_daemon(executable=path)
    with Client(daemon.url) as client:
        counter = Counter(client)
        calls = call_lasting(client, 0.3)["calls"] + counter.calls
        os.replace(shutil.copy(path, f"{path}.new"), path)
        before = calls_started(daemon)
        running = client.submit("calls", calls=calls)
        eventually(lambda: calls_started(daemon) > before)
        daemon.admin("restart")
        checked(running())
        daemon.wait_for_epoch(2)
        assert os.stat(f"/proc/{daemon.stats()['engine_pid']}/exe").st_ino == os.stat(path).st_ino
        assert counter.read() == 1


def test_an_upgrade_may_move_a_link(start_daemon, tmp_path):
    for version in "old", "new":
        (tmp_path / version).mkdir()
        replaceable_daemon(tmp_path / version)
    (tmp_path / "current").symlink_to("old")
    daemon = start_daemon(executable="current/bin/decoded", cwd=tmp_path)
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("new")
    ctl(daemon, "restart")
    assert (tmp_path / "new/bin/decoded").samefile(f"/proc/{daemon.stats()['engine_pid']}/exe")


def test_a_restart_that_would_fail_is_refused_and_loses_nothing(start_daemon, tmp_path):
    path, token = replaceable_daemon(tmp_path), tmp_path / "token"
    library = path.parent / "libdecoded_cuda.so"
    library.symlink_to(BUILD / "lib/libfaulty_backend.so")
    token.write_text("secret")
    flags = ["--backend", "cuda", "--token-file", token]
    daemon = start_daemon(*flags, executable=path, env={"FAULT_FOLDER": str(tmp_path)})
    with Client(daemon.url) as client:
        kept = client.put(np.ones(1, "f4"))
        for file, content, cause in [
            (token, None, f"--token-file: cannot open {token}"),
            (token, " \n", "holds no token"),
            (library, "damaged", "loading a back end"),
            (path, None, "take over: No such file"),
            (path, "#!/bin/sh\nexit 3", "status 3"),
        ]:
            saved = file.rename(tmp_path / "saved")
            if content:
                file.write_text(content)
                file.chmod(0o755)
            assert cause in ctl(daemon, "restart", status=1).stderr
            daemon.process.send_signal(signal.SIGHUP)
            eventually(lambda cause=cause: daemon.log().count(cause) == 2)
            saved.replace(file)
        assert daemon.stats()["restarts"] == 0
        ctl(daemon, "restart")
        client.redial()
        assert client.get(kept) == 1


def test_a_stop_does_not_wait_for_a_restarts_check(start_daemon, tmp_path):
    path, pid = replaceable_daemon(tmp_path), tmp_path / "pid"
    daemon = start_daemon(executable=path)
    path.unlink()
    path.write_text(f"#!/bin/sh\necho $$ >{pid}; exec sleep 100")
    path.chmod(0o755)
    daemon.process.send_signal(signal.SIGHUP)
    check = int(eventually(lambda: pid.exists() and pid.read_text()))
    with pytest.raises(Refused, match="busy"):
        daemon.admin("restart")
    daemon.stop()
    eventually(lambda: is_gone(check))


def test_ctrl_c_is_a_stop_and_no_restart(daemon):
    os.kill(daemon.stats()["engine_pid"], signal.SIGINT)
    assert daemon.stats()["state"] == "serving"
    daemon.process.send_signal(signal.SIGINT)
    assert daemon.process.wait(60) == 0
    assert "draining, to stop" in daemon.log() and "restart" not in daemon.log()


def test_a_client_that_dies_between_engines_is_freed(daemon):
    script = "import sys, time; from harness import Client; c = Client(sys.argv[1]); "
    script += "c.ask('alloc', size=1); print(flush=True); time.sleep(120)"
    command = [sys.executable, "-c", script, daemon.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as holder:
        holder.stdout.readline()
        os.kill(daemon.stats()["engine_pid"], signal.SIGSTOP)
        holder.kill()
    daemon.wait_for_epoch(2)
    eventually(lambda: holdings(daemon) == (0, 0, 0))


def test_the_engine_never_outlives_the_keeper(daemon, client):
    engine = daemon.stats()["engine_pid"]
    with Doorbell(client) as bell:
        daemon.process.kill()
        daemon.process.wait()
        eventually(lambda: is_gone(engine))
        bell.wake.settimeout(60)
        assert bell.wake.recv(1) == b""


@pytest.mark.threads
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_finishes_what_has_started_and_leaves_nothing(daemon, client, number):
    work = call_lasting(client, 0.3)
    client.ask("publish", tensors={"w": client.put(np.ones(4, "f4"))})
    before = calls_started(daemon)
    running = client.submit("calls", **work)
    eventually(lambda: calls_started(daemon) > before)
    daemon.process.send_signal(number)
    checked(running())
    assert daemon.process.wait(60) == 0
    assert [path.name for path in daemon.log_path.parent.iterdir()] == ["daemon.log"]


def test_a_second_daemon_leaves_the_first_its_sockets(daemon, client):
    second = run_daemon("--backend", BACKEND, "--listen", daemon.url)
    assert second.returncode == 1 and "another daemon" in second.stderr
    with Client(daemon.url) as later, Doorbell(later):
        assert len(daemon.stats()["clients"]) == 2
