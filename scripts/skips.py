"""Fails if a test was skipped that this machine could have run.

usage: skips.py BUILD_FOLDER JUNIT_FILE
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def excuses(build: Path) -> dict[str, bool]:
    """Patterns of "TEST: REASON", and whether each holds here. Any other skip is a failure."""
    has_cuda = (build / "lib/libdecoded_cuda.so").exists()
    runs_cuda = has_cuda and Path("/dev/nvidiactl").exists()
    runs_hip = (build / "lib/libdecoded_hip.so").exists() and Path("/dev/kfd").exists()
    return {
        r"^\S+\.cuda\b|needs PyTorch and an NVIDIA GPU": not runs_cuda,
        r"^sanitizer\.cuda": not shutil.which("compute-sanitizer"),
        r"^\S+\.hip\b": not runs_hip,
        "no CUDA back end|built without CUDA": not has_cuda,
        "as DECODED_TEST_BACKEND": "DECODED_TEST_BACKEND" not in os.environ,
        "mmap cannot map a GPU's memory": "DECODED_TEST_BACKEND" in os.environ,
        r"run \./dev test hip": not (build / "emulated").exists(),
        "built with a sanitizer": build.name != "build",
        "only root can|takes systemd and root": os.geteuid() != 0,
        "takes systemd and root|systemd-analyze is not": not shutil.which("systemctl"),
        "no dpkg-dev|prom(tool|etheus) is not installed": not shutil.which("apt-get"),
        # These tests look for themselves, at what nobody can install.
        "has an AMD GPU|ROCm 6 cannot|may not make a PID namespace|needs Linux": True,
        "this is no git checkout|history lacks": True,
        "outside answers|beside the project|needs to download the model": True,
    }


def skipped(report: Path) -> Iterator[str]:
    for case in ElementTree.parse(report).iter("testcase"):
        for skip in case.iter("skipped"):
            yield f"{case.get('name')}: {skip.get('message')} {skip.text or ''}"


def main() -> int:
    valid = [pattern for pattern, holds in excuses(Path(sys.argv[1])).items() if holds]
    unexcused = [
        skip for skip in skipped(Path(sys.argv[2])) if not any(re.search(p, skip) for p in valid)
    ]
    for skip in unexcused:
        print(f"skipped, though this machine could run it (see scripts/skips.py): {skip}")
    return int(bool(unexcused))


if __name__ == "__main__":
    sys.exit(main())
