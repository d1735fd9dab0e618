"""The tests use a GPU where there is one. Those that need one carry the mark `cuda`."""

import socket

import pytest
from kits import KITS, has_cuda

import decoded


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not has_cuda():
        pytest.skip("needs PyTorch and an NVIDIA GPU")


def start_daemon(*flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        tcp_url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    daemon = decoded.Daemon("--listen", tcp_url, "--insecure", *flags)
    daemon.tcp_url = tcp_url
    return daemon


@pytest.fixture(scope="session")
def daemon():
    with start_daemon() as started:
        yield started
    assert started.process.returncode == 0


@pytest.fixture
def cpu_daemon(request):
    """One that the test may stop or fill. Its flags are the fixture's parameter."""
    with start_daemon("--backend", "cpu", *getattr(request, "param", ())) as started:
        yield started


def connect(daemon, request, url):
    name = f"{request.node.name[-40:]}-{id(request)}"
    with decoded.connect(url, name=name, stats_url=f"{daemon.url}.stats") as connected:

        def counters():
            connected._link.session.worker.call(lambda: None)  # the frees that finalisers left
            return next(each for each in connected.stats()["clients"] if each["name"] == name)

        connected.counters = counters
        yield connected


@pytest.fixture
def local(daemon, request):
    yield from connect(daemon, request, daemon.url)


@pytest.fixture
def remote(daemon, request):
    yield from connect(daemon, request, daemon.tcp_url)


@pytest.fixture(params=["local", "remote"])
def client(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["numpy", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
def kit(request):
    return KITS[request.param]()
