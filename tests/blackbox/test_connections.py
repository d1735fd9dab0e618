"""TCP, TLS, tokens and leases, and peers that hang up at the worst moment."""

import contextlib
import os
import signal
import socket
import ssl
import struct
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import numpy as np
import pynng
import pytest
from harness import Client, Refused, eventually, free_port, program, run_daemon
from safetensors.numpy import save_file
from workloads import Counter

pytestmark = pytest.mark.threads

REQ_GREETING = b"\0SP\0\0\x30\0\0"


def make_certificate(folder, name, *more):
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    names = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    files = ["-keyout", key, "-out", cert, *more]
    subprocess.run([*command.split(), *names.split(), *files], check=True, capture_output=True)
    return cert, key


def trusting(cert):
    mode = pynng.TLSConfig.MODE_CLIENT
    required = pynng.TLSConfig.AUTH_MODE_REQUIRED
    tls = pynng.TLSConfig(mode, ca_files=str(cert), server_name="localhost", auth_mode=required)
    return {"tls_config": tls, "block_on_dial": True}


@pytest.fixture
def secured(start_daemon, tmp_path):
    cert, key = make_certificate(tmp_path, "daemon")
    (tmp_path / "token").write_text("open sesame\n")
    port = free_port()
    url = f"tls+tcp://127.0.0.1:{port}"
    flags = ["--tls-cert", cert, "--tls-key", key, "--token-file", tmp_path / "token"]
    start_daemon("--listen", url, *flags)
    return url, port, cert


def test_tls_serves_the_right_token_and_no_other(secured, tmp_path):
    url, _, cert = secured
    for auth in [None, "", "open", "open sesame!", "open sesameopen sesame"]:
        with pytest.raises(Refused, match="denied"):
            Client(url, trusting(cert), auth=auth)
    with pytest.raises(pynng.NNGException):
        Client(url, trusting(make_certificate(tmp_path, "stranger")[0]), auth="open sesame")
    with Client(url, trusting(cert), auth="open sesame") as client:
        counter = Counter(client)
        client.ask("calls", calls=counter.calls)
        assert counter.read() == 1


def test_a_new_engine_renews_the_token_or_keeps_the_last_good_one(start_daemon, tmp_path):
    (cert, key), token = make_certificate(tmp_path, "daemon"), tmp_path / "token"
    token.write_text("old")
    url = f"tls+tcp://127.0.0.1:{free_port()}"
    daemon = start_daemon(
        "--listen", url, "--tls-cert", cert, "--tls-key", key, "--token-file", token
    )
    token.write_text("new")
    daemon.admin("restart")
    daemon.wait_for_epoch(2)
    key.unlink()
    with pytest.raises(Refused, match="--tls-key: cannot open"):
        daemon.admin("restart")
    token.unlink()
    daemon.kill_engine()
    with Client(url, trusting(cert), auth="new") as client:
        client.ask("sync")
    for auth in None, "old":
        with pytest.raises(Refused, match="denied"):
            Client(url, trusting(cert), auth=auth)


def test_going_beyond_loopback_needs_tls_and_a_token(tmp_path):
    """These all end before anything listens."""
    cert, _ = make_certificate(tmp_path, "daemon")
    for flags in [
        ["--listen", "tcp://0.0.0.0:1"],
        ["--listen", "tcp://:1", "--token-file", cert],
        ["--listen", "tcp://127.0.0.1.invalid:1"],
        ["--listen", "tls+tcp://[::]:1", "--tls-cert", cert],
        ["--listen", f"ipc://{tmp_path}/s", "--stats", "tcp://0.0.0.0:1"],
    ]:
        done = run_daemon("--backend", "none", *flags)
        assert done.returncode == 2 and "--insecure" in done.stderr, done.stderr


def test_tcp_gets_nothing_that_is_local(start_daemon):
    url, stats = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    daemon = start_daemon("--listen", url, "--stats", stats, "--insecure")
    daemon.stats_url = stats
    with Client(url) as remote, Client(daemon.url) as local:
        assert remote.hello["features"] == []
        for kind, fields in [("import", {"ipc_handle": bytes(64)}), ("doorbell", {})]:
            with pytest.raises(Refused, match="unsupported: .*TCP"):
                remote.ask(kind, **fields)
        remote.url = daemon.url
        with pytest.raises(Refused, match="unsupported: .*TCP"):
            remote.pass_descriptors("map", buffer=remote.ask("alloc", size=1)["buffer"])

        local.ask("publish", tensors={"theirs": local.put(np.ones(1, "f4"))})
        remote.ask("publish", tensors={"ours": remote.put(np.ones(1, "f4"))})
        with pytest.raises(Refused, match="denied: .*another user"):
            remote.ask("remove", names=["theirs"])
        local.ask("remove", names=["ours"])
        local.ask("publish", tensors={"l:bias": local.put(np.ones(1, "f4"))})
        with pytest.raises(Refused, match="denied: 'l:bias' .*another user"):
            remote.ask("publish", tensors={"l:w": remote.put(np.ones(1, "f4"))}, replace=True)
        for kind, fields in [("restart", {}), ("evict", {"client": local.hello["client"]})]:
            with pytest.raises(Refused, match="denied"):
                daemon.admin(kind, **fields)


def test_a_remote_client_resumes_within_its_lease(start_daemon):
    url = f"tcp://127.0.0.1:{free_port()}"
    daemon = start_daemon("--listen", url, "--insecure")
    with Client(url) as client:
        counter = Counter(client)
        client.socket.close()
        eventually(lambda: not daemon.stats()["clients"][0]["connected"])
        time.sleep(2)  # longer than a local client would last
        client.redial()
        resumed = client.exchange({"type": "hello", "version": 1, "token": client.token})
        assert resumed["client"] == client.hello["client"] and counter.read() == 0


def test_past_its_lease_a_client_is_freed_and_told(start_daemon):
    url = f"tcp://127.0.0.1:{free_port()}"
    daemon = start_daemon("--listen", url, "--lease-ms", 200, "--insecure")
    with Client(url) as client:
        counter = Counter(client)
        client.socket.close()
        eventually(lambda: daemon.stats()["memory"]["device_bytes"] == 0)
        client.redial()
        with pytest.raises(Refused, match="expired: .*lease"):
            counter.read()


def probe_waits(port):
    """Seconds until the kernel next probes the peer, for each end of the port's connections."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ours = [row for row in rows if f"{port:04X}" in (row[1][-4:], row[2][-4:]) and row[3] == "01"]
    return [int(row[5][3:], 16) / 100 for row in ours if row[5].startswith("02:")]


@pytest.mark.parametrize("scheme", ["tcp", "tls+tcp"])
def test_both_ends_probe_a_silent_peer_within_seconds(start_daemon, tmp_path, scheme):
    cert, key = make_certificate(tmp_path, "daemon")
    port = free_port()
    tls = ["--tls-cert", cert, "--tls-key", key] if scheme != "tcp" else []
    start_daemon("--listen", f"{scheme}://127.0.0.1:{port}", "--insecure", *tls)
    save_file({"w": np.ones((1, 16), "f2"), "x": np.ones((1, 16), "f2")}, tmp_path / "in")
    os.mkfifo(tmp_path / "out")  # which holds decodectl up while it is connected
    words = ["--url", f"{scheme}://localhost:{port}", "--tls-ca", cert, "call", "gemv", "in", "out"]
    with subprocess.Popen([program("decodectl"), *words], cwd=tmp_path) as idle:
        try:
            eventually(lambda: [wait <= 5 for wait in probe_waits(port)] == [True, True], 20)
        finally:
            idle.kill()


def hang_up(connection, abruptly):
    if abruptly:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def test_hanging_up_during_the_handshake_locks_nobody_out(start_daemon):
    port = free_port()
    daemon = start_daemon("--listen", f"tcp://127.0.0.1:{port}", "--insecure")
    path = daemon.url.removeprefix("ipc://")
    places = [(socket.AF_UNIX, path), (socket.AF_UNIX, f"{path}.stats")]
    for family, address in [*places, (socket.AF_INET, ("127.0.0.1", port))]:
        for turn in range(12):
            connection = socket.socket(family)
            connection.connect(address)
            with contextlib.suppress(ConnectionError):
                connection.send(REQ_GREETING[: turn % 3 * 4])
            hang_up(connection, turn % 2)
    with Client(daemon.url), Client(f"tcp://127.0.0.1:{port}"):
        assert len(daemon.stats()["clients"]) >= 2


@pytest.mark.parametrize("abruptly", [False, True])
def test_hanging_up_during_the_tls_handshake_locks_nobody_out(secured, abruptly):
    url, port, cert = secured
    context = ssl.create_default_context(cafile=cert)
    for flights in range(4):
        for ending in ["nothing", "greeting", "close_notify"]:
            incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            tls = context.wrap_bio(incoming, outgoing, server_hostname="localhost")
            connection = socket.create_connection(("127.0.0.1", port), timeout=60)
            with contextlib.suppress(ssl.SSLError):
                for flight in range(flights):
                    try:
                        tls.do_handshake()
                        break
                    except ssl.SSLWantReadError:
                        connection.sendall(outgoing.read())
                        if flight < flights - 1:
                            time.sleep(0.05)  # for the whole of the daemon's flight
                            incoming.write(connection.recv(65536))
                if ending == "greeting":
                    tls.write(REQ_GREETING[:4])
                if ending == "close_notify":
                    tls.unwrap()
            connection.sendall(outgoing.read())
            hang_up(connection, abruptly)
    with Client(url, trusting(cert), auth="open sesame") as client:
        assert Counter(client).read() == 0


def test_a_tls_peer_that_is_gone_before_its_answer_locks_nobody_out(start_daemon, tmp_path):
    """The answer gets EPIPE. Its certificates fill nng's 16 KiB for sending, so that no read can
    see the hang-up first."""
    cert, key = make_certificate(tmp_path, "daemon")
    pem = cert.read_text()
    copies, rest = divmod(16300, len(ssl.PEM_cert_to_DER_cert(pem)) + 3)
    padded, _ = make_certificate(
        tmp_path, "padded", "-addext", "nsComment=" + "x" * max(rest - 20, 1)
    )
    (tmp_path / "chain").write_text(pem * (copies - 1) + padded.read_text())
    port = free_port()
    flags = ["--tls-cert", tmp_path / "chain", "--tls-key", key, "--insecure"]
    engine = start_daemon("--listen", f"tls+tcp://127.0.0.1:{port}", *flags).stats()["engine_pid"]
    context, greeting = ssl.create_default_context(cafile=cert), ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), greeting, server_hostname="localhost").do_handshake()
    hello = greeting.read() + b"\x16"  # with the start of another record
    for _ in range(4):
        os.kill(engine, signal.SIGSTOP)
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            connection.sendall(hello)
        os.kill(engine, signal.SIGCONT)
        time.sleep(0.1)
    with Client(f"tls+tcp://127.0.0.1:{port}", trusting(cert)) as client:
        assert Counter(client).read() == 0


def ipc_frame(message):
    body = b"\x80\0\0\1" + msgpack.packb(message)
    return b"\1" + struct.pack(">Q", len(body)) + body


HELLO = ipc_frame({"type": "hello", "version": 1})


def test_a_local_peer_that_hangs_up_is_never_taken_for_a_remote_one(daemon):
    for _ in range(30):
        with socket.socket(socket.AF_UNIX) as brief:
            brief.connect(daemon.url.removeprefix("ipc://"))
            brief.sendall(REQ_GREETING + HELLO * 30)
            brief.recv(9, socket.MSG_WAITALL)  # the greeting, and the start of a reply
    assert all(client["local"] for client in daemon.stats()["clients"])


def test_a_hello_from_a_process_that_has_exited_makes_no_client(daemon):
    script = "import socket, sys; socket.socket(fileno=0).connect(sys.argv[1])"
    with socket.socket(socket.AF_UNIX) as orphan:
        words = [sys.executable, "-c", script, daemon.url.removeprefix("ipc://")]
        subprocess.run(words, stdin=orphan, check=True)
        orphan.sendall(REQ_GREETING + HELLO)
        orphan.settimeout(60)
        with orphan.makefile("rb") as replies:
            size = struct.unpack(">9xQ", replies.read(17))[0]
            assert msgpack.unpackb(replies.read(size)[4:])["code"] == "expired"
    assert daemon.stats()["clients"] == []


def open_descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.stats()['engine_pid']}/fd"))


def test_peers_that_read_no_replies_are_cut_off_and_leave_nothing(start_daemon):
    daemon = start_daemon("--max-message", "1M")
    with Client(daemon.url) as client:
        buffer = client.ask("alloc", size=1 << 19)["buffer"]
        message = client.numbered("read", buffer=buffer, size=1 << 19)
        client.exchange(message)
        before = open_descriptors(daemon)
        for turn in range(20):
            with socket.socket(socket.AF_UNIX) as deaf:
                deaf.connect(daemon.url.removeprefix("ipc://"))
                seen = daemon.log().count("piling up")
                with contextlib.suppress(ConnectionError):
                    deaf.sendall(REQ_GREETING + ipc_frame(message) * 100)
                if turn % 2:
                    deaf.recv(1 << 16)
                else:
                    eventually(lambda seen=seen: daemon.log().count("piling up") > seen)
        eventually(lambda: open_descriptors(daemon) <= before + 1)  # one is the stats' own
        assert Counter(client).read() == 0
