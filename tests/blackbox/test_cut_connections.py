"""GDN steps over a TCP connection that is cut at random: each must be applied exactly once."""

import contextlib
import random
import select
import socket
import subprocess
import threading
from types import SimpleNamespace

import numpy as np
import pynng
import pytest
from harness import Client, checked, ctl, eventually, free_port, inline, program
from ml_dtypes import bfloat16
from safetensors.numpy import save_file
from small_model import add_model
from tensor_files import assert_rows_near, read_tensors

pytestmark = pytest.mark.threads

HEAD = 128
STATE_LIMIT = 1e-5


class Saboteur(threading.Thread):
    """Relays one connection at a time to the daemon. At random it drops a tail of what either side
    sent, and hangs up on both."""

    def __init__(self, port, chance):
        super().__init__()
        self.port, self.chance, self.random = port, chance, random.Random(5)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}"
        self.lost_requests = self.lost_replies = 0

    def run(self):
        with contextlib.suppress(OSError):  # the listener was shut down
            while True:
                client = self.listener.accept()[0]
                with client, socket.create_connection(("127.0.0.1", self.port)) as daemon:
                    with contextlib.suppress(ConnectionError):
                        self.relay(client, daemon)

    def relay(self, client, daemon):
        for side in client, daemon:
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            for source in select.select([client, daemon], [], [])[0]:
                data = source.recv(1 << 20)
                target = daemon if source is client else client
                if not data:
                    return
                if len(data) > 8 and self.random.random() < self.chance:  # 8: nng's greeting
                    target.sendall(data[: self.random.randrange(len(data))])
                    self.lost_requests += source is client
                    self.lost_replies += source is daemon
                    return
                target.sendall(data)


@pytest.fixture
def saboteur(start_daemon):
    port = free_port()
    start_daemon("--listen", f"tcp://127.0.0.1:{port}", "--insecure")
    relay = Saboteur(port, chance=0)
    relay.start()
    yield relay
    relay.listener.shutdown(socket.SHUT_RDWR)
    relay.join(60)
    relay.listener.close()


def draw_token(rng):
    def normal(*shape):
        return rng.standard_normal(shape).astype(bfloat16)

    return {
        "mixed_qkv": normal(1, 3 * HEAD),
        "a": normal(1, 1),
        "b": normal(1, 1),
        "output_gate": normal(1, 1, HEAD),
        "norm_weight": np.ones(HEAD, "f4"),
        "a_log": np.array([-4], "f4"),  # a slow decay, so that the state remembers every step
        "dt_bias": np.zeros(1, "f4"),
        "state_indices": np.array([[1]], "i4"),
        "cu_seqlens": np.array([0, 1], "i4"),
        "num_accepted_tokens": np.array([1], "i4"),
    }


def advance(state, token):
    _, k, v = token["mixed_qkv"].astype("f8").reshape(3, HEAD)
    a, b, a_log = (token[name].astype("f8").item() for name in ["a", "b", "a_log"])
    k = k / np.sqrt(k @ k + 1e-6)
    state = state * np.exp(-np.exp(a_log) * np.logaddexp(0, a))
    return state + np.outer(v - state @ k, k) / (1 + np.exp(-b))


def on_wire(array):
    if array.dtype != bfloat16:
        return inline(array)
    return {"dtype": "bf16", "shape": array.shape, "data": array.tobytes()}


def insist(client, messages):
    """Sends the messages together, and each again until it has had its reply."""
    for message, reply in [(message, client.post(message)) for message in messages]:
        while True:
            try:
                checked(reply())
                break
            except pynng.ConnectionReset:
                reply = client.post(message)


def test_a_stock_client_that_resends_ends_in_the_reference_state(saboteur):
    rng = np.random.default_rng(1)
    wanted = rng.standard_normal((HEAD, HEAD), "f4")
    with Client(saboteur.url) as client:
        state = client.put(np.stack([wanted, wanted])[:, None])
        saboteur.chance = 0.15
        while min(saboteur.lost_requests, saboteur.lost_replies) < 8:
            messages = []
            for token in [draw_token(rng) for _ in range(3)]:
                wanted = advance(wanted, token)
                tensors = {name: on_wire(array) for name, array in token.items()}
                tensors["state"] = state
                messages.append(client.numbered("call", op="gdn_decode", tensors=tensors))
            insist(client, messages)
        saboteur.chance = 0
        assert_rows_near(client.get(state)[1, 0], wanted, STATE_LIMIT)


def test_the_library_resends_by_itself(saboteur, tmp_path):
    rng = np.random.default_rng(2)
    start = rng.standard_normal((2, 1, HEAD, HEAD), "f4")
    saboteur.chance = 0.05

    def step():
        token = draw_token(rng)
        save_file({**token, "state": start}, tmp_path / "in")
        remote = SimpleNamespace(url=saboteur.url)
        ctl(remote, "call", "gdn_decode", tmp_path / "in", tmp_path / "out")
        got = read_tensors(tmp_path / "out")["state"][1, 0]
        assert_rows_near(got, advance(start[1, 0], token), STATE_LIMIT)
        return min(saboteur.lost_requests, saboteur.lost_replies) >= 12

    eventually(step)


def test_generations_go_on_across_cuts(saboteur):
    with Client(saboteur.url) as client:
        add_model(client, "soak")
    saboteur.chance = 0.03
    words = [program("soak_talker"), saboteur.url, "1"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as talker:
        eventually(lambda: saboteur.lost_replies >= 10 or talker.poll() is not None)
    assert talker.returncode == 0
