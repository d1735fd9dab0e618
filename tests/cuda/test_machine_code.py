"""The machine code in the CUDA back end's library, read back with cuobjdump. It needs no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
from itertools import takewhile
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("DECODED_BUILD", Path(__file__).resolve().parents[2] / "build"))
LIBRARY = BUILD / "lib/libdecoded_cuda.so"
# NVIDIA's wheels, which ./dev installs, come before a toolkit.
TOOLS = f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin:{os.environ['PATH']}"
# Each kernel's copy and product, and its cache formats as mangled names have them.
ATTENTION = {
    "mla_narrow": ({"UBLKCP", "HMMA"}, ["bfloat16", "half", "Fp8E", "Fp8Ds"]),
    "mla_mxfp4": ({"LDGSTS", "HGMMA"}, ["mxfp4"]),
    "mla_wide": ({"UBLKCP", "HGMMA"}, ["Fp8E", "Fp8Ds", "Mxfp4"]),
    "mla_dense": ({"LDGSTS", "HGMMA"}, ["bfloat16", "half"]),
}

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


def test_every_format_is_copied_asynchronously_and_multiplied_on_tensor_cores():
    listings = cuobjdump("--dump-sass").split("Function : ")[1:]
    instruction = re.compile(r"\*/ +(?:@!?\w+ )?([A-Z]\w+)")
    kernels = {text.split(maxsplit=1)[0]: set(instruction.findall(text)) for text in listings}
    for kernel, (needed, caches) in ATTENTION.items():
        for cache in caches:
            assert all(needed <= used for used in named(kernels, kernel, cache))
    assert all({"LDGSTS", "HMMA"} <= used for used in named(kernels, "gqa_attend"))
    assert all({"UTMALDG", "HMMA"} <= used for used in named(kernels, "gemv"))


def test_the_kernels_have_the_registers_that_their_designs_count_on():
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", cuobjdump("-res-usage"))
    registers = {name: int(count) for name, count, _ in usage}
    # An attention kernel's warps trade registers. With fewer to trade, some would wait for ever.
    assert {count for kernel in ATTENTION for count in named(registers, kernel)} == {128}
    # The merge's 256 threads wait beside a narrow or mxfp4 block, which leaves 16384 registers.
    assert max(named(registers, "attention_mergeILi512E")) <= 64
    stacks = {name: int(stack) for name, _, stack in usage}
    assert set(named(stacks, "gemv") + named(stacks, "mla_dense")) == {0}


def test_a_wait_that_gives_up_fails_the_launch():
    """Nothing but success leaves the loop around a barrier, and its deadline leads to a store."""
    code = re.findall(r"\*/ +((?:@!?\w+ )?[A-Z][^;]*);", cuobjdump("--dump-sass"))
    clocks = [i for i, line in enumerate(code) if "SR_GLOBALTIMERHI" in line]
    assert clocks
    for i in clocks:
        loop = takewhile(lambda line: "BRA" not in line and "EXIT" not in line, code[i : i + 40])
        assert any("STG.E.STRONG" in line for line in loop)
