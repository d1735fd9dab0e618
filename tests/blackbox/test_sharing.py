"""The scheduler: deadlines, merging, and who waits for whom."""

import contextlib

import numpy as np
import pytest
from harness import BACKEND, Client, checked, eventually, from_inline, inline
from tensor_files import assert_rows_near
from workloads import Counter, call_lasting, gemv_call, slow_call

pytestmark = pytest.mark.threads

W, X = np.ones((64, 256), "f2"), np.ones((1, 256), "f2")


def request_for(client, calls, prepared, **fields):
    if prepared:
        return "run", {"step": client.ask("prepare", calls=calls)["step"], **fields}
    return "calls", {"calls": calls, **fields}


@pytest.mark.parametrize("first_is_step", [False, True])
@pytest.mark.parametrize("second_is_step", [False, True])
def test_work_that_misses_its_deadline_never_runs(client, first_is_step, second_is_step):
    counter = Counter(client)
    slow = request_for(client, call_lasting(client, 0.2)["calls"], first_is_step)
    kind, late = request_for(client, counter.calls, second_is_step, deadline_us=20_000)
    messages = [client.numbered(slow[0], **slow[1]), client.numbered(kind, **late)]
    replies = [client.post(message) for message in reversed(messages)]
    assert [reply()["code"] for reply in replies] == ["deadline", "ok"]
    client.ask(kind, **{**late, "deadline_us": 60_000_000})
    assert counter.read() == 1


@pytest.mark.parametrize("long_jobs", [1, 2, 3])
def test_short_calls_start_while_others_long_work_runs(daemon, long_jobs):
    """Behind each long job waits a GEMV on the weights that the short calls use."""
    with contextlib.ExitStack() as stack:
        quick = stack.enter_context(Client(daemon.url, priority="high"))
        quick.ask("publish", tensors={"w": quick.put(W, "weights")})
        call = gemv_call({"name": "w"}, X)
        slow = [stack.enter_context(Client(daemon.url, priority="low")) for _ in range(long_jobs)]
        work = [call_lasting(client, 0.8 / long_jobs) for client in slow]
        long = [client.submit("calls", **own) for client, own in zip(slow, work, strict=True)]
        behind = [client.submit("call", **call) for client in slow]
        waits = [quick.ask("call", **call)["queue_ns"] for _ in range(40)]
        assert max(waits) < max(checked(reply())["gpu_ns"] for reply in long) / 3
        assert all(from_inline(checked(reply())["outputs"]["out"]).all() for reply in behind)


def test_a_pass_that_needs_too_much_scratch_runs_unmerged(start_daemon):
    daemon = start_daemon("--max-workspace", "64K")
    with Client(daemon.url) as first, Client(daemon.url) as second:
        first.ask("publish", tensors={"w": first.put(np.ones((8192, 256), "f2"), "weights")})
        call = gemv_call({"name": "w"}, X)
        batches = [(c, c.numbered("call", **call)) for _ in range(30) for c in (first, second)]
        for reply in [client.post(message) for client, message in reversed(batches)]:
            assert (from_inline(checked(reply())["outputs"]["out"]) == 256).all()
        stats = daemon.stats()
        assert stats["merges"]["passes"] == 0 and stats["memory"]["workspace_bytes"] == 0


@pytest.mark.parametrize("merging", [True, False])
def test_merged_calls_get_the_bits_they_would_alone(start_daemon, merging):
    daemon = start_daemon(*[] if merging else ["--no-merge"])
    values = np.random.default_rng(1)
    rows = 1024 if BACKEND == "cpu" else 16384
    clients = [Client(daemon.url) for _ in range(6)]
    w = clients[0].put(values.standard_normal((rows, 2048), "f4").astype("f2"), "weights")
    clients[0].ask("publish", tensors={"w": w})
    inputs = [values.standard_normal((1 + i % 4, 2048)).astype("f2") for i in range(6)]
    calls = [gemv_call({"name": "w"}, x) for x in inputs]
    alone = [clients[0].ask("call", **call)["outputs"] for call in calls]
    assert from_inline(alone[0]["out"]).any() and daemon.stats()["merges"]["passes"] == 0

    def together():
        # Each client's first number goes last, which releases all its calls at once.
        batches = [
            [c.numbered("call", **x) for _ in range(4)] for c, x in zip(clients, calls, strict=True)
        ]
        replies = [
            (i, clients[i].post(batches[i][turn])) for turn in [3, 2, 1, 0] for i in range(6)
        ]
        assert all(checked(reply())["outputs"] == alone[i] for i, reply in replies)
        return daemon.stats()["merges"]["passes"]

    assert eventually(together) if merging else together() == 0
    for client in clients:
        client.socket.close()


@pytest.mark.parametrize("form", ["norm_weight", "residual", "swiglu"])
def test_a_fused_call_keeps_its_form_among_plain_ones(daemon, form):
    values = np.random.default_rng(3)
    clients = [Client(daemon.url) for _ in range(4)]
    w = clients[0].put(values.standard_normal((1024, 1024), "f4").astype("f2") / 32, "weights")
    clients[0].ask("publish", tensors={"w": w})
    rows = values.standard_normal((8, 1, 1024)).astype("f2")
    calls = [gemv_call({"name": "w"}, x) for x in rows[:4]]
    for call, extra in zip(calls[2:], rows[4:], strict=False):
        if form == "swiglu":
            call["options"] = {"activation": form}
        else:
            call["tensors"][form] = inline(extra if form == "residual" else extra[0])
    alone = [clients[0].ask("call", **call)["outputs"] for call in calls]

    def together():
        batches = [
            [c.numbered("call", **x) for _ in range(4)] for c, x in zip(clients, calls, strict=True)
        ]
        replies = [
            (i, clients[i].post(batches[i][turn])) for turn in [3, 2, 1, 0] for i in range(4)
        ]
        assert all(checked(reply())["outputs"] == alone[i] for i, reply in replies)
        return daemon.stats()["merges"]["passes"] >= 3

    assert eventually(together)
    for client in clients:
        client.socket.close()


def test_clients_that_keep_meeting_get_new_results_from_a_recorded_pass(daemon):
    values = np.random.default_rng(2)
    w = values.standard_normal((256, 512)).astype("f2")
    with Client(daemon.url) as first, Client(daemon.url) as second:
        first.ask("publish", tensors={"w": first.put(w, "weights")})
        members = []
        for client in first, second:
            x, out = client.put(np.zeros((1, 512), "f2")), client.put(np.zeros((1, 256), "f4"))
            call = {"op": "gemv", "tensors": {"w": {"name": "w"}, "x": x, "out": out}}
            members.append((client, client.ask("prepare", calls=[call])["step"], x, out))

        def meet():
            tokens = values.standard_normal((2, 20, 512)).astype("f2")
            runs = [
                client.numbered(
                    "run",
                    step=step,
                    write=[{"buffer": x["buffer"], "data": token.tobytes()}],
                    read=[{"buffer": out["buffer"], "size": 4 * 256}],
                )
                for (client, step, x, out), own in zip(members, tokens, strict=True)
                for token in own
            ]
            # Each client's first number goes last, which releases all its runs at once.
            order = sorted(range(40), key=lambda i: -(i % 20))
            replies = {i: members[i // 20][0].post(runs[i]) for i in order}
            got = [np.frombuffer(checked(replies[i]())["data"][0], "f4") for i in range(40)]
            assert_rows_near(np.array(got), tokens.reshape(40, -1).astype("f8") @ w.T, 1e-4)
            return daemon.stats()["merges"]["passes"] > 50

        eventually(meet)


def test_a_flood_does_not_starve_others_and_priority_sets_the_share(daemon):
    with Client(daemon.url, priority="low") as low, Client(daemon.url, priority="high") as high:
        repeats = call_lasting(low, 0.005)["calls"][0]["tensors"]["expert_ids"]["shape"][0]
        steps = {c: c.ask("prepare", calls=[slow_call(c, repeats)])["step"] for c in [low, high]}
        batches = {c: [c.numbered("run", step=steps[c]) for _ in range(100)] for c in steps}
        replies = {c: [c.post(message) for message in batches[c][1:]] for c in steps}
        for client in steps:
            replies[client].append(client.post(batches[client][0]))
        for reply in replies[high]:
            checked(reply())
        queued = {c["priority"]: c["queued"] for c in daemon.stats()["clients"]}
        assert queued["high"] == 0 and queued["low"] > 30
        for reply in replies[low]:
            checked(reply())
