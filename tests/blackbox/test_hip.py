"""The daemon on the HIP back end: without a GPU on the real runtime, and else in the emulator."""

import os

import numpy as np
import pytest
from harness import BUILD, Client, Refused, inline, run_daemon
from workloads import Counter

EMULATED = BUILD / "emulated" / "bin" / "decoded"

pytestmark = [
    pytest.mark.hip,
    pytest.mark.skipif(not EMULATED.exists(), reason="run ./dev test hip"),
]


@pytest.fixture
def start_emulated(start_daemon):
    def start(backend="hip", wait=True, **settings):
        env = {f"EMULATED_{name.upper()}": value for name, value in settings.items()}
        env["LD_LIBRARY_PATH"] = str(BUILD / "emulated" / "lib")
        return start_daemon("--backend", backend, executable=EMULATED, env=env, wait=wait)

    return start


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="this machine has an AMD GPU")
def test_without_a_gpu_hip_is_refused_and_auto_moves_on(start_daemon, tmp_path_factory):
    refused = run_daemon("--backend", "hip", "--listen", f"ipc://{tmp_path_factory.mktemp('d')}/s")
    assert refused.returncode == 1 and "no AMD GPU: there is no /dev/kfd" in refused.stderr
    assert start_daemon("--backend", "auto").stats()["backend"] == "cpu"


@pytest.mark.parametrize(
    "backend, settings, words",
    [
        ("hip", {"chip": "gfx90a"}, "is gfx90a and this build has kernels for: gfx942"),
        ("auto", {"rocm": "6.4.43483"}, "needs that of ROCm 6.4.2 or later"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_daemon(start_emulated, backend, settings, words):
    daemon = start_emulated(backend, wait=False, **settings)
    assert daemon.process.wait(60) == 1 and words in daemon.log()


@pytest.mark.parametrize("chip, rocm", [("gfx942", "6.4.43484"), ("gfx950", "7.1")])
def test_auto_takes_the_gpu_and_its_buffers_outlive_an_engine(start_emulated, chip, rocm):
    daemon = start_emulated("auto", chip=chip, rocm=rocm)
    with Client(daemon.url) as client:
        device = client.hello["device"]
        assert (client.hello["backend"], device["arch"], device["lacks"]) == ("hip", chip, [])
        assert device["uuid"] == "GPU-0123456789abcdef"
        counter = Counter(client)
        step = client.ask("prepare", calls=counter.calls)["step"]
        client.ask("run", step=step)
        daemon.kill_engine()
        client.ask("run", step=step)
        assert counter.read() == 2


def test_what_the_driver_lacks_is_in_the_hello_and_refused_by_name(start_emulated):
    with Client(start_emulated(driver="old").url) as client:
        assert client.hello["device"]["lacks"] == ["device_buffers"]
        with pytest.raises(Refused, match="unsupported: .*device memory as a descriptor"):
            client.ask("alloc", size=4096)
        values = np.arange(8, dtype="f4").reshape(1, 8)
        dst = client.put(0 * values, "host")
        client.ask("calls", calls=[{"op": "copy", "tensors": {"src": inline(values), "dst": dst}}])
        assert (client.get(dst) == values).all()


def attend(client, q, kv, dtype="e4m3", **options):
    """The bits of mla_decode's output, for a batch that shares one page of e4m3 codes."""
    batch, heads, _ = q.shape
    tensors = {
        "q": client.put(q),
        "kv": {**client.put(kv), "dtype": dtype},
        "kv_scale": client.put(np.full(1, 0.01, "f4")),
        "block_table": client.put(np.zeros((batch, 1), "i4")),
        "kv_lens": client.put(np.full(batch, kv.shape[1], "i4")),
        "out": client.put(np.zeros((batch, heads, 512), "f2")),
    }
    options["sm_scale"] = 1 / 24
    client.ask("calls", calls=[{"op": "mla_decode", "tensors": tensors, "options": options}])
    return client.get(tensors["out"])


def problem(batch):
    random = np.random.default_rng(batch)
    kv = random.integers(0, 0x7F, (1, 5, 576), "u1") | random.integers(0, 2, 576, "u1") << 7
    return random.normal(size=(batch, 16, 576)).astype("f2"), kv


@pytest.mark.parametrize("batch, chosen", [(63, "never"), (64, "always")])
def test_q_fp8_auto_quantises_large_batches(start_emulated, batch, chosen):
    with Client(start_emulated().url) as client:
        modes = ["auto", "never", "always"]
        bits = {mode: attend(client, *problem(batch), q_fp8=mode).tobytes() for mode in modes}
    assert bits["auto"] == bits[chosen] and bits["never"] != bits["always"]


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize("q_fp8", ["never", "always"])
def test_bytes_are_ocp_e4m3_on_both_chips(start_emulated, chip, q_fp8):
    """These are the codes that gfx942's own format reads otherwise."""
    q, kv = problem(1)
    with Client(start_emulated(chip=chip).url) as client:

        def with_code(code):
            kv[0, 3, 77] = code
            return attend(client, q, kv, q_fp8=q_fp8)

        assert (with_code(0x80) == with_code(0x00)).all()
        assert np.isnan(with_code(0x7F)).all() and np.isnan(with_code(0xFF)).all()


def test_gfx942_refuses_fp8_that_is_typed_as_bytes(start_emulated):
    """Its frameworks keep e4m3fnuz that way, which would be read as twice its value."""
    q, kv = problem(1)
    with Client(start_emulated(chip="gfx950").url) as client:
        assert (attend(client, q, kv, dtype="u8") == attend(client, q, kv)).all()
    with Client(start_emulated(chip="gfx942").url) as client:
        with pytest.raises(Refused, match="bad_argument: .*e4m3fnuz"):
            attend(client, q, kv, dtype="u8")
        tensors = {"rows": client.put(q[0, :1]), "slots": client.put(np.zeros(1, "i4"))}
        tensors |= {"kv": client.put(kv), "kv_scale": client.put(np.ones(1, "f4"))}
        with pytest.raises(Refused, match="bad_argument: .*e4m3fnuz"):
            client.ask("call", op="mla_append", tensors=tensors)
