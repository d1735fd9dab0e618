"""The machine code in the CUDA back end's library, read back with cuobjdump. It needs no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("DECODED_BUILD", Path(__file__).resolve().parents[2] / "build"))
LIBRARY = BUILD / "lib/libdecoded_cuda.so"
# NVIDIA's wheels, which ./dev installs, come before a toolkit.
TOOLS = f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin:{os.environ['PATH']}"
FORMATS = ["bfloat16", "half", "Fp8E", "Fp8Ds", "Mxfp4"]  # as mangled names have them

pytestmark = [
    pytest.mark.skipif(not LIBRARY.exists(), reason="this build has no CUDA back end"),
    pytest.mark.skipif(not shutil.which("cuobjdump", path=TOOLS), reason="there is no cuobjdump"),
]


def cuobjdump(option):
    command, env = ["cuobjdump", option, LIBRARY], {"PATH": TOOLS}
    return subprocess.check_output(command, env=env, text=True, timeout=300)


def named(kernels, *parts):
    chosen = [found for name, found in kernels.items() if all(part in name for part in parts)]
    assert chosen, parts
    return chosen


def test_every_format_is_loaded_in_bulk_and_multiplied_on_tensor_cores():
    listings = cuobjdump("--dump-sass").split("Function : ")[1:]
    instruction = re.compile(r"\*/ +(?:@!?\w+ )?([A-Z]\w+)")
    kernels = {text.split(maxsplit=1)[0]: set(instruction.findall(text)) for text in listings}
    for cache in FORMATS:
        assert all({"UBLKCP", "HMMA"} <= used for used in named(kernels, "mla_narrow", cache))
        assert all({"UBLKCP", "HGMMA"} <= used for used in named(kernels, "mla_wide", cache))
    assert all({"UTMALDG", "HMMA"} <= used for used in named(kernels, "gemv"))


def test_the_kernels_have_the_registers_that_their_designs_count_on():
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", cuobjdump("-res-usage"))
    registers = {name: int(count) for name, count, _ in usage}
    # An attention kernel's warps trade registers. With fewer to trade, some would wait for ever.
    assert set(named(registers, "mla_narrow") + named(registers, "mla_wide")) == {128}
    # The merge's 256 threads wait beside a narrow block, in the 16384 registers that it leaves.
    assert max(named(registers, "mla_merge")) <= 64
    assert set(named({name: int(stack) for name, _, stack in usage}, "gemv")) == {0}
