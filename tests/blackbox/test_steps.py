"""Prepared steps and doorbells."""

import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
from harness import Client, eventually
from workloads import Counter, Doorbell, bad_copy, gemv_call

pytestmark = pytest.mark.threads

BAD_ROW = "src_rows[1] = 7 is out of range: it must be a row of src, or negative for zeros"


def test_a_step_sees_new_contents_on_every_run(client):
    counter = Counter(client)
    step = client.ask("prepare", calls=counter.calls)["step"]
    assert counter.read() == 0
    place = {"buffer": counter.value["buffer"]}
    for start in [10, 20]:
        write = [{**place, "data": np.float32(start).tobytes()}]
        reply = client.ask("run", step=step, write=write, read=[{**place, "size": 4}] * 2)
        assert reply["data"] == [np.float32(start + 1).tobytes()] * 2
    client.ask("release", step=step)
    assert client.submit("run", step=step)()["code"] == "bad_handle"


def test_a_bad_index_names_its_call_and_the_others_complete(client):
    counter, bad = Counter(client), bad_copy(client)
    step = client.ask("prepare", calls=[counter.calls[0], bad, counter.calls[1]])["step"]
    for reply in [client.submit("run", step=step) for _ in range(3)]:
        assert reply()["message"] == f"call 1: {BAD_ROW}"
    client.ask("write", buffer=bad["tensors"]["src_rows"]["buffer"], data=bytes(8))
    client.ask("run", step=step)
    assert counter.read() == 4


def test_a_step_keeps_its_plans_when_the_cache_turns_over(start_daemon):
    with Client(start_daemon("--max-plans", 1).url) as client:
        counter = Counter(client)
        step = client.ask("prepare", calls=counter.calls)["step"]
        w = client.put(np.ones((8, 16), "f2"))
        for rows in range(2, 8):
            client.ask("call", **gemv_call({**w, "shape": [rows, 16]}, np.ones((1, 16), "f2")))
            client.ask("run", step=step)
        assert counter.read() == 6


def test_a_doorbell_runs_steps_and_reports_failures(daemon, client):
    counter = Counter(client)
    good = client.ask("prepare", calls=counter.calls)["step"]
    bad = client.ask("prepare", calls=[*counter.calls, bad_copy(client)])["step"]
    with Doorbell(client) as bell, Client(daemon.url) as other, Doorbell(other) as foreign:
        assert [bell.run(good) for _ in range(20)] == [None] * 20
        assert bell.run(bad) == ("bad_index", 2, BAD_ROW)
        assert bell.run(999)[:2] == foreign.run(good)[:2] == ("bad_handle", -1)
        assert counter.read() == 21
        assert daemon.stats()["errors"] == {"bad_index": 1, "bad_handle": 2}
        client.ask("close_doorbell", doorbell=bell.handle)
        bell.wake.settimeout(60)
        assert bell.wake.recv(1) == b""


def test_a_closed_doorbell_hangs_up_cleanly_with_wake_bytes_unread(start_daemon):
    daemon = start_daemon("--spin-us", "1000000")  # it reads them only when it sleeps
    with Client(daemon.url) as client, Doorbell(client) as bell:
        step = client.ask("prepare", calls=Counter(client).calls)["step"]
        assert bell.run(step) is None
        bell.wake.sendall(bytes(10000))
        client.ask("close_doorbell", doorbell=bell.handle)
        bell.wake.settimeout(60)
        assert bell.wake.recv(1) == b""


def test_a_sleeping_daemon_finds_a_ring_from_a_stream(client):
    counter = Counter(client)
    step = client.ask("prepare", calls=counter.calls)["step"]
    with Doorbell(client) as bell:
        bell.words[12 // 4] = 1
        bell.wake.send(b"!")
        for pause in [0, 0, 1.5]:  # after a second it looks less often
            eventually(lambda: bell.words[64 // 4])
            time.sleep(pause)
            bell.words[0] = step
            assert bell.outcome() is None
    assert counter.read() == 3


def test_garbage_on_a_page_harms_nobody_else(daemon, client):
    counter, noise = Counter(client), random.Random(1)
    with Client(daemon.url) as vandal, Doorbell(vandal) as bell:
        vandal.ask("prepare", calls=Counter(vandal).calls)
        for turn in range(200):
            bell.page[:] = noise.randbytes(4096)
            bell.words[0] = noise.choice([1, 2, bell.words[0]])
            bell.wake.send(noise.randbytes(100))
            if turn % 10 == 0:
                client.ask("calls", calls=counter.calls)
        with pytest.raises(PermissionError):
            os.ftruncate(bell.page_fd, 0)
    assert counter.read() == 20


def test_an_idle_daemon_sleeps(daemon, client):
    def wakeups():
        tasks = Path(f"/proc/{daemon.stats()['engine_pid']}/task").iterdir()
        device = next(t for t in tasks if (t / "comm").read_text() == "decoded-device\n")
        return (device / "schedstat").read_text()

    with Doorbell(client) as bell:
        assert bell.run(client.ask("prepare", calls=Counter(client).calls)["step"]) is None
        eventually(lambda: (wakeups(), time.sleep(0.3))[0] == wakeups())


def test_it_works_on_one_core(start_daemon):
    one = {min(os.sched_getaffinity(0))}
    daemon = start_daemon(preexec_fn=lambda: os.sched_setaffinity(0, one))
    with Client(daemon.url) as client, Doorbell(client) as bell:
        counter = Counter(client)
        step = client.ask("prepare", calls=counter.calls)["step"]
        assert [bell.run(step) for _ in range(10)] == [None] * 10
        assert counter.read() == 10
