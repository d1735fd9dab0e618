"""Requests run in the order of their numbers, and never twice."""

import random
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from harness import Client, checked, eventually, from_inline, inline
from workloads import Counter, call_lasting

pytestmark = pytest.mark.threads


def test_pipelined_requests_run_in_order_however_they_arrive(client):
    counter = Counter(client)
    messages = []
    for _ in range(100):
        messages.append(client.numbered("calls", calls=counter.calls))
        messages.append(client.numbered("read", buffer=counter.value["buffer"], size=4))
    random.Random(1).shuffle(messages)
    replies = {message["seq"]: client.post(message) for message in messages}
    replies = [checked(replies[seq]()) for seq in sorted(replies)]
    assert [np.frombuffer(r["data"], "f4").item() for r in replies[1::2]] == list(range(1, 101))


def test_a_repeat_gets_the_first_reply_and_does_not_run(client):
    counter = Counter(client)
    message = client.numbered("calls", calls=counter.calls)
    first = client.exchange(message)
    client.redial()
    assert client.exchange(message) == first
    assert counter.read() == 1


def test_a_repeat_of_a_running_request_waits_for_it(client):
    counter = Counter(client)
    message = client.numbered("calls", calls=call_lasting(client, 0.2)["calls"] + counter.calls)
    replies = [client.post(message), client.post(message)]
    assert "ok" in [reply()["code"] for reply in replies]
    assert counter.read() == 1


def test_a_repeat_whose_reply_is_gone_does_not_run(start_daemon):
    with Client(start_daemon("--queue-depth", 4).url) as client:
        counter = Counter(client)
        message = client.numbered("calls", calls=counter.calls)
        checked(client.exchange(message))
        for _ in range(4):
            client.ask("sync")
        assert client.exchange(message)["code"] == "outcome_unknown"
        assert counter.read() == 1


def test_a_gap_fails_what_waits_behind_it_and_the_latecomer(start_daemon):
    with Client(start_daemon("--gap-ms", 200).url) as client:
        counter = Counter(client)
        lost = client.numbered("calls", calls=counter.calls)
        behind = client.submit("calls", calls=counter.calls)()
        assert behind["code"] == "out_of_order" and str(lost["seq"]) in behind["message"]
        assert client.exchange(lost)["code"] == "out_of_order"
        assert counter.read() == 0


def test_a_request_past_the_window_is_busy_and_keeps_its_number(start_daemon):
    daemon = start_daemon("--queue-depth", 4)
    with Client(daemon.url) as client:
        messages = [client.numbered("sync") for _ in range(5)]
        refused = client.exchange(messages[4])
        assert refused["code"] == "busy" and "--queue-depth" in refused["message"]
        assert [client.exchange(message)["code"] for message in messages] == ["ok"] * 5
        assert daemon.stats()["clients"][0]["errors"] == {"busy": 1}


def test_a_refused_list_runs_none_of_its_calls(client):
    counter = Counter(client)
    reply = client.submit("calls", calls=[*counter.calls, {"op": "gemv", "tensors": {}}])()
    assert (reply["code"], reply["call"]) == ("bad_argument", 2)
    assert reply["message"].startswith("call 2: w: missing")
    assert counter.read() == 0


def test_many_clients_share_scarce_staging_memory(start_daemon):
    daemon = start_daemon("--max-message", "512K")

    def work(seed):
        with Client(daemon.url) as client:
            rows = np.random.default_rng(seed).random((2, 25000), "f4")
            call = {"op": "copy", "tensors": {"src": inline(rows), "dst": inline(0 * rows)}}
            for _ in range(5):
                for reply in [client.submit("call", **call) for _ in range(4)]:
                    assert (from_inline(checked(reply())["outputs"]["dst"]) == rows).all()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    assert daemon.stats()["ops"]["copy"]["calls"] == 16 * 20


def test_an_oversized_message_closes_only_its_own_connection(start_daemon):
    daemon = start_daemon("--max-message", "128K")
    with Client(daemon.url) as rude, Client(daemon.url) as polite:
        pipe = rude.socket.pipes[0]
        rude.socket.send(msgpack.packb({"data": bytes(200_000)}))
        eventually(lambda: pipe not in rude.socket.pipes)
        assert Counter(polite).read() == 0
