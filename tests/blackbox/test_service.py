"""Life under systemd: the units, the notifications, and checkpoints to load at the start."""

import os
import queue
import re
import shlex
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from checkpoints import write_zeros
from harness import (
    BACKEND,
    PATIENCE_S,
    Client,
    ctl,
    eventually,
    is_gone,
    program,
    replaceable_daemon,
    run_daemon,
    shipped,
    tool,
)
from workloads import Counter, holdings


class Manager:
    """systemd's end of a notify socket. A thread reads it, since a full one blocks the sender."""

    def __init__(self, notify):
        self.socket = notify
        notify.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        notify.bind("")  # any abstract address
        self.env = {"NOTIFY_SOCKET": "@" + notify.getsockname()[1:].decode()}
        self.senders, self.messages = set(), queue.Queue()

    def listen(self):
        while (received := self.socket.recvmsg(4096, 64))[0]:
            text, ((_, _, credentials),), _, _ = received
            self.senders.add(memoryview(credentials).cast("i")[0])
            self.messages.put(text.decode().split("\n")[0])

    def receive(self):
        return self.messages.get(timeout=PATIENCE_S)

    def next_change(self):
        return eventually(lambda: (message := self.receive()) != "WATCHDOG=1" and message)

    def backlog(self):
        return [self.receive() for _ in range(self.messages.qsize())]


@pytest.fixture
def manager():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
        made = Manager(notify)
        listener = threading.Thread(target=made.listen)
        listener.start()
        yield made
        notify.shutdown(socket.SHUT_RD)
        listener.join()


def test_the_keeper_tells_systemd_of_every_change(start_daemon, manager):
    daemon = start_daemon(env=manager.env, wait=False)
    assert manager.next_change() == "READY=1"
    Client(daemon.url, {"block_on_dial": True}).socket.close()
    assert [manager.receive(), manager.receive()] == ["WATCHDOG=1"] * 2
    for cause in [
        lambda: daemon.process.send_signal(signal.SIGHUP),
        lambda: daemon.admin("restart"),
        lambda: os.kill(daemon.stats()["engine_pid"], signal.SIGKILL),
    ]:
        cause()
        assert manager.next_change() == "RELOADING=1"
        while (change := manager.next_change()) != "READY=1":
            assert change == "RELOADING=1"
    daemon.stop()
    assert manager.next_change() == "STOPPING=1"
    assert manager.senders == {daemon.process.pid}  # systemd listens to no other


def test_the_watchdog_is_fed_while_an_engine_hangs_in_its_start(start_daemon, manager, tmp_path):
    path = replaceable_daemon(tmp_path)
    daemon = start_daemon(executable=path, env=manager.env)
    assert manager.next_change() == "READY=1"
    path.rename(f"{path}.real")
    write_script(path, f'until [ -e "{tmp_path}/go" ]; do sleep 0.02; done; exec "$0.real" "$@"')
    os.kill(daemon.stats()["engine_pid"], signal.SIGKILL)
    assert manager.next_change() == "RELOADING=1"
    assert [manager.receive(), manager.receive()] == ["WATCHDOG=1"] * 2
    (tmp_path / "go").touch()
    assert manager.next_change() == "READY=1"


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


# ---- The units ----


def settings_of(unit, key):
    return re.findall(rf"^{key}=(.*)", shipped(unit).read_text(), re.M)


def test_systemd_accepts_the_units(tmp_path):
    """With the programs where this build has them, and a stand-in for the others."""
    names = "decoded@.service", "decoded-http@.service", "decoded-mps.service"
    for unit in names:
        text = re.sub(
            r"^(Exec\w+=)decode", rf"\1{program('decode')}", shipped(unit).read_text(), flags=re.M
        )
        (tmp_path / unit).write_text(re.sub("=(nvidia-cuda-mps-control|/opt/\\S+)", "=true", text))
    analyze = [tool("systemd-analyze"), "--man=no", "verify"]
    units = [tmp_path / name.replace("@", "@3") for name in names]
    done = subprocess.run([*analyze, *units], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "decoded" not in done.stdout + done.stderr, done.stderr


@pytest.mark.parametrize(
    "stats", [{}, {"DECODED_STATS": "tcp://127.0.0.1:0", "DECODED_INSECURE": "1"}]
)
def test_the_units_commands_work_in_its_environment(tmp_path_factory, manager, stats):
    folder = tmp_path_factory.mktemp("run")
    (folder / "0").mkdir()

    def words_of(key):
        text = " ".join(settings_of("decoded@.service", key))
        return shlex.split(text.replace("%i", "0").replace("/run/decoded", str(folder)))

    env = dict(word.split("=") for word in words_of("Environment"))
    assert env["DECODED_BACKEND"] == "cuda"
    env = {**os.environ, **env, **manager.env, **stats, "DECODED_BACKEND": BACKEND}

    def command(key):
        name, *words = words_of(key)
        return [program(name), *words]

    with subprocess.Popen(command("ExecStart"), env=env) as service:
        try:
            assert manager.next_change() == "READY=1"
            assert (folder / "0/decoded.sock").stat().st_mode & 0o777 == 0o660
            with Client(f"ipc://{folder}/0/decoded.sock") as client:
                counter = Counter(client)
                client.ask("calls", calls=counter.calls)
                subprocess.run(command("ExecReload"), env=env, check=True, timeout=120)
                client.redial()
                assert counter.read() == 1
            assert [manager.next_change(), manager.next_change()] == ["RELOADING=1", "READY=1"]
        finally:
            service.terminate()
    assert service.returncode == 0


def test_the_shipped_files_name_only_real_settings():
    flags = re.findall(r"^  --([a-z-]+) ", run_daemon("--help").stdout, re.M)
    variables = {"DECODED_" + flag.upper().replace("-", "_") for flag in flags}
    for name in "decoded.env", "decoded@.service":
        assert set(re.findall(r"DECODED_\w+", shipped(name).read_text())) <= variables


def test_the_manual_gives_every_limit_its_default():
    manual = shipped("../docs/operations.md").read_text()
    limits = re.findall(
        r"^  (--max-\S+|--queue-depth) .*default: ([^ ,)]+)", run_daemon("--help").stdout, re.M
    )
    assert len(limits) > 10
    for flag, default in limits:
        assert f"| {flag} | {default}" in manual.replace("`", "")


# ---- --load ----


def published(daemon):
    with Client(daemon.url) as client:
        return [entry["name"] for entry in client.ask("list")["names"]]


def test_checkpoints_are_loaded_once_and_before_it_is_ready(start_daemon, tmp_path):
    main = write_zeros(tmp_path / "a=b", {"w": [8]})
    daemon = start_daemon(env={"DECODED_LOAD": f"{main}  draft/={main}"})
    assert published(daemon) == ["draft/w", "w"]
    main.unlink()
    daemon.kill_engine(signal.SIGHUP)
    assert published(daemon) == ["draft/w", "w"] and daemon.log().count("loading") == 2


def test_a_clients_limits_do_not_hold_for_the_daemons_own_load(start_daemon, tmp_path):
    model = write_zeros(tmp_path / "model", {"a": [4 << 20], "b": [8]})
    daemon = start_daemon("--load", model, "--max-client-memory", "2M", "--max-buffers", 1)
    assert published(daemon) == ["a", "b"]
    assert "--max-client-memory" in ctl(daemon, "load", "--prefix", "x", model, status=1).stderr


def test_a_checkpoint_that_cannot_be_loaded_stops_the_start(start_daemon, manager, tmp_path):
    good = write_zeros(tmp_path / "good one", {"w": [8]})
    (tmp_path / "junk").write_text("no tensors here")
    for second, cause in (tmp_path / "junk", "decodectl: "), (good, "already published"):
        daemon = start_daemon("--load", good, "--load", second, env=manager.env, wait=False)
        assert daemon.process.wait(PATIENCE_S) == 1
        assert cause in daemon.log() and f"--load: cannot load {second}" in daemon.log()
        assert [path.name for path in daemon.log_path.parent.iterdir()] == ["daemon.log"]
        assert set(manager.backlog()) <= {"WATCHDOG=1"}


@pytest.mark.parametrize("mishap", [None, "crash", "stop"])
def test_while_it_loads_it_is_alive_and_not_ready(start_daemon, manager, tmp_path, mishap):
    """The loader publishes, and then lingers until it is let go."""
    path, pids = replaceable_daemon(tmp_path), tmp_path / "pids"
    script = f'"{program("decodectl")}" "$@" || exit; echo $$ >>"{pids}"\n'
    write_script(
        path.parent / "decodectl", f'{script}until [ -e "{pids}.go" ]; do sleep 0.02; done'
    )
    pids.touch()
    flags = ["--load", write_zeros(tmp_path / "model", {"w": [8]}), "--metrics", "127.0.0.1:0"]
    daemon = start_daemon(*flags, executable=path, env=manager.env, wait=False)
    loader = int(eventually(pids.read_text))
    if mishap == "crash":
        os.kill(daemon.stats()["engine_pid"], signal.SIGKILL)
        eventually(lambda: is_gone(loader) and len(pids.read_text().split()) == 2)
    assert daemon.get("/readyz") == (503, "loading\n") and daemon.get("/healthz")[0] == 200
    assert {manager.receive(), *manager.backlog()} == {"WATCHDOG=1"}
    if mishap == "stop":
        daemon.stop()
        eventually(lambda: is_gone(loader))
        return
    Path(f"{pids}.go").touch()
    assert manager.next_change() == "READY=1"
    assert daemon.get("/readyz")[0] == 200
    eventually(lambda: holdings(daemon)[1] == 1)
    assert published(daemon) == ["w"]
