"""The benchmark's programs on the CPU back end. No figure is held to a value here."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("DECODED_BUILD", HERE / "../../build"))
LIBRARY = BUILD / "lib/libdecoded_bench.so"
ROW = "gemv/w4a16/4096x2048x1/n1"

# Gives back what our own kernel left in the checked set, after `spoil` has had it.
ECHO_ADAPTER = """
import ctypes
NAME = "Echo"
def kernels(row):
    size = row.tensor("out").shape[-1] * 2
    answer = ctypes.string_at(row.tensor("out", row.sets - 1).address, size)
    answer = {spoil}
    yield lambda i: ctypes.memmove(row.tensor({target!r}, i).address, answer, len(answer))
"""


def sanitized():
    return LIBRARY.exists() and b"san_init" in LIBRARY.read_bytes()


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)


def bench(*arguments):
    return run(BUILD / "bin/decoded-bench", "--backend", "cpu", *arguments)


def beside_echo(folder, spoil="answer", target="out"):
    adapter = folder / "echo.py"
    adapter.write_text(ECHO_ADAPTER.format(spoil=spoil, target=target))
    options = ["--backend", "cpu", "--library", LIBRARY, "--rows", ROW]
    done = run(sys.executable, HERE / "peers.py", adapter, *options)
    (row,) = json.loads(done.stdout)
    return done.returncode, row


def test_a_row_has_its_figures_and_its_target():
    done = bench("--json", "gdn/f32/t1/b1")
    (row,) = json.loads(done.stdout)
    assert (done.returncode, row["name"]) == (0, "gdn/f32/t1/b1")
    assert row["us"] > 0
    assert 0 < row["error"] < 5e-3
    assert row["target_us"] == pytest.approx(1.05 * row["floor_us"] + 3, rel=1e-3)


def test_a_sweep_follows_its_seed_and_lists_the_worst_first():
    names = bench("--list", "--sweep", "400").stdout.split()
    assert {name.split("/")[0] for name in names} == {"mla", "gqa", "gemv", "experts", "gdn"}
    assert bench("--list", "--sweep", "9").stdout.split() == names[:9]
    assert bench("--list", "--sweep", "9", "--seed", "2").stdout.split() != names[:9]
    done = bench("--json", "--sweep", "400", "gqa/*/[1-4]x[1-3]??")
    ratios = [row["us"] / row["target_us"] for row in json.loads(done.stdout)]
    assert len(ratios) > 2
    assert ratios == pytest.approx(sorted(ratios, reverse=True), rel=1e-3)
    assert bench("--sweep", "many").returncode == 2


def test_patterns():
    assert bench("--list", ROW).stdout.split() == [ROW]
    assert bench("--list", "mla/*/ragged", "moe").stdout.split() == ["mla/fp8/ragged", "gemv/moe"]
    done = bench("nothing")
    assert done.returncode == 2
    assert "no row matches 'nothing'" in done.stderr


@pytest.mark.skipif(sanitized(), reason="Python cannot load a library built with a sanitizer")
class TestPeers:
    def test_a_right_answer_is_timed(self, tmp_path):
        status, row = beside_echo(tmp_path)
        assert status == 0
        assert row["peers"]["Echo"]["us"] > 0
        assert row["peers"]["Echo"]["error"] == row["error"]

    @pytest.mark.parametrize(
        ("fault", "cause"),
        [
            ({"spoil": "answer[2:] + answer[:2]"}, "wrong result: in a sample"),
            ({"spoil": "answer[:-2]"}, "wrong result: element 4095"),
            ({"target": "bias"}, "the row has no bias"),
        ],
    )
    def test_a_fault_fails_that_peer_alone(self, tmp_path, fault, cause):
        status, row = beside_echo(tmp_path, **fault)
        assert status == 1
        assert row["us"] > 0
        assert row["peers"]["Echo"]["us"] is None
        assert cause in row["peers"]["Echo"]["failure"]


def report(folder, row):
    page = folder / "page.md"
    page.write_text("<!-- mla -->\nkept\n<!-- /mla -->\n<!-- gdn -->\nstale\n<!-- /gdn -->\n")
    results = folder / "results.json"
    common = {"name": "gdn/f32/t1/b1", "floor_us": 4, "target_us": 5, "device": "Card"}
    results.write_text(json.dumps([common | row]))
    return run(sys.executable, HERE / "report.py", results, "--page", page), page.read_text()


def test_the_report_rewrites_only_the_measured_family(tmp_path):
    done, page = report(tmp_path, {"us": 6, "peers": {"A & B": {"us": 12}}})
    assert done.returncode == 0
    assert "kept" in page
    assert "stale" not in page
    assert "| `gdn/f32/t1/b1` | **6.00** | 4.00 | 1.50 | A & B, 12.0 | 2.00 |" in page
    assert "A & B" in ElementTree.parse(tmp_path / "charts/gdn.svg").getroot().itertext()


def test_the_report_refuses_a_failed_row(tmp_path):
    done, page = report(tmp_path, {"us": None, "failure": "wrong result"})
    assert done.returncode == 1
    assert "gdn/f32/t1/b1 has no time for decoded: wrong result" in done.stderr
    assert "stale" in page


def test_the_report_merges_a_peers_file_and_says_where_we_lose(tmp_path):
    page, ours, theirs = (tmp_path / name for name in ("page.md", "ours.json", "theirs.json"))
    page.write_text("<!-- model -->\n<!-- /model -->\n")
    ours.write_text('[{"name": "model/m/b1", "us": 2000, "floor_us": 500, "device": "Card"}]')
    theirs.write_text('[{"name": "model/m/b1", "peers": {"P": {"us": 1000}}}]')
    assert run(sys.executable, HERE / "report.py", ours, theirs, "--page", page).returncode == 0
    assert "| **2,000** | 500.0 | 4.00 | P, 1,000 | 0.50, slower |" in page.read_text()
    labels = set(ElementTree.parse(tmp_path / "charts/model.svg").getroot().itertext())
    assert {"500 decoded", "1000 P", "2000 floor"} <= labels


def test_the_report_lists_a_row_that_has_no_floor(tmp_path):
    page, results = tmp_path / "page.md", tmp_path / "results.json"
    page.write_text("<!-- model -->\n<!-- /model -->\n")
    results.write_text('[{"name": "model/m/b8_in_turn", "us": 9000, "device": "Card"}]')
    assert run(sys.executable, HERE / "report.py", results, "--page", page).returncode == 0
    assert "| `model/m/b8_in_turn` | **9,000** |  |  |" in page.read_text()
