"""A device that hangs or fails, played by faulty_backend.c."""

import pytest
from harness import BUILD, Client, eventually, replaceable_daemon
from workloads import Counter


@pytest.fixture
def start_faulty(start_daemon, tmp_path):
    path = replaceable_daemon(tmp_path)
    (path.parent / "libdecoded_cuda.so").symlink_to(BUILD / "lib/libfaulty_backend.so")
    flags = ["--backend", "cuda", "--metrics", "127.0.0.1:0"]
    env = {"FAULT_FOLDER": str(tmp_path)}
    return lambda *more: start_daemon(*flags, *more, executable=path, env=env)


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
