"""Peers and readers that do nothing must hold up nobody, and quiet clients must lose nothing."""

import contextlib
import fcntl
import json
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import numpy as np
import pynng
import pytest
from checkpoints import write_zeros
from harness import (
    BACKEND,
    BUILD,
    PATIENCE_S,
    Client,
    checked,
    ctl,
    ctl_command,
    dial,
    eventually,
    program,
    tool,
)
from safetensors.numpy import save_file
from test_connections import REQ_GREETING, ipc_frame, open_descriptors
from workloads import MIB, holdings

pytestmark = pytest.mark.threads


def stats_at(url):
    line = [program("decodectl"), "--url", url, "stats", "--json"]
    return json.loads(subprocess.run(line, capture_output=True).stdout or "{}")


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_log_that_nobody_reads_stops_nothing(tmp_path_factory, kind):
    reader, writer = os.pipe() if kind == "pipe" else (s.detach() for s in socket.socketpair())
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    folder = tmp_path_factory.mktemp("d")
    url, model = f"ipc://{folder}/s", write_zeros(folder / "model", {"w": [8]})
    line = [program("decoded"), "--backend", BACKEND, "--listen", url, "--load", model]
    with subprocess.Popen(line, stderr=writer) as daemon, open(reader, "rb", 0) as log:
        try:
            eventually(lambda: stats_at(url).get("state") == "serving")
            os.kill(stats_at(url)["engine_pid"], signal.SIGKILL)
            eventually(lambda: stats_at(url).get("epoch") == 2)
            assert not fcntl.fcntl(writer, fcntl.F_GETFL) & os.O_NONBLOCK
            log.read(1 << 20)
            daemon.terminate()
            assert daemon.wait(PATIENCE_S) == 0
            os.close(writer)
            assert b"lines were dropped" in log.readall()
        finally:
            daemon.kill()


def greeted(path):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE_S)
    connection.connect(path)
    with contextlib.suppress(ConnectionError):
        connection.sendall(REQ_GREETING)
    return connection


def test_a_client_that_reads_nothing_holds_up_no_reload_and_loses_no_reply(start_daemon):
    daemon = start_daemon("--drain-ms", 600000)
    crowd = [Client(daemon.url) for _ in range(40)]  # so that an equal share is too little
    with Client(daemon.url) as client, greeted(daemon.url.removeprefix("ipc://")) as deaf:
        buffer = client.ask("alloc", size=2 * MIB)["buffer"]
        reads = [client.numbered("read", buffer=buffer, size=2 * MIB) for _ in range(8)]
        deaf.sendall(b"".join(map(ipc_frame, reads)))
        hello = {"type": "hello", "version": 1, "token": client.token}
        eventually(lambda: client.exchange(hello)["next_seq"] > reads[-1]["seq"])
        deaf.sendall(ipc_frame(hello))
        daemon.wait_for_queued(0)
        ctl(daemon, "restart")
        client.redial()
        assert [client.exchange(read)["code"] for read in reads] == ["ok"] * 8
    for each in crowd:
        each.socket.close()


def test_connections_that_never_say_hello_are_few_and_do_not_stay(start_daemon):
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    daemon = start_daemon(preexec_fn=few_descriptors)
    path, before = daemon.url.removeprefix("ipc://"), open_descriptors(daemon)
    with contextlib.ExitStack() as stack, Client(daemon.url) as client:
        kept = client.put(np.ones(1, "f4"))
        for turn in range(400):
            silent = stack.enter_context(greeted(path + ".stats" * (turn % 2)))
            silent.recv(8)
            with contextlib.suppress(ConnectionError):
                silent.sendall(b"\1" + struct.pack(">Q", MIB))  # and never the message itself
        with Client(daemon.url) as newcomer:
            newcomer.ask("bye")
        assert open_descriptors(daemon) < 128
        eventually(lambda: open_descriptors(daemon) <= before + 4)  # the client's, and the stats'
        assert client.get(kept) == 1


def test_a_stock_client_outlives_an_oversized_message(start_daemon):
    daemon = start_daemon("--max-message", "1M")
    with Client(daemon.url) as client:
        kept = client.put(np.ones(1, "f4"))
        client.socket.close()
        client.socket = pynng.Req0(dial=daemon.url, resend_time=-1, recv_timeout=PATIENCE_S * 1000)
        client.ask("sync")
        with pytest.raises(pynng.ConnectionReset):
            client.exchange(bytes(2 * MIB))
        time.sleep(2 * client.hello["lease_ms"] / 1000)
        assert client.get(kept) == 1


HOLDER = """
import os, sys, time
from harness import Client
client = Client(sys.argv[1])
buffer = client.ask("alloc", size=1)["buffer"]
if os.fork() == 0:
    os.read(0, 1)
    os._exit(0)
print(client.token.hex(), buffer, flush=True)
time.sleep(600)
"""


@pytest.fixture
def start_contained(start_daemon, tmp_path):
    """Starts a daemon in a PID namespace of its own, with these words before its name."""
    unshare = [tool("unshare"), "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user may not make a PID namespace")
    started = []

    def start(before=""):
        path = tmp_path / "contained"
        path.write_text(f'#!/bin/sh\nexec {" ".join(unshare)} {before} "{program("decoded")}" "$@"')
        path.chmod(0o755)
        started.append(start_daemon("--lease-ms", 200, executable=path))
        return started[0]

    yield start
    for daemon in started:  # unshare passes on no other signal
        daemon.process.kill()
        daemon.process.wait()


def test_on_an_old_kernel_the_library_shows_its_process(start_contained, tmp_path):
    old = f"env LD_PRELOAD='{BUILD}/lib/libold_kernel.so' ASAN_OPTIONS=verify_asan_link_order=0"
    daemon = start_contained(old)
    with Client(daemon.url) as stock:
        assert not stock.hello["watched"]
        stock.ask("bye")
    save_file({"w": np.ones((1, 16), "f2"), "x": np.ones((1, 16), "f2")}, tmp_path / "in")
    os.mkfifo(tmp_path / "out")  # which holds decodectl up while it is connected
    with subprocess.Popen(ctl_command(daemon, "call", "gemv", "in", "out"), cwd=tmp_path) as idle:
        try:
            eventually(lambda: daemon.stats()["ops"]["gemv"]["calls"])
            idle.send_signal(signal.SIGSTOP)
            daemon.admin("restart")
            daemon.wait_for_epoch(2)
            time.sleep(1)
            assert len(daemon.stats()["clients"]) == 1
        finally:
            idle.kill()
    eventually(lambda: holdings(daemon) == (0, 0, 0))


@pytest.mark.parametrize("mishap", ["paused", "dead"])
def test_a_daemon_in_a_pid_namespace_watches_its_clients(start_contained, mishap):
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 5):
        pytest.skip("needs Linux 6.5")
    daemon = start_contained()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parent}
    with subprocess.Popen([sys.executable, "-c", HOLDER, daemon.url], **pipes) as holder:
        try:
            token, buffer = holder.stdout.readline().split()
            if mishap == "paused":
                holder.send_signal(signal.SIGSTOP)
                daemon.admin("restart")
                daemon.wait_for_epoch(2)
                time.sleep(1)
                with dial(daemon.url) as late:
                    read = {"type": "read", "seq": 2, "buffer": int(buffer), "size": 1}
                    late.send(msgpack.packb({**read, "token": bytes.fromhex(token.decode())}))
                    checked(msgpack.unpackb(late.recv()))
            holder.kill()
            eventually(lambda: holdings(daemon) == (0, 0, 0))
        finally:
            holder.kill()
