"""Which chips a build compiles for, and what it says of a toolkit that is too old."""

import os
import subprocess

import pytest
from test_installed import CHECKOUT

EVERY = "80;86;89;90;100;120"


def program(folder, name, output):
    (folder / name).write_text(f"#!/bin/sh\nprintf '{output}'\n")
    (folder / name).chmod(0o755)


def cmake(folder, *words):
    env = {"PATH": f"{folder}:{os.environ['PATH']}"}
    done = subprocess.run(["cmake", *words], env=env, capture_output=True, text=True, timeout=120)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def choose(folder, wanted, cards="", version="13.0", pip=False):
    program(folder, "nvidia-smi", cards)
    (folder / "choose.cmake").write_text(
        f"""cmake_minimum_required(VERSION 3.22)
        include("{CHECKOUT}/cmake/Chips.cmake")
        choose_cuda_targets({wanted} {version} chosen)
        message("<${{chosen}}>")"""
    )
    return cmake(folder, f"-DSKBUILD={int(pip)}", "-P", folder / "choose.cmake")


@pytest.mark.parametrize(
    "wanted, cards, pip, chosen",
    [
        ("local", r"8.9\n", False, "89"),
        ("local", r"8.9\n", True, "89"),
        ("local", r"12.0\n7.5\n8.0\n12.0\n", False, "80;120"),
        ("local", r"7.5\n", False, "90"),
        ("local", r"No devices were found\n", False, "90"),
        ("local", "", True, EVERY),
        ("all", r"8.9\n", False, EVERY),
        ("86,80:90", r"8.9\n", False, "86;80:90"),
    ],
)
def test_the_targets_follow_the_cards(tmp_path, wanted, cards, pip, chosen):
    assert f"<{chosen}>" in choose(tmp_path, wanted, cards, pip=pip)[1]


def test_a_wrong_target_is_named(tmp_path):
    status, said = choose(tmp_path, "86,sm_89")
    assert status and "has 'sm_89': use local, all, or some of 80|86" in said


def test_blackwell_is_left_out_by_a_toolkit_that_lacks_it(tmp_path):
    status, said = choose(tmp_path, "all", version="12.6")
    assert status == 0 and "<80;86;89;90>" in said and "sm_120 needs CUDA 12.8 or later" in said


def test_an_old_toolkit_is_named_and_the_rest_is_built(tmp_path):
    program(tmp_path, "nvcc", r"Cuda compilation tools, release 12.4, V12.4.131\n")
    status, said = cmake(tmp_path, "-G", "Ninja", "-S", CHECKOUT, "-B", tmp_path / "build")
    assert status == 0, said
    assert "nvcc is of CUDA 12.4, and the CUDA back end needs 12.6 or later" in said
    rules = (tmp_path / "build/build.ninja").read_text()
    assert "build decoded:" in rules and "decoded_cuda" not in rules
