"""What becomes of each request when the engine crashes: run, unknown, or not run."""

import os
import signal

import pytest
from harness import Client, eventually
from workloads import Counter, Doorbell

pytestmark = pytest.mark.threads


def post_all(client, messages):
    for message in messages:
        client.post(message)
    return messages


def block_device(client, counter, hang, count=1):
    """Queues runs of the counter, and returns once the device is stuck in the first."""
    hang.touch()
    messages = [client.numbered("calls", calls=counter.calls) for _ in range(count)]
    post_all(client, messages)
    eventually(hang.with_name("hanging").exists)
    return messages


def crash(daemon, hang, *clients):
    engine = daemon.stats()["engine_pid"]
    for client in clients:
        client.socket.close()
    os.kill(engine, signal.SIGKILL)
    hang.unlink()
    daemon.wait_for_epoch(2)
    for client in clients:
        client.redial()


def codes(client, messages):
    return [client.exchange(message)["code"] for message in messages]


@pytest.mark.parametrize("reloads", [0, 1])
def test_work_behind_an_unknown_outcome_fails_and_does_not_run(start_faulty, tmp_path, reloads):
    daemon, hang = start_faulty(), tmp_path / "hang"
    with Client(daemon.url) as client:
        counter = Counter(client)
        messages = block_device(client, counter, hang, 30)
        daemon.wait_for_queued(30)
        crash(daemon, hang, client)
        if reloads:
            daemon.kill_engine(signal.SIGHUP)
            client.redial()
        assert codes(client, messages) == ["outcome_unknown"] + ["out_of_order"] * 29
        torn = counter.read()
        assert torn <= 1

        unsent = client.numbered("calls", calls=counter.calls, since=messages[0]["seq"])
        repair = client.numbered("calls", calls=counter.calls, since=unsent["seq"] + 1)
        assert codes(client, [unsent, repair]) == ["out_of_order", "ok"]
        assert counter.read() == torn + 1


def test_work_that_was_never_launched_runs_after_the_crash(start_faulty, tmp_path):
    daemon, hang = start_faulty(), tmp_path / "hang"
    with Client(daemon.url) as stuck, Client(daemon.url) as client:
        counter = Counter(client)
        block_device(stuck, Counter(stuck), hang)
        messages = [client.numbered("calls", calls=counter.calls) for _ in range(12)]
        post_all(client, messages)
        daemon.wait_for_queued(13)
        crash(daemon, hang, stuck, client)
        assert codes(client, messages) == ["ok"] * 12 and counter.read() == 12


def test_unlaunched_work_before_an_answered_request_is_not_unknown(start_faulty, tmp_path):
    daemon, hang = start_faulty(), tmp_path / "hang"
    with Client(daemon.url) as stuck, Client(daemon.url) as client:
        counter = Counter(client)
        block_device(stuck, Counter(stuck), hang)
        messages = post_all(client, [client.numbered("calls", calls=counter.calls)])
        assert client.submit("run", step=99)()["code"] == "bad_handle"
        crash(daemon, hang, stuck, client)
        assert codes(client, messages) == ["out_of_order"] and counter.read() == 0


def test_rings_behind_an_unknown_one_do_not_run_until_it_is_collected(start_faulty, tmp_path):
    daemon, hang = start_faulty(), tmp_path / "hang"
    with Client(daemon.url) as client, Doorbell(client) as bell:
        counter = Counter(client)
        step = client.ask("prepare", calls=counter.calls)["step"]
        hang.touch()
        bell.ring(step)
        eventually((tmp_path / "hanging").exists)
        crash(daemon, hang, client)
        eventually(lambda: bell.words[0] == 0)
        torn = counter.read()
        assert bell.run(step)[0] == "outcome_unknown" and counter.read() == torn
        assert bell.run(step) is None and counter.read() == torn + 1
