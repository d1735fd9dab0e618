"""Signals, threads, forks, and a daemon that stalls or goes."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import problems
import pytest
from kits import eventually
from problems import assert_close

import decoded


@contextlib.contextmanager
def stalled(client):
    """The keeper is stopped too, or it would replace the engine."""
    stats = client.stats()
    with contextlib.ExitStack() as stack:
        for process in (stats["keeper_pid"], stats["engine_pid"]):
            os.kill(process, signal.SIGSTOP)
            stack.callback(os.kill, process, signal.SIGCONT)
            threads = list(Path(f"/proc/{process}/task").glob("*/stat"))
            eventually(lambda threads=threads: all(") T " in each.read_text() for each in threads))
        yield


def assert_ctrl_c_ends(wait):
    """The signal comes from a Python thread, which can run only if the wait releases the GIL."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            wait()
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


def copying_step(client):
    rows = client.tensor(np.array([[1], [0]], np.int32))
    with client.record() as step:
        step.copy(src=rows[:1], dst=rows[1:])
    step.run()
    return step, rows


WAITS = {
    "call": lambda client, step, rows: client.gemv(**problems.gemv().arguments),
    "doorbell": lambda client, step, rows: step.run(),
    "request": lambda client, step, rows: step.submit().wait(),
    "full queue": lambda client, step, rows: [step.submit() for _ in range(10)],
    "empty": lambda client, step, rows: client.empty(4, "u8"),
    "read": lambda client, step, rows: client.read(rows),
    "synchronize": lambda client, step, rows: client.synchronize(),
    "stats": lambda client, step, rows: client.stats(),
}


@pytest.mark.parametrize("cpu_daemon", [("--queue-depth", "2")], indirect=True)
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_the_client_goes_on(cpu_daemon, wait):
    with decoded.connect(cpu_daemon.url, timeout=20) as client:
        step, rows = copying_step(client)
        with stalled(client):
            assert_ctrl_c_ends(lambda: WAITS[wait](client, step, rows))
        client.write(rows[0], np.array([5], np.int32))
        step.run()
        assert client.read(rows).tolist() == [[5], [5]]
        assert client.stats()["clients"][0]["buffers"] == 1


def test_ctrl_c_ends_a_remote_run(cpu_daemon):
    with decoded.connect(cpu_daemon.tcp_url, stats_url=f"{cpu_daemon.url}.stats") as client:
        step, _ = copying_step(client)
        with stalled(client):
            assert_ctrl_c_ends(step.run)
        step.run()
        assert client.stats()["ops"]["copy"]["calls"] == 3


def test_ctrl_c_ends_connect_and_close(cpu_daemon):
    assert_ctrl_c_ends(lambda: decoded.connect(f"{cpu_daemon.url}.absent", wait=5))
    client = decoded.connect(cpu_daemon.url)
    with stalled(client):
        assert_ctrl_c_ends(client.close)


def test_an_abandoned_call_leaves_its_output_alone(cpu_daemon):
    out = np.zeros((3, 24), np.float32)
    with decoded.connect(cpu_daemon.url) as client:
        with stalled(client):
            assert_ctrl_c_ends(lambda: client.gemv(**problems.gemv().arguments, out=out))
        client.synchronize()
        assert client.stats()["ops"]["gemv"]["calls"] == 1
    assert not out.any()


def test_timeouts(cpu_daemon):
    with decoded.connect(cpu_daemon.url, timeout=2) as client:
        step, _ = copying_step(client)
        with stalled(client):
            with pytest.raises(decoded.Timeout, match="may still run"):
                step.run()
        client.synchronize()
        with stalled(client):
            request = step.submit()
            with pytest.raises(TimeoutError):
                request.wait(0)
        request.wait()


def test_threads_wait_for_one_request_each_with_its_own_timeout(cpu_daemon):
    with decoded.connect(cpu_daemon.url) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        rows, bad = client.empty((2, 4), "f32"), client.tensor(np.array([5], np.int32))
        with client.record() as step:
            step.copy(src=rows[:1], dst=rows[1:], src_rows=bad)
        with stalled(client):
            request = step.submit()
            waits = [pool.submit(request.wait) for _ in range(4)]
            eventually(lambda: all(each.running() for each in waits))
            with pytest.raises(decoded.Timeout):
                request.wait(0.1)
        assert [type(each.exception(20)) for each in waits] == [decoded.BadIndex] * 4


def test_stats_do_not_wait_behind_the_clients_work(cpu_daemon):
    with decoded.connect(cpu_daemon.url) as client:
        answered, outcomes = threading.Event(), []
        client._link.session.worker.post(lambda: outcomes.append(answered.wait(5)))
        assert client.stats()["backend"] == "cpu"
        answered.set()
    assert outcomes == [True]


def test_a_client_outlives_the_engine_and_not_the_daemon(cpu_daemon):
    with (
        decoded.connect(cpu_daemon.url) as client,
        decoded.connect(cpu_daemon.url, reconnect=0.1) as impatient,
    ):
        step, rows = copying_step(client)
        mapped = rows.numpy()
        os.kill(client.stats()["engine_pid"], signal.SIGKILL)
        eventually(lambda: client.info("epoch") == 2)
        mapped[0] = 9
        step.run()
        cpu_daemon.stop()
        for attempt in (step.run, impatient.synchronize):
            with pytest.raises(decoded.Disconnected):
                attempt()
        assert mapped.tolist() == [[9], [9]]


def test_connecting_wrongly(cpu_daemon):
    threads = threading.active_count()
    for error, message, url, options in [
        (decoded.Disconnected, "no daemon answers", f"{cpu_daemon.url}.absent", {}),
        (decoded.BadArgument, "a URL is", "nonsense", {}),
        (decoded.BadArgument, "priority", cpu_daemon.url, {"priority": "top"}),
        (decoded.BadArgument, "timeout", cpu_daemon.url, {"timeout": -1}),
    ]:
        with pytest.raises(error, match=message):
            decoded.connect(url, **options)
    eventually(lambda: threading.active_count() <= threads)
    with pytest.raises(decoded.Disconnected, match="did not start"):
        decoded.Daemon("--colour")


def test_a_token_opens_tcp(tmp_path):
    from conftest import start_daemon

    (tmp_path / "token").write_text("a secret of some length\n")
    with start_daemon("--backend", "cpu", "--token-file", str(tmp_path / "token")) as daemon:
        with pytest.raises(decoded.Denied):
            decoded.connect(daemon.tcp_url)
        with decoded.connect(daemon.tcp_url, auth=(tmp_path / "token").read_text()) as client:
            problem = problems.gemv()
            assert_close(client.gemv(**problem.arguments), problem.results[0])


def run_script(text, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", text, *arguments], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


FORK = """
import os, sys, numpy, decoded
client = decoded.connect(sys.argv[1])
rows = client.empty((2, 1), "f32")
with client.record() as step:
    step.copy(src=rows[:1], dst=rows[1:])
step.run()
request = step.submit()
if os.fork() == 0:
    for use in (step.run, step.submit, request.wait, client.stats, rows.numpy,
                lambda: client.copy(src=rows, dst=rows), lambda: decoded.connect(sys.argv[1])):
        try:
            use()
        except decoded.Forked:
            print("forked")
    client.close()
    del rows, step, request
    print(decoded.ops.gemv(w=numpy.ones((1, 16), "f2"), x=numpy.ones((1, 16), "f2")).item())
    sys.exit()
assert os.wait()[1] == 0
request.wait()
step.run()
"""


def test_use_after_fork_raises_and_spares_the_parent(cpu_daemon):
    assert run_script(FORK, cpu_daemon.url).split() == ["forked"] * 7 + ["16.0"]


CTRL_C = """
import os, signal, time, numpy, decoded
os.setpgid(0, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
with decoded.Daemon("--backend", "cpu") as daemon, decoded.connect(daemon.url) as client:
    kept = client.tensor(numpy.arange(3))
    try:
        os.killpg(0, signal.SIGINT)
        time.sleep(20)
    except KeyboardInterrupt:
        print(client.read(kept), os.getpgid(daemon.process.pid) == os.getpgid(0))
"""


def test_ctrl_c_spares_a_private_daemon():
    assert run_script(CTRL_C) == "[0 1 2] False\n"


KILLED = """
import concurrent.futures, os, signal, decoded
with concurrent.futures.ThreadPoolExecutor() as pool:
    daemon = pool.submit(decoded.Daemon, "--backend", "cpu").result()
print(decoded.connect(daemon.url).stats()["state"], daemon.url, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_private_daemon_outlives_its_thread_and_not_its_process():
    """The run ends only when the daemon has, because they share the pipe."""
    done = subprocess.run(
        [sys.executable, "-c", KILLED], stdout=subprocess.PIPE, text=True, timeout=20
    )
    state, url = done.stdout.split()
    assert (done.returncode, state) == (-signal.SIGKILL, "serving")
    Path(url.removeprefix("ipc://")).parent.rmdir()


LOADED = """
import os, sys, decoded
with decoded.Daemon("--backend", "cpu", "--load", sys.argv[1]) as daemon:
    if os.fork() == 0:
        with decoded.connect(daemon.url) as client:
            print(client.names(), client.stats()["state"])
        sys.exit()
    assert os.wait()[1] == 0
"""


def test_a_private_daemon_has_loaded_and_a_forked_child_can_connect(tmp_path):
    path = tmp_path / "model.safetensors"
    pytest.importorskip("safetensors.numpy").save_file({"t": np.ones((1024, 4096), "f4")}, path)
    assert run_script(LOADED, str(path)) == "['t'] serving\n"
    path.write_bytes(b"no checkpoint")
    with pytest.raises(decoded.Disconnected, match="did not start"):
        decoded.Daemon("--backend", "cpu", "--load", str(path))


NUMPY_ALONE = """
import sys, numpy, decoded
layer = decoded.nvfp4.quantize(numpy.full((2, 16), 3.0))
x = numpy.ones((1, 16), "f2")
daemon = decoded.Daemon("--backend", "cpu")
client = decoded.connect(daemon.url)
client.publish({"up": layer})
mapped = client.tensor(x).numpy()
print(client.nvfp4_gemv(w="up", x=mapped), decoded.ops.nvfp4_gemv(x=x, **layer))
print("torch" in sys.modules, daemon.process.pid)
"""


def test_numpy_needs_no_torch_and_nothing_needs_closing():
    results, facts = run_script(NUMPY_ALONE).splitlines()
    assert results == "[[48. 48.]] [[48. 48.]]"
    assert facts.split()[0] == "False" and not os.path.exists(f"/proc/{facts.split()[1]}")
