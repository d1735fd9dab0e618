"""Make a folder that runs the programs, tests and benchmarks on a machine with no packages.

Usage: bundle.py BUILD_FOLDER BUNDLE_FOLDER

The other machine needs a C library no older than this one's, a GPU driver if it has a GPU, and, for
the black-box tests, Python 3.12 with numpy, msgpack and pytest. Programs find their libraries by a
relative run path, so the folder can be moved.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PATCHELF = Path(sys.executable).with_name("patchelf")
MOST_MIB = 40
PYTHON_VERSION = "3.12"
PYTHON_PACKAGES = ["pynng", "cffi", "pycparser", "sniffio", "safetensors", "ml_dtypes"]
# These must match the other machine's loader or driver.
SYSTEM_LIBRARY = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cuda|nvidia-.*)\.so")


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def needed_libraries(binary: Path) -> list[Path]:
    paths = [Path(found) for found in re.findall(r"=> (/.*) \(0x", run("ldd", binary))]
    if any(path.name.startswith("libamdhip64") for path in paths):
        return []  # all that the HIP libraries need is ROCm's, which must be the other machine's
    return [path for path in paths if not SYSTEM_LIBRARY.match(path.name)]


def add_binary(source: Path, folder: Path) -> None:
    target = folder / source.name
    if target.exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    run("strip", "--strip-unneeded", "-o", target, source)
    rocm = ":/opt/rocm/lib" if source.name.endswith("_hip.so") else ""
    run(PATCHELF, "--set-rpath", "$ORIGIN/../lib" + rocm, target)


def add_binaries(build: Path, bundle: Path) -> None:
    for name in ("bin", "lib"):
        for path in sorted((build / name).glob("*")):
            if path.is_file() and is_elf(path):
                add_binary(path, bundle / name)
                for library in needed_libraries(path):
                    add_binary(library, bundle / "lib")


def add_test_list(build: Path, bundle: Path) -> None:
    """Write ctest's tests as lines of a name and a command to run in the bundle."""
    lines = []
    for test in json.loads(run("ctest", "--test-dir", build, "--show-only=json-v1"))["tests"]:
        properties = {entry["name"]: entry["value"] for entry in test.get("properties", [])}
        words = [*properties.get("ENVIRONMENT", []), *test["command"]]
        moved = [word.replace(str(build), ".").replace(str(ROOT), ".") for word in words]
        lines.append(f"{test['name']} env {shlex.join(moved)}\n")
    (bundle / "tests" / "programs.txt").write_text("".join(lines))


def describe_sources() -> str:
    """What a run's results belong to. A tree's id, unlike a commit's, survives a rebase."""
    if not (ROOT / ".git").exists():
        return "sources from outside git"
    git = ["git", "-C", str(ROOT)]
    commit, tree = (run(*git, "rev-parse", "--short=12", x).strip() for x in ("@", "@^{tree}"))
    changed = ", with uncommitted changes" if run(*git, "status", "--porcelain") else ""
    return f"commit {commit}, tree {tree}{changed}"


def add_python_packages(bundle: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pip += ["--no-deps", "--no-compile", "--only-binary=:all:", "--python-version", PYTHON_VERSION]
    pip += ["--constraint", str(ROOT / "scripts" / "requirements.txt")]
    run(*pip, "--target", bundle / "python", *PYTHON_PACKAGES)


def main(build: Path, bundle: Path) -> None:
    shutil.rmtree(bundle, ignore_errors=True)
    add_binaries(build, bundle)
    unused = shutil.ignore_patterns("__pycache__", "CMakeLists.txt", "*.[ch]", "*.cu", "*.cuh")
    shutil.copytree(ROOT / "tests", bundle / "tests", ignore=unused)
    shutil.copytree(ROOT / "client/python", bundle / "client/python", ignore=unused)
    shutil.copytree(ROOT / "docs", bundle / "docs")
    for name in "README.md", "pyproject.toml":
        shutil.copy(ROOT / name, bundle)
    shutil.copy(ROOT / "scripts" / "run-tests", bundle)
    (bundle / "SOURCES").write_text(describe_sources() + "\n")
    add_test_list(build, bundle)
    add_python_packages(bundle)

    mib = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file()) / 2**20
    if mib >= MOST_MIB:
        sys.exit(f"{bundle} has {mib:.1f} MiB and must stay under {MOST_MIB}")
    print(f"{bundle}: {mib:.1f} MiB. Copy it anywhere and start its run-tests.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
