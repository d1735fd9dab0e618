"""The machine code for each chip in the CUDA library, read with cuobjdump. It needs no GPU."""

import functools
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
HOPPER = "sm_90a"
# Formats as mangled names have them.
WEIGHTS = [f"FormatE{number}E" for number in range(5)]
# A kernel of each design that multiplies NVFP4 weights in f16.
NVFP4_BY_F16 = [
    ("multiply_single", "FormatE4ELb1"),
    ("multiply_few", "6__half", "FormatE4E"),
    ("multiply_many", "6__half", "FormatE4E"),
]
CACHES = ["bfloat16", "half", "Fp8Rows", "Fp8Ds"]

pytestmark = [
    pytest.mark.skipif(not LIBRARY.exists(), reason="this build has no CUDA back end"),
    pytest.mark.skipif(not shutil.which("cuobjdump", path=TOOLS), reason="there is no cuobjdump"),
]


def cuobjdump(*options):
    command, env = ["cuobjdump", *options, LIBRARY], {"PATH": TOOLS}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=True)
    return done.stdout


@functools.cache
def chips():
    """Each chip's kernels, with their registers and stack. Other chips' are stubs, and left out."""
    found = {}
    for chip, text in re.findall(r"arch = (\w+)(.*?)(?=arch = |$)", cuobjdump("-res-usage"), re.S):
        for name, count, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", text):
            if int(count) > 4:
                found.setdefault(chip, {})[name] = int(count), int(stack)
    assert found
    return found


def named(kernels, *parts):
    chosen = [name for name in kernels if all(part in name for part in parts)]
    assert chosen, parts
    return chosen


def designs(chip):
    """The kernels that multiply, each with its formats, its copy and its product."""
    bulk, tensor = ("LDGSTS", "LDGSTS") if chip.startswith("sm_8") else ("UBLKCP", "UTMALDG")
    yield "multiply_single", WEIGHTS[::2], {bulk, "HMMA"}
    yield "multiply_few", WEIGHTS, {tensor, "HMMA"}
    yield "multiply_many", WEIGHTS, {tensor, "HGMMA" if chip == HOPPER else "HMMA"}
    yield "sum_experts", WEIGHTS, {tensor, "HMMA"}
    yield "gqa_attend", ["ILi64E", "ILi128E", "ILi256E"], {"LDGSTS", "HMMA"}
    yield "mla_narrow", CACHES if chip == HOPPER else [*CACHES, "Mxfp4"], {bulk, "HMMA"}
    if chip == HOPPER:
        yield "mla_mxfp4", ["mxfp4"], {"LDGSTS", "HGMMA"}
        yield "mla_wide", ["Fp8E", "Fp8Ds", "Mxfp4"], {"UBLKCP", "HGMMA"}
        yield "mla_dense", ["bfloat16", "half"], {"LDGSTS", "HGMMA"}


@functools.cache
def listings(chip):
    """The instructions of one kernel for each design and format. All would take minutes."""
    kernels = chips()[chip]
    some = {named(kernels, kind, each)[0] for kind, formats, _ in designs(chip) for each in formats}
    some |= {named(kernels, *parts)[0] for parts in NVFP4_BY_F16}
    texts = cuobjdump("-sass", "-arch", chip, "-fun", ",".join(some)).split("Function : ")[1:]
    instruction = re.compile(r"\*/ +(?:@!?\w+ )?([A-Z][^;]*);")
    return {text.split(maxsplit=1)[0]: instruction.findall(text) for text in texts}


def test_every_format_is_copied_asynchronously_and_multiplied_on_tensor_cores():
    for chip in chips():
        for kind, formats, needed in designs(chip):
            for name in (name for each in formats for name in named(listings(chip), kind, each)):
                used = {re.match(r"\w+", line)[0] for line in listings(chip)[name]}
                assert needed <= used, (chip, name)


def test_a_chip_uses_the_conversions_that_it_has():
    for chip in chips():
        number, code = int(re.search(r"\d+", chip)[0]), listings(chip)
        for cache, conversion, first in ("Fp8Rows", "F16.E4M3", 89), ("Mxfp4", "F16.E2M1", 100):
            if number >= first and chip != "sm_90":  # which is another chip's code, on trial
                (name,) = named(code, "mla_narrow", cache)
                assert any(conversion in line for line in code[name]), (chip, name)
        for parts in NVFP4_BY_F16 if number >= 100 else []:
            for name in named(code, *parts):
                assert any("F16.E2M1" in line for line in code[name]), (chip, name)
                assert not any("0x8e008e00" in line for line in code[name]), "the shifts' mask"


def test_kernels_spill_no_more_than_is_known():
    def allowed(chip, name):
        """Bytes of stack. One kernel spills, since three of its blocks must fit Hopper's SM."""
        return 32 if chip == HOPPER and "decode_logged" in name else 0

    over = [
        (chip, name, stack)
        for chip, kernels in chips().items()
        for name, (_, stack) in kernels.items()
        if stack > allowed(chip, name)
    ]
    assert not over


def test_the_kernels_have_the_registers_that_their_designs_count_on():
    for chip, kernels in chips().items():
        # The merge's 256 threads wait beside a narrow or mxfp4 block, which leaves 16384 registers.
        # Those blocks' warps trade registers, and with fewer to trade some would wait for ever.
        if chip == HOPPER:
            assert max(kernels[name][0] for name in named(kernels, "attention_mergeILi512E")) <= 64
            for kind in "mla_narrow", "mla_mxfp4", "mla_wide", "mla_dense":
                for name in named(kernels, kind):
                    eight_rows = re.search(r"NarrowShared.*?ELi8ELi8E", name)
                    assert kernels[name][0] == (80 if eight_rows else 128), name
        # Twelve warps fit an SM.
        assert max(kernels[name][0] for name in named(kernels, "multiply_")) <= 168


def test_a_wait_that_gives_up_fails_the_launch():
    """Nothing but success leaves the loop around a barrier, and its deadline leads to a store."""
    for chip in chips():
        code = [line for listing in listings(chip).values() for line in listing]
        clocks = [i for i, line in enumerate(code) if "SR_GLOBALTIMERHI" in line]
        assert clocks
        for i in clocks:
            loop = takewhile(
                lambda line: "BRA" not in line and "EXIT" not in line, code[i : i + 40]
            )
            assert any("STG.E.STRONG" in line for line in loop), (chip, code[i : i + 20])
