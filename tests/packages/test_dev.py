"""What `./dev demo` prints, and a bundle in a place where it was not made."""

import re
import subprocess
import sys

import pytest
from test_installed import BUILD, CHECKOUT, binaries, run

# The C library, and the compiler's own.
SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    made = tmp_path_factory.mktemp("bundle") / "made"
    command = [sys.executable, CHECKOUT / "scripts/bundle.py", BUILD, made]
    subprocess.run(command, check=True, timeout=600)  # pip needs this machine's settings
    return made.rename(made.with_name("moved away"))


def run_tests(bundle, pattern):
    command = [bundle / "run-tests", pattern]
    done = subprocess.run(command, cwd="/", capture_output=True, text=True, timeout=600)
    verdicts = re.findall(r"^(passed|skipped|FAILED) +(\S+)", done.stdout, re.MULTILINE)
    return done, {name: verdict for verdict, name in verdicts}


def test_dev_demo_runs_the_three_ops():
    output = run(CHECKOUT / "dev", "demo", "--backend", "cpu")
    for op in ("mla_decode", "nvfp4_gemv", "gdn_decode"):
        assert re.search(rf"^{op}.* ok$", output, re.MULTILINE)


def test_a_bundle_needs_no_library_of_the_system_but_the_basics(bundle):
    own = [each for each in binaries(bundle) if each.parent.parent == bundle]
    text = "".join(run("ldd", each) for each in own if "hip" not in each.name)
    needed = set(re.findall(r"(\S+) => (.+)", text))
    assert any("jansson" in name for name, _ in needed)
    outside = {name for name, path in needed if not path.startswith(str(bundle))}
    assert all(SYSTEM.match(name) for name in outside), outside


def test_a_bundle_has_the_pages_whose_code_its_tests_run(bundle):
    for page in "README.md", "docs/python.md":
        assert (bundle / page).read_text() == (CHECKOUT / page).read_text()


def test_a_bundle_runs_its_tests_and_names_its_sources(bundle):
    done, verdicts = run_tests(bundle, r"^(formats|conformance\.cpu\.host)$")
    assert verdicts == {"formats": "passed", "conformance.cpu.host": "passed"}, done.stdout
    assert done.returncode == 0
    if (CHECKOUT / ".git").exists():
        assert run("git", "rev-parse", "--short=12", "HEAD", cwd=CHECKOUT).strip() in done.stdout


def test_without_a_gpu_its_tests_are_skipped_and_that_is_no_success(bundle, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done, verdicts = run_tests(bundle, "cuda")
    assert {"conformance.cuda.imported", "sanitizer.cuda", "pytest.cuda"} < verdicts.keys()
    assert set(verdicts.values()) == {"skipped"}, done.stdout
    assert done.returncode == 1
