"""The Debian package and `cmake --install`, used from outside the checkout.

The package is unpacked into a folder and not installed, so the machine stays as it was.
"""

import contextlib
import gzip
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("DECODED_BUILD", CHECKOUT / "build"))
# pkg-config's name, CMake's name, the header and an example that prints what it computed.
LIBRARIES = {
    "decoded": ("decoded::client", "decoded.h", "gemv.c"),
    "decoded-kernels": ("decoded::kernels", "kernels.h", "in_process.c"),
}
EXAMPLE_RESULT = "8 16 24 32\n"


def run(*words, cwd="/", **variables):
    environment = {"PATH": os.environ["PATH"], **{k: str(v) for k, v in variables.items()}}
    done = subprocess.run(
        words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, f"{words}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def assert_tokens(demo):
    """The demo's four clients each got tokens of their own from a model."""
    lines = re.findall(r"^client \d:((?: +\d+){10}) \.\.\.$", demo, re.MULTILINE)
    assert len(set(lines)) == 4 and "256 tokens in" in demo, demo


def find(prefix, name):
    (path,) = prefix.rglob(name)
    return path


def binaries(prefix):
    libraries = [path for path in prefix.rglob("*.so*") if not path.is_symlink()]
    return [*(prefix / "bin").iterdir(), *libraries]


@pytest.fixture(scope="module")
def deb(tmp_path_factory):
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("this machine has no dpkg-dev")
    folder = tmp_path_factory.mktemp("deb")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    (package,) = folder.glob("*.deb")
    return package


@pytest.fixture(scope="module")
def unpacked(deb):
    run("dpkg-deb", "--extract", deb, deb.parent / "root")
    return deb.parent / "root/usr"


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "second")


@contextlib.contextmanager
def daemon(prefix, folder):
    socket = folder / "socket"
    words = [prefix / "bin/decoded", "--backend", "cpu", "--listen", f"ipc://{socket}"]
    with subprocess.Popen(words, cwd="/", env={}) as process:
        try:
            deadline = time.monotonic() + 60
            while not socket.exists():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            yield f"ipc://{socket}"
        finally:
            process.terminate()


def test_the_package_brings_the_service_and_its_user(deb, unpacked, tmp_path):
    for name in "decoded@.service", "decoded-http@.service", "decoded-mps.service":
        assert (unpacked / "lib/systemd/system" / name).is_file()
    assert {path.name for path in (unpacked / "share/decoded").iterdir()} >= {
        "decoded.env",
        "alerts.yml",
    }
    assert "systemd-sysusers decoded.conf" in run("dpkg-deb", "--info", deb, "postinst")
    if not shutil.which("systemd-sysusers") or os.geteuid() != 0:
        pytest.skip("making the user takes systemd and root")
    (tmp_path / "etc").mkdir()
    run("systemd-sysusers", "--root", tmp_path, unpacked / "lib/sysusers.d/decoded.conf")
    assert re.search(r"^render:.*:decoded$", (tmp_path / "etc/group").read_text(), re.M)


@pytest.mark.parametrize("way", ["unpacked", "moved"])
def test_the_demo_runs_and_generates_tokens(way, request):
    prefix = request.getfixturevalue(way)
    output = run(prefix / "bin/decodectl", "demo")
    assert all(op in output for op in ("mla_decode", "nvfp4_gemv", "gdn_decode"))
    assert_tokens(output)
    assert str(prefix) in run("ldd", prefix / "bin/decodectl")


def test_nng_is_linked_in_and_hidden(unpacked):
    """So neither the system's nng nor a program's own can undo proto/nng/mend.c, or feel it."""
    for path in binaries(unpacked):
        assert "libnng" not in run("readelf", "--dynamic", path)
        assert not re.search(r"nn[gi]_|sendmsg", run("nm", "--dynamic", "--defined-only", path))


def test_nothing_points_into_the_checkout(unpacked):
    texts = [run("readelf", "--dynamic", path) for path in binaries(unpacked)]
    texts += [path.read_text() for kind in ("*.pc", "*.cmake") for path in unpacked.rglob(kind)]
    assert not [text for text in texts if str(CHECKOUT) in text or str(BUILD) in text]


def test_the_daemon_finds_the_cuda_back_end(unpacked, tmp_path):
    if not (BUILD / "lib/libdecoded_cuda.so").exists():
        pytest.skip("built without CUDA")
    words = [unpacked / "bin/decoded", "--backend", "cuda", "--listen", f"ipc://{tmp_path}/socket"]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "LD_DEBUG": "files"}
    log = subprocess.run(words, env=hidden, capture_output=True, text=True, timeout=60).stderr
    assert re.search(rf"calling init: {unpacked}/\S*/libdecoded_cuda\.so", log)


def test_the_package_depends_on_every_library_that_it_needs(deb, unpacked):
    depends = set(re.findall(r"(?:^|[,|] )([^ ,\n]+)", run("dpkg-deb", "--field", deb, "Depends")))
    tables = "".join(run("readelf", "--dynamic", path) for path in binaries(unpacked))
    needed = set(re.findall(r"NEEDED.*\[(.*)\]", tables))
    needed -= {path.name for path in unpacked.rglob("*.so*")}
    supplied = {Path(line).name for line in run("dpkg-query", "--listfiles", *depends).split()}
    assert "libuv.so.1" in needed
    assert needed <= supplied


@pytest.mark.parametrize("module", LIBRARIES)
def test_a_library_exports_its_header_and_no_more(unpacked, module):
    library = find(unpacked, f"lib{module.replace('-', '_')}.so")
    assert f"[{library.name}.0]" in run("readelf", "--dynamic", library)
    symbols = re.findall(r" [^A] (\S+)", run("nm", "--dynamic", "--defined-only", library))
    assert all("@@DECODED_" in symbol for symbol in symbols)
    every = (unpacked / "include/decoded").iterdir()
    headers = [each for each in every if (each.name == "kernels.h") == ("kernels" in module)]
    source = run("cc", "-E", "-P", f"-I{unpacked}/include", *headers)
    declared = set(re.findall(r"^(?!static|typedef)\w[\w *]*\b(dcd_\w+)\(", source, re.MULTILINE))
    assert {symbol.split("@")[0] for symbol in symbols} == declared


def test_each_header_stands_alone_in_c_and_cpp(unpacked):
    headers = list((unpacked / "include/decoded").iterdir())
    assert len(headers) > len(LIBRARIES)
    flags = ["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{unpacked}/include"]
    run("cc", "-x", "c", "-std=c11", *flags, *headers)
    run("c++", "-x", "c++", "-std=c++11", *flags, *headers)


@pytest.mark.parametrize("module", LIBRARIES)
def test_a_program_builds_with_pkg_config(unpacked, module, tmp_path):
    folder = find(unpacked, f"{module}.pc").parent
    flags = run("pkg-config", "--cflags", "--libs", module, PKG_CONFIG_LIBDIR=folder).split()
    run("cc", find(unpacked, LIBRARIES[module][2]), *flags, "-o", tmp_path / "example")
    with daemon(unpacked, tmp_path) as url:
        output = run(tmp_path / "example", DECODED_URL=url, LD_LIBRARY_PATH=folder.parent)
    assert EXAMPLE_RESULT in output


def test_programs_build_with_cmake(moved, tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.16)", "project(user C)"]
    lines += ["find_package(decoded 0.1 REQUIRED)"]
    for module, (target, _, example) in LIBRARIES.items():
        lines += [f"add_executable(use-{module} {find(moved, example)})"]
        lines += [f"target_link_libraries(use-{module} {target})"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    run("cmake", "-G", "Ninja", ".", f"-DCMAKE_PREFIX_PATH={moved}", cwd=tmp_path)
    run("cmake", "--build", tmp_path)
    with daemon(moved, tmp_path) as url:
        for module in LIBRARIES:
            assert EXAMPLE_RESULT in run(tmp_path / f"use-{module}", DECODED_URL=url)


@pytest.mark.parametrize("program", ["decoded", "decodectl"])
def test_the_man_page_has_all_of_the_help(unpacked, program):
    source = gzip.decompress(find(unpacked, f"{program}.1.gz").read_bytes()).decode()
    words = ["groff", "-man", "-Tascii", "-P-cbou", "-rHY=0", "-rLL=200n", "-ww"]
    page = subprocess.run(words, input=source, capture_output=True, text=True, check=True)
    assert page.stderr == ""
    text = run(unpacked / "bin" / program, "--help")
    for command in re.findall(r"^  ([a-z]+)  ", text, re.MULTILINE):
        text += run(unpacked / "bin" / program, command, "--help")
    shown = " ".join(page.stdout.split())
    lines = [re.sub(r"^[Uu]sage: |:$", "", line) for line in text.splitlines()]
    assert not [line for line in lines if " ".join(line.split()) not in shown]
