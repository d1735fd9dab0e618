"""Steps that leave their token count open, and the workspace that a client's calls share."""

import numpy as np
import pytest
from harness import Client, Refused
from workloads import Doorbell

TOKENS, SEQUENCES, TOKENS_PLUS_1, TWICE_TOKENS = -1, -2, -6, -9
MOST = 6


def rows(tensor, extent):
    return {**tensor, "shape": [extent, *tensor["shape"][1:]]}


class Layer:
    """A product, whose rows then go into a cache."""

    def __init__(self, client):
        random = np.random.default_rng(1)
        self.client = client
        self.w = client.put(random.normal(size=(8, 32)).astype("f2"))
        self.x = client.put(random.normal(size=(MOST, 32)).astype("f2"))
        self.slots = client.put(np.arange(MOST, dtype="i4")[::-1].copy())
        self.y, self.cache = (client.put(np.full((MOST, 8), 7, "f2")) for _ in range(2))

    def calls(self, n):
        x, y, slots = (rows(each, n) for each in (self.x, self.y, self.slots))
        return [
            {"op": "gemv", "tensors": {"w": self.w, "x": x, "out": y}},
            {"op": "copy", "tensors": {"src": y, "dst_rows": slots, "dst": self.cache}},
        ]

    def take(self):
        """What the calls have written, which it undoes."""
        found = [self.client.get(each).tobytes() for each in (self.y, self.cache)]
        for each in (self.y, self.cache):
            self.client.ask("write", buffer=each["buffer"], data=np.full(48, 7, "f2").tobytes())
        return found

    def expected(self, n):
        self.client.ask("calls", calls=self.calls(n))
        return self.take()


@pytest.mark.threads
def test_each_size_gives_what_its_own_step_would(daemon, client):
    layer = Layer(client)
    step = client.ask("prepare", calls=layer.calls(TOKENS), tokens=MOST)["step"]
    expected = {n: layer.expected(n) for n in range(1, MOST + 1)}
    assert len({tuple(each) for each in expected.values()}) == MOST
    with Doorbell(client) as bell:
        for n in [3, MOST, 1, 3]:
            client.ask("run", step=step, tokens=n)
            assert layer.take() == expected[n]
        daemon.kill_engine()
        for n in [2, 5, MOST, 2]:
            client.ask("sync")
            bell.words[16 // 4] = n
            assert bell.run(step) is None
            assert layer.take() == expected[n]
        assert "give it, from 1 to 6" in bell.run(step)[2]
        bell.words[16 // 4] = 2**32 - 1
        assert bell.run(step)[0] == "bad_argument"


def test_counts_that_do_not_suit_the_step_run_nothing(client):
    layer = Layer(client)
    untouched = layer.take()
    step = client.ask("prepare", calls=layer.calls(TOKENS), tokens=MOST)["step"]
    fixed = client.ask("prepare", calls=layer.calls(MOST))["step"]
    for fields, words in [
        ({"step": step}, "tokens: the step leaves this open"),
        ({"step": step, "tokens": MOST + 1}, "got 7, and the step was prepared for at most 6"),
        ({"step": step, "tokens": 1, "sequences": 1}, "sequences: got 1, but the step does not"),
        ({"step": fixed, "tokens": 2}, "tokens: got 2, but the step does not"),
    ]:
        with pytest.raises(Refused, match=words):
            client.ask("run", **fields)
    assert layer.take() == untouched


def test_prepare_refuses_what_would_use_stale_rows(client):
    layer = Layer(client)
    product, store = layer.calls(TOKENS)
    half_open = {**store, "tensors": {**store["tensors"], "dst_rows": layer.slots}}
    for fields, words in [
        ({"calls": [product, layer.calls(MOST)[1]], "tokens": MOST}, "call 1: src: an earlier"),
        ({"calls": [product, half_open], "tokens": MOST}, "call 1: with 1 for each open count"),
        ({"calls": [product]}, "call 0: x: .* give the most tokens"),
        ({"calls": [product], "tokens": 2**16}, "call 0: x: .*buffer"),
        ({"calls": layer.calls(MOST), "tokens": MOST}, "no tensor has an extent that follows"),
        ({"calls": layer.calls(-4), "tokens": MOST}, "negative"),
    ]:
        with pytest.raises(Refused, match=words):
            client.ask("prepare", **fields)
    with pytest.raises(Refused, match="only a step's tensors"):
        client.ask("calls", calls=[product])


@pytest.mark.parametrize(
    "extent, count, copied",
    [(TWICE_TOKENS, "tokens", 4), (TOKENS_PLUS_1, "tokens", 3), (SEQUENCES, "sequences", 2)],
)
def test_each_kind_of_open_extent(client, extent, count, copied):
    src, dst = (client.put(np.full((MOST, 1), value, "f4")) for value in (1, 0))
    call = {"op": "copy", "tensors": {"src": rows(src, extent), "dst": rows(dst, extent)}}
    client.ask("run", step=client.ask("prepare", calls=[call], **{count: 3})["step"], **{count: 2})
    assert client.get(dst).ravel().tolist() == [1] * copied + [0] * (MOST - copied)


def test_a_fault_names_its_call_only_at_sizes_that_reach_it(client):
    layer = Layer(client)
    client.ask("write", buffer=layer.slots["buffer"], offset=12, data=np.int32(99).tobytes())
    step = client.ask("prepare", calls=layer.calls(TOKENS), tokens=MOST)["step"]
    client.ask("run", step=step, tokens=3)
    reply = client.submit("run", step=step, tokens=4)()
    assert reply["call"] == 1 and reply["message"].startswith("call 1: dst_rows[3] = 99 is out of")


def test_sizes_past_those_that_are_kept_are_compiled_again(daemon, client):
    src, dst = (client.put(np.full((80, 1), value, "f4")) for value in (1, 0))
    call = {"op": "copy", "tensors": {"src": rows(src, TOKENS), "dst": rows(dst, TOKENS)}}
    step = client.ask("prepare", calls=[call] * 2048, tokens=80)["step"]

    def compiles(n):
        before = daemon.stats()["plans"]["hits"]
        client.ask("run", step=step, tokens=n)
        return daemon.stats()["plans"]["hits"] > before

    assert all(compiles(n) for n in range(1, 66))
    assert [compiles(n) for n in (2, 65, 1)] == [False, False, True]
    assert client.get(dst).sum() == 65 and not compiles(80)


def attention(client, batch, most=256):
    """mla_decode, whose workspace grows with the batch on every back end."""
    tensors = {
        "q": rows(client.put(np.zeros((most, 1, 576), "f2")), batch),
        "kv": client.put(np.ones((1, 1, 576), "f2")),
        "block_table": rows(client.put(np.zeros((most, 1), "i4")), batch),
        "kv_lens": rows(client.put(np.ones(most, "i4")), batch),
        "out": rows(client.put(np.zeros((most, 1, 512), "f2")), batch),
    }
    return {"op": "mla_decode", "tensors": tensors, "options": {"sm_scale": 1}}


def workspace(daemon):
    return daemon.stats()["memory"]["workspace_bytes"]


@pytest.mark.threads
def test_a_client_holds_only_its_largest_workspace(daemon):
    batches, alone = [1, 40, 80, 160, 256], []
    for batch in batches:
        with Client(daemon.url) as client:
            before = workspace(daemon)
            client.ask("call", **attention(client, batch))
            alone.append(workspace(daemon) - before)
            client.ask("bye")
    with Client(daemon.url) as client:
        calls = [attention(client, batch) for batch in batches]
        steps = [client.ask("prepare", calls=[call])["step"] for call in calls]
        for step, call in zip(steps, calls, strict=True):
            client.ask("run", step=step)
            assert (client.get(call["tensors"]["out"]) == 1).all()
        assert 0 < max(alone) <= workspace(daemon) <= max(alone) + 1024
        for step in steps:
            client.ask("release", step=step)
        assert workspace(daemon) == 0
        for call in calls:
            client.ask("call", **call)
        assert workspace(daemon) <= max(alone) + 1024 < sum(alone)
