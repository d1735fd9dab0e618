"""The Ray Serve example, and the systemd unit."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import pytest
import toys
from servers import PATIENCE_S, api_at, as_command, figures, free_port, wait_until

import decoded

ROOT = Path(__file__).resolve().parents[2]


def answers(api, count=1):
    """Whether so many requests in a row succeed."""
    try:
        return all(api.completions.create(model="toy", prompt="Hi").choices for _ in range(count))
    except openai.APIError:
        return False


@contextlib.contextmanager
def ray_example(home, *arguments):
    """On loopback and with no reports. Without that file, Ray asks which cloud it is in."""
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    env = {"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_ADDRESS": "local"}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    env |= {"RAY_memory_monitor_refresh_ms": "0", "RAY_enable_worker_prestart": "0"}
    command = [sys.executable, ROOT / "client/python/examples/ray_serve.py", *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | env) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait(PATIENCE_S)


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory(dir="/tmp") as made:  # short enough for Ray's sockets
        yield Path(made)


def test_ray_spreads_requests_and_goes_on_without_a_daemon(home):
    port = free_port()
    folder = toys.write_weights(toys.write_folder(home / "toy"))
    with (
        decoded.Daemon("--backend", "cpu") as first,
        decoded.Daemon("--backend", "cpu") as second,
        decoded.connect(first.url) as one,
        decoded.connect(second.url) as other,
        ray_example(home, folder, first.url, second.url, "--port", port) as example,
        api_at(f"http://127.0.0.1:{port}/v1") as api,
    ):

        def both_have_worked():
            assert example.poll() is None
            return answers(api) and all(
                each.models() and figures(each, "toy")["tokens_generated"] for each in (one, other)
            )

        wait_until(both_have_worked, seconds=300, pause=0.5)
        one.close()
        first.stop()
        wait_until(lambda: answers(api, 30))
        chunks = api.completions.create(model="toy", prompt="Hi", stream=True)
        assert list(chunks)[-1].choices[0].finish_reason


def test_the_units_command_serves_its_daemons_models(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    (run / "0").mkdir()
    folder = toys.write_weights(toys.write_folder(run / "toy"))
    unit = (ROOT / "systemd/decoded-http@.service").read_text()
    unit = unit.replace("%i", "0").replace("/run/decoded", str(run))
    _, *words = shlex.split(re.search(r"^ExecStart=(.*)", unit, re.M)[1])
    assert words[:3] == ["-m", "decoded", "serve"] and words[-1] == "$OPTIONS"
    url = f"ipc://{run}/0/decoded.sock"
    with decoded.Daemon("--backend", "cpu", "--listen", url, "--model", str(folder)):
        with as_command(*words[3:-1], "--port", 0) as api:
            assert answers(api)
