"""The emulator catches what it is there to catch. CMakeLists.txt plants each bug in the GEMV."""

import os
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("DECODED_BUILD", Path(__file__).resolve().parents[2] / "build"))
CASES = ["nvfp4_gemv/bf16/plain/130x1040x8", "nvfp4_gemv/bf16/plain/padded"]

pytestmark = [
    pytest.mark.hip,
    pytest.mark.skipif(not (BUILD / "emulated").exists(), reason="run ./dev test hip"),
]


def conform(folder, runner):
    program = BUILD / folder / "bin" / "decoded-conformance-asan"
    command = [program, "--backend", "hip", "--runner", runner, *CASES]
    env = {**os.environ, "LD_LIBRARY_PATH": str(BUILD / "emulated" / "lib")}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("runner", ["direct", "isolated"])
def test_the_kernel_without_a_bug_passes(runner):
    status, output = conform("emulated-asan", runner)
    assert status == 0, output


@pytest.mark.parametrize("bug", ["barrier", "layout"])
def test_a_dropped_barrier_and_a_wrong_lane_layout_give_wrong_results(bug):
    status, output = conform(f"planted-{bug}", "direct")
    assert status == 1 and f"FAIL {CASES[0]}: " in output, output
    assert "Sanitizer" not in output and "0 passed, 2 failed" in output


def test_asan_sees_a_read_past_a_tensor():
    status, output = conform("planted-overrun", "isolated")
    assert status != 0 and "ERROR: AddressSanitizer" in output, output
    assert "READ of size" in output and "overrun.cpp" in output
