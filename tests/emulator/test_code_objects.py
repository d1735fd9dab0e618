"""The machine code in the HIP back end's library, read back with LLVM's tools."""

import functools
import os
import re
import struct
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("DECODED_BUILD", Path(__file__).resolve().parents[2] / "build"))
LIBRARY = BUILD / "lib" / "libdecoded_hip.so"
BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
LDS_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10}
# The shapes whose layout tests/emulator/collectives.c has from AMD's calculator.
CHECKED_MFMA = {f"v_mfma_f32_{s}" for s in ["16x16x16_f16", "16x16x16_bf16", "16x16x32_fp8_fp8"]}

pytestmark = [
    pytest.mark.hip,
    pytest.mark.skipif(not (BUILD / "emulated").exists(), reason="run ./dev test hip"),
]


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout


@functools.cache
def llvm_tool(name):
    compiler = re.search(r"DECODED_HIP_COMPILER:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text())
    return run(compiler[1], f"-print-prog-name={name}").strip()


def code_objects(chip):
    """The library has a bundle for each source file, and each bundle an ELF file for each chip."""
    data = LIBRARY.read_bytes()
    for start in (found.start() for found in re.finditer(BUNDLE, data)):
        (count,), at = struct.unpack_from("<Q", data, start + len(BUNDLE)), start + len(BUNDLE) + 8
        for _ in range(count):
            offset, size, name_length = struct.unpack_from("<3Q", data, at)
            at += 24 + name_length
            if data[at - name_length : at].decode().endswith(chip):
                yield data[start + offset : start + offset + size]


@pytest.fixture(scope="module", params=LDS_BYTES)
def chip(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(chip, tmp_path_factory):
    """Each kernel's metadata, descriptor and listing, and the set of its instructions."""
    found = []
    for code in code_objects(chip):
        path = tmp_path_factory.mktemp(chip) / "code"
        path.write_bytes(code)
        listing = run(llvm_tool("llvm-objdump"), "-d", path)
        bodies = dict(re.findall(r"<(\w+)>:\n((?:\t.*\n)+)", listing))
        constants = run(llvm_tool("llvm-objdump"), "-D", "-j", ".rodata", path)
        descriptors = dict(re.findall(r"\.amdhsa_kernel (\w+)\n((?:\t.*\n)+)", constants))
        for entry in run(llvm_tool("llvm-readelf"), "--notes", path).split("\n  - .")[1:]:
            kernel = dict(re.findall(r"^    \.(\w+): +(\S+)$", entry, re.MULTILINE))
            kernel.update(body=bodies[kernel["name"]], descriptor=descriptors[kernel["name"]])
            instructions = re.findall(r"^\t(\w+)", kernel["body"], re.MULTILINE)
            found.append({**kernel, "instructions": set(instructions)})
    if not found and "amdclang" in (BUILD / "CMakeCache.txt").read_text() and chip == "gfx950":
        pytest.skip("ROCm 6 cannot compile for gfx950")
    assert found
    return found


def named(kernels, *parts):
    chosen = [kernel for kernel in kernels if all(part in kernel["name"] for part in parts)]
    assert chosen, parts
    return chosen


def test_every_op_has_kernels_for_64_lanes(kernels):
    for part in [
        "attend",
        "merge",
        "append",
        "quantize",
        "gemv",
        "copy_units",
        "decode",
        "convolve",
    ]:
        assert {kernel["wavefront_size"] for kernel in named(kernels, part)} == {"64"}


def test_nothing_spills_or_uses_scratch(kernels, chip):
    for kernel in kernels:
        counts = ["sgpr_spill_count", "vgpr_spill_count", "private_segment_fixed_size"]
        assert [kernel[count] for count in counts] == ["0", "0", "0"], kernel["name"]
        assert kernel["uses_dynamic_stack"] == "false", kernel["name"]
        assert not any(name.startswith("scratch_") for name in kernel["instructions"])
        assert int(kernel["group_segment_fixed_size"]) <= LDS_BYTES[chip]


def test_attention_and_gemv_use_checked_mfma_shapes_and_wide_loads(kernels):
    for kernel in named(kernels, "attend") + named(kernels, "gemv"):
        mfma = {name for name in kernel["instructions"] if "mfma" in name}
        assert mfma and mfma <= CHECKED_MFMA, kernel["name"]
        assert "global_load_dwordx4" in kernel["instructions"], kernel["name"]
    for kernel in named(kernels, "attend", "Fp8Fp8"):
        assert "v_mfma_f32_16x16x32_fp8_fp8" in kernel["instructions"]


def test_fp4_is_converted_by_hardware_on_gfx950_alone(kernels, chip):
    for kernel in named(kernels, "ShareFp4") + named(kernels, "Mxfp4"):
        assert ("v_cvt_scalef32_pk_f32_fp4" in kernel["instructions"]) == (chip == "gfx950")


def test_a_write_back_is_awaited_before_any_barrier_store_or_atomic(kernels):
    for part in ["merge", "signal", "quantize"]:
        assert all("buffer_wbl2" in kernel["instructions"] for kernel in named(kernels, part))
    for kernel in kernels:
        for rest in kernel["body"].split("buffer_wbl2")[1:]:
            first = re.search(r"vmcnt\(0\)|s_barrier|_store|_atomic|branch|s_endpgm", rest)
            assert first and first[0] == "vmcnt(0)", kernel["name"]


def test_no_kernel_reads_the_dispatch_packet_which_is_host_memory(kernels):
    for kernel in kernels:
        assert ".amdhsa_user_sgpr_dispatch_ptr 0" in kernel["descriptor"], kernel["name"]
