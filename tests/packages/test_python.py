"""The wheel and `pip install git+file://...`, each in a new environment outside the checkout."""

import re
import subprocess
import sys

import pytest
from test_installed import BUILD, CHECKOUT, assert_tokens, run

# The C library, and the compiler's own.
SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z)\.so")


def install(folder, *what):
    """pip keeps this machine's settings, which say where packages come from."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, "--no-compile", *what], cwd="/", check=True, timeout=600)
    return folder


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(CHECKOUT / "scripts/wheel.sh", BUILD, folder)
    (wheel,) = folder.glob("decoded-*-py3-none-manylinux*.whl")
    return install(folder / "venv", wheel)


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """The last commit, without the GPU kernels, which take minutes and which the wheel has."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this is no git checkout")
    settings = [f"--config-settings=cmake.define.DECODED_{name}=OFF" for name in ("CUDA", "HIP")]
    return install(tmp_path_factory.mktemp("git"), *settings, f"git+file://{CHECKOUT}")


@pytest.fixture(params=["from_wheel", "from_git"])
def venv(request):
    return request.getfixturevalue(request.param)


def test_the_demo_runs_and_generates_tokens(venv):
    output = run(venv / "bin/python", "-m", "decoded", "demo", "--backend", "cpu")
    for row in ("mla_decode", "nvfp4_gemv", "gdn_decode", "From Python"):
        assert re.search(rf"^{row}.* ok$", output, re.MULTILINE)
    assert_tokens(output)


def test_the_programs_the_types_and_one_version_are_there(venv):
    script = (
        "import decoded, importlib.metadata as m; print(decoded.__version__, m.version('decoded'))"
    )
    version, packaged = run(venv / "bin/python", "-c", script).split()
    assert version == packaged
    for program in ("decoded", "decodectl"):
        assert run(venv / "bin" / program, "--version").split() == [program, version]
    assert list(venv.glob("lib/*/site-packages/decoded/py.typed"))
    assert not list(venv.glob("lib/*/site-packages/torch"))


def test_the_extra_chats_with_the_versions_that_pip_picks(from_wheel, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "tests/frontend")
    import toys

    folder = toys.write_weights(toys.write_folder(tmp_path / "toy"))
    script = (
        "import decoded, subprocess, sys\n"
        "with decoded.Daemon('--backend', 'cpu') as daemon:\n"
        "    subprocess.run([sys.executable, '-m', 'decoded', *sys.argv[1:], '--url', daemon.url])"
    )
    command = [from_wheel / "bin/python", "-c", script, "chat", folder, "--max-tokens", "4"]

    def chat():
        env = {"PATH": "/usr/bin:/bin"}
        return subprocess.run(command, input="Hi", capture_output=True, text=True, env=env).stderr

    assert "decoded[serve]" in chat()
    install(from_wheel, f"{next(from_wheel.parent.glob('*.whl'))}[serve]")
    assert "tokens/s" in chat()
    assert not list(from_wheel.glob("lib/*/site-packages/torch"))


def test_the_wheel_needs_no_library_of_the_system_but_the_basics(from_wheel):
    (native,) = from_wheel.glob("lib/*/site-packages/decoded/native")
    assert (native / "lib/libdecoded_cuda.so").exists() == (
        BUILD / "lib/libdecoded_cuda.so"
    ).exists()
    binaries = [*native.glob("bin/*"), *native.glob("lib/libdecoded[._]*")]
    text = "".join(run("ldd", each) for each in binaries if "hip" not in each.name)
    needed = dict(re.findall(r"(\S+) => (\S+)", text))
    assert any("jansson" in name for name in needed)
    outside = [name for name, path in needed.items() if not path.startswith(str(from_wheel))]
    assert all(SYSTEM.match(name) for name in outside), outside
