"""The benchmark's rows through decoded.ops. No time is held to a value here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PEERS = Path(__file__).resolve().parents[1] / "bench/peers.py"
ROWS = [
    "mla/fp8/4x1024",
    "mla/mxfp4/4x1024",
    "mla/h20/bf16/1x2048",
    "gqa/fp8/h9_3x64/1x1024",
    "gemv/w4a16/4096x2048x1/n1",
    "gemv/fp8/2048x4096x1/n8",
    "gdn/f32/t1/b1",
    "gdn/fused_log/b8",
    "sample/filtered/b1",
]


def measure(backend, *flags):
    command = [sys.executable, PEERS, "--backend", backend, *flags, "--rows", *ROWS]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return {row["name"]: row["error"] for row in json.loads(done.stdout)}


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_row_has_the_same_error_as_from_c(backend):
    errors = measure(backend, "--ops")
    assert sorted(errors) == sorted(ROWS)
    assert errors == measure(backend)
