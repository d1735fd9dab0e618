"""A daemon of the released commit, reloaded into today's engine with all that it holds.

The release is built from git history, once, into `build/released` or the folder $DECODED_RELEASED.
Its keeper stays, so these tests also run today's engine under that keeper.
"""

import fcntl
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from checkpoints import K, Nvfp4, modelopt, write_single
from harness import BUILD, ROOT, Client, Refused, ctl, eventually, free_port, inline, tool
from ml_dtypes import bfloat16
from workloads import MIB, Counter, Doorbell, holdings, import_memfd, sealed_memfd

RELEASE = "064cb78"
OPTIONS = "-DDECODED_CUDA=OFF -DDECODED_HIP=OFF -DDECODED_TESTS=OFF -DCMAKE_BUILD_TYPE=Debug"


@pytest.fixture(scope="module")
def released():
    """The release's build folder."""
    git = [tool("git"), "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    folder = Path(os.environ.get("DECODED_RELEASED", ROOT / "build/released")) / RELEASE
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            sources = subprocess.check_output([*git, "archive", RELEASE])
            subprocess.run(["tar", "-xC", folder], input=sources, check=True)
            configure = [tool("cmake"), "-GNinja", "-B", "build", *OPTIONS.split()]
            for words in configure, ["ninja", "-C", "build", "decoded", "decodectl"]:
                subprocess.run(words, cwd=folder, check=True)
            (folder / "done").touch()
    return folder / "build"


@pytest.fixture
def start_released(start_daemon, released, tmp_path):
    """Starts the release by a link, which then moves to today's build."""

    def start(*flags):
        link = tmp_path / "current"
        link.symlink_to(released)
        daemon = start_daemon("--backend", "cpu", *flags, executable=link / "bin/decoded")
        link.unlink()
        link.symlink_to(BUILD)
        return daemon

    return start


def upgrade(daemon, how):
    if how == "reload":
        ctl(daemon, "restart")
    else:
        daemon.kill_engine(signal.SIGKILL)
    assert (BUILD / "bin/decoded").samefile(f"/proc/{daemon.stats()['engine_pid']}/exe")


def put_bf16(client, array):
    return {**client.put(array.astype(bfloat16).view("f2")), "dtype": "bf16"}


def calls_with_defaults(client, rng):
    """Calls that leave every option out, as their records then do."""

    def normal(*shape):
        return put_bf16(client, rng.standard_normal(shape))

    def ints(*values):
        return client.put(np.array(values, "i4"))

    indices = {
        "state_indices": ints([1]),
        "cu_seqlens": ints(0, 1),
        "num_accepted_tokens": ints(1),
    }
    first_state, state = (client.put(rng.standard_normal((2, 1, 128, 128), "f4")) for _ in "ab")
    gdn = {"mixed_qkv": normal(1, 384), "a": normal(1, 1), "b": normal(1, 1), "state": state}
    gdn |= {"a_log": client.put(np.zeros(1, "f4")), "dt_bias": normal(1), **indices}
    gdn |= {"output_gate": normal(1, 1, 128), "norm_weight": normal(128), "out": normal(1, 1, 128)}
    mla = {"q": normal(1, 16, 576), "kv": normal(1, 16, 576), "out": normal(1, 16, 512)}
    mla |= {"block_table": ints([0]), "kv_lens": ints(9)}
    gemv = {"w": {"name": "up"}, "x": normal(1, K), "out": normal(1, 1, 24)}
    calls = [("copy", {"src": first_state, "dst": state}), ("gdn_decode", gdn)]
    calls += [("mla_decode", mla), ("nvfp4_gemv", gemv)]
    return [{"op": op, "tensors": tensors} for op, tensors in calls]


def take_outputs(client, calls):
    """The calls' outputs, which are left zero."""
    found = []
    for out in (call["tensors"]["out"] for call in calls if "out" in call["tensors"]):
        found.append(client.get({**out, "dtype": "f16"}).view(bfloat16).astype("f8"))
        client.ask("write", buffer=out["buffer"], data=bytes(2 * found[-1].size))
    return found


@pytest.mark.parametrize("how", ["reload", "crash"])
def test_all_that_a_released_daemon_holds_reaches_todays_engine(start_released, tmp_path, how):
    rng = np.random.default_rng(3)
    layer, values = Nvfp4.draw(rng), np.arange(64, dtype="f4")
    checkpoint = write_single(tmp_path, {**modelopt("up", layer), "norm.weight": values})
    daemon = start_released("--load", checkpoint, "--metrics", "127.0.0.1:0")
    with Client(daemon.url) as client, Doorbell(client) as bell:
        pair = client.put(np.stack([values, values + 1]))
        second = {**pair, "shape": [64], "offset": values.nbytes}
        biased = {"b:w": client.put(np.ones((2, 16), "f2")), "b:bias": client.put(values[:2])}
        client.ask("publish", tensors={"second": second, **biased})
        client.ask("publish", tensors={"mappable": client.put(values)}, mappable=True)
        owned = [client.put(values, memory) for memory in ["device", "host", "weights"]]
        fd = sealed_memfd(2 * MIB)
        os.pwrite(fd, values.tobytes(), 0)
        owned.append({**owned[0], "buffer": import_memfd(client, fd, 2 * MIB)["buffer"]})
        os.close(fd)
        counter, calls = Counter(client), calls_with_defaults(client, rng)
        step = client.ask("prepare", calls=counter.calls + calls)["step"]
        assert bell.run(step) is None
        wanted, before = take_outputs(client, calls), holdings(daemon)
        names = client.ask("list")["names"]

        for turn in range(2):  # the second engine reads what the first has rewritten
            upgrade(daemon, how)
            client.redial()
            assert holdings(daemon) == before and daemon.get("/readyz")[0] == 200
            listed = client.ask("list")["names"]
            for old, new in zip(names, listed, strict=True):
                assert old.items() <= new.items()
            for run in lambda: bell.run(step), lambda: client.ask("run", step=step):
                run()
                for got, right in zip(take_outputs(client, calls), wanted, strict=True):
                    assert np.linalg.norm(got - right) < 0.01 * np.linalg.norm(right)
            assert counter.read() == 3 + 2 * turn
            assert all((client.get(tensor) == values).all() for tensor in owned)
            for name, right in ("norm.weight", 0), ("second", 1), ("mappable", 0):
                assert (
                    client.get(client.ask("lookup", name=name)["tensor"]) == values + right
                ).all()
            tensors = {"w": {"name": "b"}, "x": inline(np.ones((1, 16), "f2"))}
            out = client.ask("call", op="gemv", tensors=tensors)["outputs"]["out"]["data"]
            assert np.frombuffer(out, "f2").tolist() == [16, 17]

        client.ask("remove", names=[entry["name"] for entry in names])
        client.ask("bye")
    eventually(lambda: holdings(daemon) == (0, 0, 0))
    assert daemon.log().count("loading") == 1


def test_a_remote_client_and_the_token_reach_todays_engine(start_released, tmp_path):
    url, token = f"tcp://127.0.0.1:{free_port()}", tmp_path / "token"
    token.write_text("open sesame\n")
    daemon = start_released("--listen", url, "--token-file", token)
    with Client(url, auth="open sesame") as client:
        kept = client.put(np.ones(1, "f4"))
        token.unlink()
        upgrade(daemon, "crash")
        client.redial()
        assert client.get(kept) == 1
    Client(url, auth="open sesame").socket.close()
    with pytest.raises(Refused, match="denied"):
        Client(url)


def test_a_released_port_without_a_token_keeps_its_clients_and_takes_no_more(start_released):
    url = f"tcp://127.0.0.1:{free_port()}"
    daemon = start_released("--listen", url)
    with Client(url) as client:
        kept = client.put(np.ones(1, "f4"))
        upgrade(daemon, "reload")
        client.redial()
        assert client.get(kept) == 1
    with pytest.raises(Refused, match="denied: .*--token-file"):
        Client(url)
