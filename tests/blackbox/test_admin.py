"""decodectl clients, top, evict, restart and doctor, and what other users may do."""

import fcntl
import json
import os
import pty
import socket
import struct
import subprocess
import termios
import threading
from pathlib import Path

import msgpack
import numpy as np
import pynng
import pytest
from harness import BUILD, Client, eventually, program
from workloads import Counter, Doorbell, bad_copy, holdings

NOBODY = 65534
REP_GREETING = b"\0SP\0\0\x31\0\0"
LIBRARY_PATH = f"lib:{os.environ.get('LD_LIBRARY_PATH', '')}"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def ctl(url, *words, status=0, env=None, **user):
    """By relative paths, since another user may be unable to enter the folders above."""
    done = subprocess.run(
        ["bin/decodectl", "--url", url, *map(str, words)],
        cwd=BUILD,
        env={**os.environ, "LD_LIBRARY_PATH": LIBRARY_PATH, **(env or {})},
        capture_output=True,
        text=True,
        timeout=120,
        **user,
    )
    text = done.stdout + done.stderr
    assert done.returncode == status and "Sanitizer" not in text, text
    return text


def as_nobody(*groups):
    return {"user": NOBODY, "group": NOBODY, "extra_groups": groups}


def test_clients_lists_them_and_evict_frees_one(daemon):
    with Client(daemon.url, name="a\x1b[2Jb", priority="high") as hog, Client(daemon.url) as other:
        hog.submit("call", **bad_copy(hog))()
        counter, number = Counter(other), hog.hello["client"]
        heading, first, _ = ctl(daemon.url, "clients").splitlines()
        assert heading.split()[0] == "CLIENT"
        process = f"{os.geteuid()}:{os.getpid()}"
        assert first.split() == f"{number} {process} connected high 2.0 MiB 3 0 1 1 a?[2Jb".split()
        assert json.loads(ctl(daemon.url, "clients", "--json")) == daemon.stats()["clients"]

        with Doorbell(hog) as bell:
            ctl(daemon.url, "evict", number)
            bell.wake.settimeout(60)
            assert bell.wake.recv(1) == b""
        assert hog.submit("sync")()["code"] == "expired" and counter.read() == 0
        eventually(lambda: holdings(daemon)[1:] == (1, 1))
    assert f"there is no client {number}" in ctl(daemon.url, "evict", number, status=1)
    for wrong in "frontend", "", "1.5", "9" * 30:
        assert "needs a number" in ctl(daemon.url, "evict", wrong, status=1)


def test_restart_returns_once_the_next_engine_answers(daemon, client):
    counter = Counter(client)
    client.ask("calls", calls=counter.calls)
    said, stats = ctl(daemon.url, "restart"), daemon.stats()
    assert f"Engine {stats['engine_pid']}," in said and "1 clients" in said
    assert (stats["restarts"], stats["crashes"]) == (1, 0)
    client.redial()
    assert counter.read() == 1


def test_a_stats_socket_that_hangs_up_is_reported_and_not_waited_for(tmp_path_factory):
    """As an engine does that ends just after the handshake."""
    for _ in range(20):
        path = tmp_path_factory.mktemp("stats") / "s"
        words = [program("decodectl"), "--stats", f"ipc://{path}", "stats"]
        with socket.create_server(str(path), family=socket.AF_UNIX) as server:
            server.settimeout(60)
            with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as asker:
                with server.accept()[0] as connection:
                    connection.recv(8)
                    connection.send(REP_GREETING)
                assert "disconnected: " in asker.stderr.read()


def table_row(frame, first):
    return next(line.split() for line in frame.splitlines() if line.split()[:1] == [str(first)])


def test_top_shows_what_changed_between_frames(tmp_path):
    def usage(calls):
        times = {"sum_ns": calls * 50_000, "buckets": [calls]}
        queue = {"sum_ns": calls * 7_000}
        errors = {"bad_index": calls // 1000}
        return dict(calls=calls, bytes=calls << 20, errors=errors, gpu_time=times, queue_time=queue)

    def stats(engine, seconds, calls, clients):
        listed = [{"client": n, "name": f"c{n}", **usage(done)} for n, done in clients.items()]
        ops = {"gemv": usage(calls), "copy": usage(0)}
        return {"engine_pid": engine, "uptime_s": seconds, "ops": ops, "clients": listed}

    replies = [
        stats(7, 10.0, 10_000, {3: 1000, 5: 9000}),
        stats(7, 12.0, 18_000, {5: 11_000, 8: 6000}),
        {"code": "io", "message": "away"},
        stats(9, 1.0, 100, {5: 100}),
    ]
    with MockSocket(f"ipc://{tmp_path}/s.stats", lambda _: replies.pop(0)):
        text = ctl(f"ipc://{tmp_path}/s", "top", "--interval", 0.01, "--count", 4)
    first, second, third = text.split("Memory:")[1:]
    assert table_row(first, "gemv") == "gemv 1000 5.0 1.0 7.0 50.0 10".split()
    assert table_row(second, "gemv") == "gemv 4000 20.0 4.2 7.0 50.0 8".split()
    assert (table_row(second, 5)[1], table_row(second, 8)[1]) == ("1000", "3000")
    assert second.index("c8") < second.index("c5") and "c3" not in second and "copy" not in text
    assert "Waiting for the daemon: away" in second
    assert table_row(third, 5)[1] == "100"


def test_top_fits_a_terminal(daemon, client):
    client.ask("calls", calls=Counter(client).calls)
    screen, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 7, 40, 0, 0))
    words = [program("decodectl"), "--url", daemon.url, "top", "--count", "1"]
    subprocess.run(words, stdout=device, check=True, timeout=60)
    text = b""
    while not text.endswith(b"\x1b[J"):
        text += os.read(screen, 4096)
    os.close(screen), os.close(device)
    *lines, _ = text.decode().removeprefix("\x1b[H").split("\x1b[K\r\n")
    assert len(lines) == 6 and max(map(len, lines)) == 39
    assert {lines[4].split()[0], lines[5].split()[0]} == {"copy", "gemv"}
    assert "--interval: got '0'" in ctl(daemon.url, "top", "--interval", 0, status=1)


@needs_root
def test_permissions_decide_who_connects_and_doctor_says_how(start_daemon):
    private, shared = start_daemon(), start_daemon("--socket-mode", 660)
    assert "may not enter" in ctl(private.url, "doctor", status=1, **as_nobody())
    for daemon in private, shared:
        daemon.log_path.parent.chmod(0o755)
        for command in "ls", "stats":
            assert "denied" in ctl(daemon.url, command, status=1, **as_nobody())
    said = ctl(private.url, "doctor", status=1, **as_nobody(0))
    assert "root:root with mode 600" in said and "--socket-mode 660" in said
    assert "usermod -aG root nobody" in ctl(shared.url, "doctor", status=1, **as_nobody())
    ctl(shared.url, "ls", **as_nobody(0))
    modes = {path.stat().st_mode & 0o777 for path in shared.log_path.parent.glob("d.sock*")}
    assert modes == {0o660}


@needs_root
def test_another_user_may_look_but_not_evict_restart_or_remove(start_daemon):
    daemon = start_daemon("--socket-mode", 666)
    daemon.log_path.parent.chmod(0o755)
    with Client(daemon.url, name="owner") as client:
        client.ask("publish", tensors={"kept": client.put(np.ones(1, "f4"))})
        assert "owner" in ctl(daemon.url, "clients", **as_nobody())
        for words in ["evict", client.hello["client"]], ["restart"], ["rm", "kept"]:
            assert "denied" in ctl(daemon.url, *words, status=1, **as_nobody())
        assert client.ask("lookup", name="kept") and daemon.stats()["state"] == "serving"


# ---- doctor, with a mock daemon and a mock driver ----


class MockSocket:
    """Answers each request at `url` with answer(request)."""

    def __init__(self, url, answer):
        self.socket, self.answer = pynng.Rep0(listen=url), answer
        self.thread = threading.Thread(target=self.serve)

    def serve(self):
        try:
            while True:
                reply = self.answer(msgpack.unpackb(self.socket.recv()))
                self.socket.send(msgpack.packb({"code": "ok", **reply}))
        except pynng.Closed:
            pass

    def __enter__(self):
        self.thread.start()

    def __exit__(self, *_):
        self.socket.close()
        self.thread.join()


def uuid_of(letter):
    return "GPU-" + "-".join(f"{ord(letter):02x}" * count for count in (4, 2, 2, 2, 6))


def driver(folder, gpus="A", mps="1", init="0", chip="90", name=""):
    if gpus is None:
        (folder / "libcuda.so.1").touch()  # hides a real one
    else:
        (folder / "libcuda.so.1").symlink_to(BUILD / "lib/libmock_driver.so")
    mock = dict(MOCK_GPUS=gpus or "", MOCK_MPS=mps, MOCK_INIT=init, MOCK_CHIP=chip, MOCK_NAME=name)
    return dict(LD_LIBRARY_PATH=str(folder), **mock)


MIG = {"device": {"name": "A100 MIG 1g.5gb", "uuid": uuid_of("A").replace("GPU", "MIG")}}


@pytest.mark.parametrize(
    "here, there, status, finding, fix",
    [
        ({}, {}, 0, "ok       MPS is on", None),
        ({"gpus": None}, {}, 1, "PROBLEM  no NVIDIA driver", "install the driver"),
        ({"init": "803"}, {}, 1, "does not start: driver and kernel module differ", "reboot"),
        ({"init": "100"}, {}, 1, "sees no GPU", "CUDA_VISIBLE_DEVICES"),
        ({"gpus": "B"}, {}, 1, "sees a different GPU", f"CUDA_VISIBLE_DEVICES={uuid_of('A')}"),
        ({"gpus": "BA"}, {}, 0, "this process's device 1", f"CUDA_VISIBLE_DEVICES={uuid_of('A')}"),
        ({"mps": "0"}, {}, 0, "MPS is off for this process", "CUDA_MPS_PIPE_DIRECTORY"),
        ({}, {"mps": False}, 0, "MPS is off for the daemon", "enable --now decoded-mps"),
        ({"mps": ""}, {}, 0, "whether MPS is on cannot be told", None),
        ({}, {"backend": "cpu"}, 0, "though there is an NVIDIA Mock 0", "--backend cuda"),
        ({"chip": "75"}, {"backend": "cpu", "device": {}}, 0, "Mock 0 is sm_75, and decoded", None),
        ({"name": " MIG 1g.5gb"}, MIG, 0, "that is a MIG instance", None),
        ({"name": " MIG 1g.5gb", "gpus": "B"}, MIG, 1, "a different GPU", "DEVICES=MIG-41"),
        ({}, {"state": "stalled"}, 1, "PROBLEM  its engine is stalled", "--stall-ms"),
        ({}, {"crashes": 2}, 0, "2 of its engines have crashed", "journalctl"),
        ({}, {"version": "0.0.1"}, 0, "it has version 0.0.1", "decodectl restart"),
    ],
)
def test_doctor_gives_each_finding_its_fix(tmp_path_factory, here, there, status, finding, fix):
    folder = tmp_path_factory.mktemp("doctor")
    url = f"ipc://{folder}/s"
    limits = "message_bytes inline_bytes queue_depth queue_bytes reply_cache_bytes".split()
    facts = {"backend": "cuda", "device": {"name": "H100", "uuid": uuid_of("A")}, "mps": True}
    facts |= {"state": "serving", "version": ctl(url, "--version").split()[1], **there}
    hello = {**facts, "version": 1, "token": b"t", "limits": dict.fromkeys(limits, 4096)}
    with MockSocket(url, lambda _: hello), MockSocket(f"{url}.stats", lambda _: facts):
        lines = ctl(url, "doctor", status=status, env=driver(folder, **here)).splitlines()
    (at,) = [number for number, line in enumerate(lines) if finding in line]
    fixes = [line for line in lines if "fix:" in line]
    assert fixes == ([lines[at + 1]] if fix else []) and (not fix or fix in fixes[0])


def test_a_model_without_kernels_gives_a_notice_and_the_cpu(start_daemon, tmp_path):
    daemon = start_daemon("--backend", "auto", env=driver(tmp_path, chip="75"))
    assert daemon.stats()["backend"] == "cpu"
    assert "the NVIDIA Mock 0 is sm_75, and decoded has kernels for sm_80 sm_86" in daemon.log()


def test_doctor_says_what_a_new_daemon_would_take(tmp_path):
    said = ctl(f"ipc://{tmp_path}/s", "doctor", status=1, env=driver(tmp_path, chip="75"))
    assert "a daemon would take the cpu back end" in said and "so a daemon passes it over" in said


def test_doctor_tells_a_live_daemon_from_a_missing_and_a_dead_one(daemon):
    assert "ok       its engine is serving" in ctl(daemon.url, "doctor")
    path = Path(daemon.url.removeprefix("ipc://")).with_name("other")
    assert f"there is no socket at {path}" in ctl(f"ipc://{path}", "doctor", status=1)
    path.touch()
    assert f"there is no socket at {path}" in ctl(f"ipc://{path}", "doctor", status=1)
    path.unlink()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    assert "left by a daemon that is gone" in ctl(f"ipc://{path}", "doctor", status=1)
