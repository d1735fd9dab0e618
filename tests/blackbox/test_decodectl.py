"""decodectl's everyday commands, and the C example. test_load.py has `load`."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import BACKEND, PATIENCE_S, ROOT, ctl, eventually, program
from ml_dtypes import bfloat16
from safetensors.numpy import save_file
from tensor_files import assert_rows_near, read_tensors

CASES = Path(os.environ.get("DECODED_CASES", ROOT.parent / "shared/cases"))
BF16_LIMIT, LSE_LIMIT = 5e-3, 2e-3
RNG = np.random.default_rng(3)
W, X = (RNG.standard_normal(shape).astype(bfloat16) for shape in [(2, 24, 64), (1, 3, 64)])
PRODUCT = X.astype("f8") @ W.astype("f8").transpose(0, 2, 1)


@pytest.fixture
def call(daemon, tmp_path):
    """Runs `decodectl call` on tensors. Gives what it wrote, or None, and its messages."""

    def run(op, tensors, *settings, metadata=None, status=0):
        given, written = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
        save_file(tensors, given, metadata)
        written.unlink(missing_ok=True)
        done = ctl(daemon, "call", op, given, written, *settings, status=status)
        return read_tensors(written) if written.exists() else None, done.stderr

    return run


@pytest.mark.parametrize(
    "name, op, their_error",
    [
        ("mla_fp8_paged", "mla_decode", 7.4e-3),
        ("mla_bf16_paged", "mla_decode", 2.4e-3),
        ("gemv_w4a16", "nvfp4_gemv", 1.8e-3),
        ("gdn_speculative", "gdn_decode", 2.3e-3),
    ],
)
def test_answers_agree_with_other_projects_kernels(daemon, tmp_path, name, op, their_error):
    if not CASES.is_dir():
        pytest.skip("no folder of outside answers; DECODED_CASES names one")
    ctl(daemon, "call", op, CASES / f"{name}.safetensors", tmp_path / "out")
    got = read_tensors(tmp_path / "out")
    for tensor, wanted in read_tensors(CASES / f"{name}.expected.safetensors").items():
        if tensor == "lse":
            np.testing.assert_allclose(got[tensor], wanted, rtol=0, atol=their_error + LSE_LIMIT)
        else:
            assert_rows_near(got[tensor], wanted, their_error + BF16_LIMIT)


def test_options_come_from_the_metadata_and_then_the_command_line(call):
    tensors, metadata = {"w": W, "x": X}, {"out_dtype": "f32", "format": "pt"}
    out = call("gemv", tensors, metadata=metadata)[0]["out"]
    assert out.dtype == "f4"
    assert_rows_near(out, PRODUCT, 1e-4)
    assert call("gemv", tensors, "out_dtype=f16", metadata=metadata)[0]["out"].dtype == "f2"


def test_int64_indices_are_narrowed_if_they_fit(call):
    tensors = {"w": W, "x": X, "expert_ids": np.array([1, 1, 0], "i8")}
    assert_rows_near(call("gemv", tensors)[0]["out"], PRODUCT[[1, 1, 0]], BF16_LIMIT)
    tensors["expert_ids"][2] = 1 << 32
    written, message = call("gemv", tensors, status=1)
    assert written is None and "expert_ids: entry 2 is 4294967296" in message


def test_a_bad_index_fails_and_still_writes_the_results(call):
    written, message = call("gemv", {"w": W, "x": X, "expert_ids": np.array([1, 2])}, status=1)
    assert "bad_index" in message and "expert_ids" in message
    assert_rows_near(written["out"][0], PRODUCT[1], BF16_LIMIT)
    assert not written["out"][1].any()


@pytest.mark.parametrize(
    "op, tensors, setting, cause",
    [
        ("matmul", {"w": W, "x": X}, "out_dtype=f32", "bad_argument.*matmul"),
        ("gemv", {"w": W}, "out_dtype=f32", "bad_argument.*x: missing"),
        ("gemv", {"w": W, "x": X, "y": X}, "out_dtype=f32", "bad_argument.*'y'"),
        ("gemv", {"w": W, "x": X}, "out_dtype=i32", "bad_argument.*out_dtype"),
        ("gemv", {"w": W, "x": X}, "colour=red", "bad_argument.*colour"),
        ("gemv", {"w": W, "x": X}, "fast", "bad_argument.*NAME=VALUE"),
        ("gemv", {"x": X}, "w=@nowhere", "not_found.*nowhere"),
    ],
)
def test_a_wrong_call_names_its_cause_and_writes_nothing(call, op, tensors, setting, cause):
    written, message = call(op, tensors, setting, status=1)
    assert written is None and re.search(cause, message), message


def test_a_published_tensor_is_listed_used_and_removed(daemon, call, tmp_path):
    save_file({"big.w": W, "small.x": X}, tmp_path / "model.safetensors")
    ctl(daemon, "load", tmp_path / "model.safetensors")
    (entry,) = json.loads(ctl(daemon, "ls", "big", "--json").stdout)
    assert (entry["name"], entry["dtype"], entry["shape"]) == ("big.w", "bf16", [2, 24, 64])
    assert_rows_near(call("gemv", {"x": X}, "w=@big.w")[0]["out"], PRODUCT, BF16_LIMIT)
    assert "absent" in ctl(daemon, "rm", "big.w", "absent", status=1).stderr
    assert "big.w" in ctl(daemon, "ls").stdout
    ctl(daemon, "rm", "big.w")
    listing = ctl(daemon, "ls").stdout
    assert "big.w" not in listing and "small.x" in listing


def test_stats_count_the_calls(daemon, call):
    call("gemv", {"w": W, "x": X})
    stats = json.loads(ctl(daemon, "stats", "--json").stdout)
    assert stats["engine_pid"] == daemon.stats()["engine_pid"]
    assert stats["ops"]["gemv"]["calls"] == 1
    assert "gemv" in ctl(daemon, "stats").stdout


def run_alone(*words, **env):
    clean = {name: value for name, value in os.environ.items() if name != "DECODED_URL"}
    command = [program(words[0]), *words[1:]]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=5 * PATIENCE_S, env=clean | env
    )


def test_with_no_urls_the_daemon_and_its_clients_find_each_other(tmp_path_factory):
    home = {"XDG_RUNTIME_DIR": str(tmp_path_factory.mktemp("run"))}
    command = [program("decoded"), "--backend", BACKEND]
    with subprocess.Popen(command, env=os.environ | home) as process:
        try:
            eventually(Path(home["XDG_RUNTIME_DIR"], "decoded/decoded.sock.stats").exists)
            assert run_alone("example_gemv", **home).stdout == (
                "call: 8 16 24 32\nstep: 16 32 48 64\n"
            )
            stats = json.loads(run_alone("decodectl", "stats", "--json", **home).stdout)
            assert stats["ops"]["nvfp4_gemv"]["calls"] == 2
            assert run_alone("example_step", **home).stdout == "16 16 16 0\n"
        finally:
            process.terminate()
    assert process.returncode == 0


def test_an_absent_daemon_is_named(tmp_path):
    done = run_alone("decodectl", "--url", f"ipc://{tmp_path}/none", "ls")
    assert done.returncode == 1 and f"{tmp_path}/none" in done.stderr


def test_the_demo_checks_three_ops_and_cleans_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    done = run_alone("decodectl", "demo", "--backend", BACKEND, TMPDIR=str(folder))
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^(\w+) .* ok$", done.stdout, re.M) == [
        "mla_decode",
        "nvfp4_gemv",
        "gdn_decode",
    ]
    assert not list(folder.iterdir())


def test_bench_measures_its_rows_and_a_users_load(daemon):
    brief = ["bench", "--json", "--seconds", 0.05]
    rows = json.loads(ctl(daemon, *brief, "nng", "doorbell", "layers", "merged8").stdout)
    assert [row["name"] for row in rows] == [
        "serve/nng",
        "serve/doorbell",
        "serve/layers",
        "serve/merged8",
    ]
    load = "--op gdn_decode --shape 1 --path call --clients 2 --depth 3".split()
    rows += json.loads(ctl(daemon, *brief, *load).stdout)
    assert all(0 < row["p50_us"] <= row["p99_us"] and row["calls_per_s"] > 0 for row in rows)
    assert "no row matches" in ctl(daemon, "bench", "sprint", status=1).stderr


def test_bench_times_a_model_beside_its_floor_and_leaves_nothing(daemon):
    words = ["bench", "--json", "--profile", "--seconds", 0.01, "model/tiny/*"]
    rows = {row["name"].split("/")[-1]: row for row in json.loads(ctl(daemon, *words).stdout)}
    assert len(rows) == 10 and all(row["us"] > 0 for row in rows.values())
    for name in ["b1", "b8", "b32", "prefill", "b1_32k", "b8_processes", "b1_tcp"]:
        ops = {each["op"]: each for each in rows[name]["profile"]}
        assert rows[name]["floor_us"] > 0 and ops["experts"]["calls"] == 2
        assert sum(each["bytes"] for each in rows[name]["profile"]) == rows[name]["bytes"]
    assert rows["b1"]["experts"] == 3 < rows["b8"]["experts"] <= 17  # two routed and a shared one
    cache_bytes = rows["b1_32k"]["bytes"] - rows["b1"]["bytes"]
    assert 400 * 256 < cache_bytes < 700 * 256  # about 500 more tokens of 256 bytes
    assert "bench" not in ctl(daemon, "model", "ls").stdout
    assert "needs rows of a model" in ctl(daemon, "bench", "--profile", status=1).stderr


@pytest.mark.skipif(BACKEND != "cpu", reason="a GPU would run it")
def test_bench_skips_a_model_that_does_not_suit_the_back_end(daemon):
    done = ctl(daemon, "bench", "--json", "model/glm*/b1")
    assert json.loads(done.stdout) == [] and "skipped model/glm-4.7-flash" in done.stderr


def test_bench_moves_bytes_in_bulk_and_leaves_nothing_behind(daemon):
    rows = json.loads(ctl(daemon, "bench", "--json", "--seconds", 0.001, "bulk_[wl]*").stdout)
    assert [row["name"] for row in rows] == ["serve/bulk_write", "serve/bulk_load"]
    assert all(row["gb_per_s"] > 0 for row in rows) and daemon.stats()["memory"]["names"] == 0
