"""A device that hangs or fails, played by faulty_backend.c."""

import numpy as np
import pytest
from harness import Client, eventually, inline
from workloads import MIB, Counter, holdings


@pytest.mark.parametrize(
    "fault, cause", [("hang", "has made no progress"), ("lost", "is lost: an illegal address")]
)
def test_a_new_engine_takes_over_from_a_failed_device(start_faulty, tmp_path, fault, cause):
    daemon = start_faulty(*["--stall-ms", 2000] * (fault == "hang"))
    with Client(daemon.url) as client:
        kept, spoilt = Counter(client), Counter(client)
        step = client.ask("prepare", calls=kept.calls)["step"]
        client.ask("run", step=step)
        (tmp_path / fault).touch()
        doomed = client.numbered("calls", calls=spoilt.calls)
        client.post(doomed)
        daemon.wait_for_epoch(2)
        (tmp_path / fault).unlink()
        assert cause in daemon.log() and daemon.stats()["crashes"] == 1
        client.redial()
        assert client.exchange(doomed)["code"] == "outcome_unknown"
        client.ask("run", step=step)
        assert kept.read() == 2


def test_a_stuck_device_is_seen_and_reported_as_not_ready(start_faulty, tmp_path):
    daemon = start_faulty("--stall-ms", 8000)  # it shows after a quarter of that
    with Client(daemon.url) as client:
        counter = Counter(client)
        (tmp_path / "hang").touch()
        stuck = client.submit("calls", calls=counter.calls)
        eventually(lambda: daemon.get("/readyz") == (503, "stalled\n"))
        stats = daemon.stats()
        assert (stats["state"], stats["clients"][0]["queued"]) == ("stalled", 1)
        assert daemon.get("/healthz")[0] == 200
        assert 'decoded_state{state="stalled"} 1' in daemon.get("/metrics")[1]

        daemon.admin("restart")
        assert daemon.get("/readyz") == (503, "draining\n")
        (tmp_path / "hang").unlink()
        assert stuck()["code"] == "ok"
        daemon.wait_for_epoch(2)
        assert daemon.get("/readyz")[0] == 200 and daemon.stats()["crashes"] == 0


def test_a_stop_does_not_wait_for_ever_on_a_stuck_device(start_faulty, tmp_path):
    daemon = start_faulty("--drain-ms", 200)
    with Client(daemon.url) as client:
        counter = Counter(client)
        (tmp_path / "hang").touch()
        client.submit("calls", calls=counter.calls)
        eventually(lambda: daemon.stats()["plans"]["misses"] > 0)
        daemon.stop()
    assert "after --drain-ms" in daemon.log()


def test_an_endless_kernel_is_noticed_while_others_are_served(start_faulty, tmp_path):
    daemon = start_faulty("--stall-ms", 1000)
    with Client(daemon.url) as stuck, Client(daemon.url) as other:
        spoilt, counter = Counter(stuck), Counter(other)
        (tmp_path / "endless").touch()
        stuck.submit("calls", calls=spoilt.calls)
        eventually(lambda: not (tmp_path / "endless").exists())

        def is_noticed():
            other.submit("calls", calls=counter.calls)
            return "the device has made no progress" in daemon.log()

        eventually(is_noticed)
        daemon.wait_for_epoch(2)


def test_queued_transfers_leave_room_for_a_small_call(start_faulty, tmp_path):
    daemon = start_faulty("--max-message", "2M")
    readers = [Client(daemon.url) for _ in range(6)]
    buffers = [reader.ask("alloc", size=MIB)["buffer"] for reader in readers]
    (tmp_path / "hang").touch()
    for reader, buffer in 2 * list(zip(readers, buffers, strict=True)):
        reader.submit("read", buffer=buffer, size=MIB)
    daemon.wait_for_queued(12)
    with Client(daemon.url) as small:
        # Shapes are checked once the inline bytes have their room.
        tensors = {"src": inline(np.ones((1, 4), "f4")), "dst": inline(np.ones((1, 8), "f4"))}
        reply = small.submit("call", op="copy", tensors=tensors)()
        assert reply["code"] == "bad_argument" and daemon.stats()["epoch"] == 1
    (tmp_path / "hang").unlink()
    for reader in readers:
        reader.socket.close()


def test_a_closed_client_keeps_only_what_its_work_in_flight_uses(start_faulty, tmp_path):
    daemon = start_faulty()
    with Client(daemon.url) as client:
        counter = Counter(client)
        used = holdings(daemon)
        client.ask("alloc", size=64 * MIB)
        (tmp_path / "hang").touch()
        client.submit("calls", calls=counter.calls)
        eventually(lambda: daemon.stats()["plans"]["misses"] > 0)
        daemon.admin("evict", client=client.hello["client"])
        eventually(lambda: holdings(daemon) == used)
        (tmp_path / "hang").unlink()
        eventually(lambda: holdings(daemon) == (0, 0, 0))
        assert daemon.stats()["epoch"] == 1


def test_two_long_steps_do_not_multiply_each_others_time(start_faulty, tmp_path):
    daemon = start_faulty("--stall-ms", 1000)
    clients = [Client(daemon.url) for _ in range(2)]
    steps = []
    for client in clients:
        tensors = {name: client.put(np.zeros((1, 1024), "f4")) for name in ("src", "dst")}
        (tmp_path / "endless").touch()
        steps.append(client.ask("prepare", calls=[{"op": "copy", "tensors": tensors}] * 2000))
    for client, step in zip(clients, steps, strict=True):
        client.submit("run", step=step["step"])
    daemon.wait_for_epoch(2)  # 2000 times the other's work would be many minutes
    assert "the device has made no progress" in daemon.log()


def test_others_are_served_while_a_step_compiles(start_faulty, tmp_path):
    daemon = start_faulty()
    with Client(daemon.url) as slow, Client(daemon.url) as other:
        counter, calls = Counter(other), Counter(slow).calls
        (tmp_path / "compile").touch()
        prepared = slow.submit("prepare", calls=calls)
        eventually(lambda: daemon.stats()["plans"]["misses"] > 0)
        other.ask("calls", calls=counter.calls)
        assert counter.read() == 1
        (tmp_path / "compile").unlink()
        assert prepared()["code"] == "ok" and daemon.stats()["epoch"] == 1


def test_an_allocation_that_never_ends_is_noticed(start_faulty, tmp_path):
    daemon = start_faulty("--stall-ms", 500)
    with Client(daemon.url) as client:
        kept = client.put(np.ones(1, "f4"))
        (tmp_path / "stuck").touch()
        client.submit("alloc", size=256 * MIB)
        daemon.wait_for_epoch(2)
        client.redial()
        assert client.get(kept) == 1
