"""Work that is queued, or replies that are on their way, when an engine ends."""

import os
import signal
import time

import numpy as np
import pytest
from harness import Client, checked, ctl, eventually, is_gone
from workloads import Counter, Doorbell

pytestmark = pytest.mark.threads


def post_behind_a_hang(daemon, client, hang, count):
    counter = Counter(client)
    hang.touch()
    messages = [client.numbered("calls", calls=counter.calls) for _ in range(count)]
    replies = [client.post(message) for message in messages]
    daemon.wait_for_queued(count)
    return counter, messages, replies


def test_a_ring_that_waits_for_an_engine_finds_a_step_newer_than_its_doorbell(daemon, client):
    with Doorbell(client) as bell:
        tensor = client.put(np.ones(1, "f4"))
        client.ask("publish", tensors=dict.fromkeys(map(str, range(20000)), tensor))
        counter = Counter(client)
        step = client.ask("prepare", calls=counter.calls)["step"]
        engine = daemon.stats()["engine_pid"]
        os.kill(engine, signal.SIGKILL)
        eventually(lambda: is_gone(engine))
        bell.ring(step)
        daemon.wait_for_epoch(2)
        assert bell.outcome() is None and counter.read() == 1


def test_replies_outlast_restarts(daemon, client):
    counter = Counter(client)
    large = client.put(np.arange(1 << 20, dtype="f4"))
    messages = [
        client.numbered("calls", calls=counter.calls),
        client.numbered("read", buffer=large["buffer"], size=4 << 20),
        client.numbered("free", buffer=0),
    ]
    replies = [client.exchange(message) for message in messages]
    for _ in range(2):
        ctl(daemon, "restart")
        client.redial()
        assert [client.exchange(message) for message in messages] == replies
    assert counter.read() == 1


def test_a_restart_leaves_most_of_a_queue_to_the_next_engine(start_faulty, tmp_path):
    daemon = start_faulty()
    with Client(daemon.url) as client:
        counter, messages = post_behind_a_hang(daemon, client, tmp_path / "hang", 40)[:2]
        daemon.admin("restart")
        (tmp_path / "hang").unlink()
        daemon.wait_for_epoch(2)
        client.redial()
        assert [client.exchange(message)["code"] for message in messages] == ["ok"] * 40
        assert counter.read() == 40
        assert daemon.stats()["ops"]["gemv"]["calls"] == 40 - 8


def test_a_stop_serves_the_whole_queue(start_faulty, tmp_path):
    daemon = start_faulty()
    with Client(daemon.url) as client:
        _, _, replies = post_behind_a_hang(daemon, client, tmp_path / "hang", 40)
        daemon.process.terminate()
        eventually(lambda: daemon.stats()["state"] == "draining")
        (tmp_path / "hang").unlink()
        assert [reply()["code"] for reply in replies] == ["ok"] * 40
        assert daemon.process.wait(60) == 0


@pytest.mark.parametrize("deadline_us, code", [(1_000_000, "deadline"), (600_000_000, "ok")])
def test_a_deadline_counts_the_wait_for_the_next_engine(start_faulty, tmp_path, deadline_us, code):
    daemon = start_faulty("--drain-ms", 60000, "--stall-ms", 60000)
    with Client(daemon.url) as stuck, Client(daemon.url) as client, Doorbell(client) as bell:
        counter = Counter(client)
        step = client.ask("prepare", calls=counter.calls)["step"]
        post_behind_a_hang(daemon, stuck, tmp_path / "hang", 1)
        daemon.admin("restart")
        message = client.numbered("run", step=step, deadline_us=deadline_us)
        client.post(message)
        bell.words[8 // 4] = deadline_us
        bell.ring(step)
        daemon.wait_for_queued(2)
        time.sleep(1)
        (tmp_path / "hang").unlink()
        daemon.wait_for_epoch(2)
        client.redial()
        assert client.exchange(message)["code"] == code
        assert (bell.outcome() or ["ok"])[0] == code
        assert counter.read() == (2 if code == "ok" else 0)
        assert bell.run(step) is None
        checked(client.submit("run", step=step, deadline_us=deadline_us)())
