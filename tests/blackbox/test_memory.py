"""Who holds memory, and when it comes back."""

import mmap
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import BACKEND, Client, Refused, checked, eventually
from workloads import MIB, Counter, call_lasting, holdings, import_memfd, sealed_memfd


def test_a_mapped_buffer_is_the_daemons_memory(client):
    client.ask("alloc", size=100, memory="host")
    tensor = client.put(np.arange(4, dtype="f4"), "host")
    where, (fd,) = client.pass_descriptors("map", buffer=tensor["buffer"])
    assert (where["kind"], where["writable"], where["offset"]) == ("memfd", True, 256)
    with mmap.mmap(fd, where["slab_size"]) as slab:
        assert slab[256:272] == np.arange(4, dtype="f4").tobytes()
        slab[256:260] = np.float32(9).tobytes()
    with pytest.raises(PermissionError):
        os.ftruncate(fd, 0)
    os.close(fd)
    assert client.get(tensor).tolist() == [9, 1, 2, 3]


def test_recycled_memory_is_zero_and_slabs_are_never_shared(daemon, client):
    keep = client.ask("alloc", size=1)["buffer"]
    for size in [1000, 3 * MIB]:
        dirty = client.put(np.full(size, 0xAB, "u1"))
        client.ask("free", buffer=dirty["buffer"])
        fresh = client.ask("alloc", size=size)["buffer"]
        assert client.ask("read", buffer=fresh, size=size)["data"] == bytes(size)
    with Client(daemon.url) as other:
        theirs, (a,) = other.pass_descriptors("map", buffer=other.ask("alloc", size=1)["buffer"])
        ours, (b,) = client.pass_descriptors("map", buffer=keep)
    os.close(a), os.close(b)
    assert theirs["slab"] != ours["slab"]


@pytest.mark.skipif(BACKEND != "cpu", reason="mmap cannot map a GPU's memory")
def test_mapped_weights_never_become_another_tensor(daemon, client):
    def publish(name, value):
        tensor = client.put(np.full(64, value, "f4"), "mappable_weights")
        client.ask("publish", tensors={name: tensor}, mappable=True, replace=True)
        client.ask("free", buffer=tensor["buffer"])
        return tensor["buffer"]

    publish("keep", 0)
    with Client(daemon.url) as replica:
        where, (fd,) = replica.pass_descriptors("map", buffer=publish("a", 1))
    for value in range(2, 8):
        if value == 5:
            daemon.kill_engine()
            client.redial()
        publish("a", value)
        assert os.pread(fd, 256, where["offset"]) == np.ones(64, "f4").tobytes()
    os.close(fd)
    client.ask("remove", names=["keep", "a"])
    eventually(lambda: holdings(daemon)[0] == 0)


def test_an_import_is_used_in_place_until_its_free_is_confirmed(daemon, client):
    fd = sealed_memfd(2 * MIB)
    imported = import_memfd(client, fd, 2 * MIB, offset=4096)
    assert imported["size"] == 2 * MIB - 4096
    tensor = {"buffer": imported["buffer"], "dtype": "f32", "shape": [4]}
    copy = {"op": "copy", "tensors": {"src": client.put(np.arange(4, dtype="f4")), "dst": tensor}}
    step = client.ask("prepare", calls=[copy])["step"]
    client.ask("run", step=step)
    assert os.pread(fd, 16, 4096) == np.arange(4, dtype="f4").tobytes()

    with pytest.raises(Refused, match="in_use"):
        client.ask("free", buffer=imported["buffer"])
    client.ask("release", step=step)
    client.ask("free", buffer=imported["buffer"])
    assert "memfd:test" not in Path(f"/proc/{daemon.stats()['engine_pid']}/maps").read_text()
    os.close(fd)


def test_imports_that_could_fault_the_daemon_are_refused(client):
    small, unsealed = sealed_memfd(2 * MIB), sealed_memfd(2 * MIB, 0)
    pipe = os.pipe()
    for fd, whole, fields in [
        (small, 4 * MIB, {}),
        (small, 2 * MIB, {"offset": 2 * MIB + 1}),
        (small, 2 * MIB, {"offset": 8, "size": 2 * MIB}),
        (small, 0, {}),
        (unsealed, 2 * MIB, {}),
        (pipe[0], 2 * MIB, {}),
    ]:
        with pytest.raises(Refused, match="bad_argument"):
            import_memfd(client, fd, whole, **fields)
    with pytest.raises(Refused, match="bad_argument|unsupported"):
        client.ask("import", ipc_handle=bytes(64))
    with pytest.raises(Refused, match="bad_handle"):
        client.ask("import", descriptor=12345)
    for fd in [small, unsealed, *pipe]:
        os.close(fd)
    assert Counter(client).read() == 0


def test_an_operator_can_turn_imports_off(start_daemon):
    with Client(start_daemon("--no-imports").url) as client:
        assert "descriptor_imports" not in client.hello["features"]
        with pytest.raises(Refused, match="denied: .*--no-imports"):
            client.ask("import", ipc_handle=bytes(64))


@pytest.mark.threads
def test_a_free_behind_work_in_flight_is_safe(daemon, client):
    work = call_lasting(client, 0.2)
    weights = work["calls"][0]["tensors"]["w"]["buffer"]
    replies = [client.submit("calls", **work), client.submit("free", buffer=weights)]
    late = client.submit("calls", **work)
    assert [reply()["code"] for reply in [*replies, late]] == ["ok", "ok", "bad_handle"]


def test_a_step_keeps_its_freed_buffers_until_it_is_released(daemon, client):
    source, target = client.put(np.ones(20 * MIB, "u1")), client.put(np.zeros(4, "u1"))
    copy = {"op": "copy", "tensors": {"src": {**source, "shape": [4]}, "dst": target}}
    step = client.ask("prepare", calls=[copy])["step"]
    client.ask("free", buffer=source["buffer"])
    client.ask("run", step=step)
    assert client.get(target).tolist() == [1] * 4
    held = holdings(daemon)[0]
    client.ask("release", step=step)
    eventually(lambda: holdings(daemon)[0] == held - 20 * MIB)


@pytest.mark.threads
@pytest.mark.parametrize("ending", ["bye", "hang up", "evict"])
def test_everything_of_a_clients_goes_with_it(daemon, ending):
    with Client(daemon.url) as client:
        step = client.ask("prepare", **call_lasting(client, 0.05))["step"]
        client.ask("alloc", size=MIB, memory="host")
        client.ask("doorbell")
        running = [client.submit("run", step=step) for _ in range(4)]
        if ending == "hang up":
            running.clear()
        if ending == "bye":
            client.ask("bye")
            assert holdings(daemon) == (0, 0, 0)
            assert [reply()["code"] for reply in running] == ["ok"] * 4
        if ending == "evict":
            daemon.admin("evict", client=client.hello["client"])
            assert {reply()["code"] for reply in running} <= {"ok", "expired"}
            assert client.submit("sync")()["code"] == "expired"
    eventually(lambda: holdings(daemon) == (0, 0, 0))
    assert daemon.stats()["memory"]["workspace_bytes"] == 0


HOLDER = """
import ctypes, os, sys, time
from harness import Client
from workloads import import_memfd, sealed_memfd
client = Client(sys.argv[1])
import_memfd(client, sealed_memfd(2 << 20), 2 << 20)
weights = client.ask("alloc", size=8 << 20, memory="weights")["buffer"]
client.ask("publish", tensors={"half": {"buffer": weights, "dtype": "u8", "shape": [1]}}, more=True)
child = ctypes.CDLL(None).fork()
if child:
    print(child, flush=True)
time.sleep(120)
"""


def test_a_killed_client_is_freed_though_its_child_holds_the_socket(daemon):
    command = [sys.executable, "-c", HOLDER, daemon.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as holder:
        child = int(holder.stdout.readline())
        try:
            assert holdings(daemon) == (8 * MIB, 2, 1)
            holder.kill()
            eventually(lambda: holdings(daemon) == (0, 0, 0))
            stats = daemon.stats()
            assert stats["memory"]["names"] == 0
            assert "memfd:test" not in Path(f"/proc/{stats['engine_pid']}/maps").read_text()
        finally:
            os.kill(child, signal.SIGKILL)


def test_limits_are_named_and_leave_others_alone(start_daemon):
    daemon = start_daemon(
        *["--max-memory", "12M", "--max-client-memory", "8M", "--max-host-memory", "2M"],
        *["--max-buffers", 6, "--max-steps", 1, "--max-doorbells", 1, "--max-clients", 2],
        *["--max-names", 1, "--max-imports", 1, "--max-work", "1M"],
    )

    def refused(client, flag, kind, **fields):
        with pytest.raises(Refused, match=f"limit: .*{flag}"):
            client.ask(kind, **fields)

    with Client(daemon.url) as greedy, Client(daemon.url) as other:
        with pytest.raises(Refused, match="limit: .*--max-clients"):
            Client(daemon.url)
        big = {"buffer": greedy.ask("alloc", size=8 * MIB)["buffer"], "dtype": "u8"}
        refused(greedy, "--max-client-memory", "alloc", size=1)
        refused(other, "--max-memory", "alloc", size=6 * MIB)
        refused(other, "--max-host-memory", "alloc", size=3 * MIB, memory="host")
        halves = {"src": {**big, "shape": [MIB]}, "dst": {**big, "shape": [MIB], "offset": MIB}}
        refused(greedy, "--max-work", "call", op="copy", tensors=halves)
        refused(greedy, "--max-names", "publish", tensors=dict.fromkeys("ab", halves["src"]))

        counter = Counter(other)
        step = other.ask("prepare", calls=counter.calls)["step"]
        refused(other, "--max-steps", "prepare", calls=counter.calls)
        other.ask("doorbell")
        refused(other, "--max-doorbells", "doorbell")
        fd = sealed_memfd(2 * MIB)
        import_memfd(other, fd, 2 * MIB)
        with pytest.raises(Refused, match="limit: .*--max-imports"):
            import_memfd(other, fd, 2 * MIB)
        os.close(fd)
        for _ in range(2):
            checked(other.submit("alloc", size=1)())
        refused(other, "--max-buffers", "alloc", size=1)
        other.ask("run", step=step)
        assert counter.read() == 1


def test_running_out_of_descriptors_is_a_refusal(start_daemon):
    daemon = start_daemon(
        "--max-doorbells",
        1000,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    with Client(daemon.url) as greedy:
        with pytest.raises(Refused, match="out_of_memory: .*file descriptors"):
            for _ in range(256):
                greedy.ask("doorbell")
        with Client(daemon.url) as other:
            other.ask("sync")
        greedy.ask("bye")
    with Client(daemon.url) as later:
        assert Counter(later).read() == 0


@pytest.mark.threads
@pytest.mark.parametrize("way", ["remove", "publish", "release"])
def test_memory_that_a_request_lets_go_of_is_back_with_its_reply(start_daemon, way):
    daemon = start_daemon("--max-memory", "100M")
    with Client(daemon.url) as owner, Client(daemon.url) as other:
        small = other.put(np.ones(1, "f4"), "weights")
        for _ in range(10):
            memory = "device" if way == "release" else "weights"
            buffer = owner.ask("alloc", size=64 * MIB, memory=memory)["buffer"]
            tensor = {"buffer": buffer, "dtype": "u8", "shape": [2, 32 * MIB]}
            halves = {"src": {**tensor, "shape": [1, 32 * MIB]}}
            halves["dst"] = {**halves["src"], "offset": 32 * MIB}
            copy = {"op": "copy", "tensors": halves}
            owner.ask("call", **copy)  # pages that exist take time to give back
            if way == "release":
                actor, request = owner, {"step": owner.ask("prepare", calls=[copy])["step"]}
            else:
                owner.ask("publish", tensors={"w": tensor}, replace=True)
                replacement = {"tensors": {"w": small}, "replace": True}
                actor, request = other, {"names": ["w"]} if way == "remove" else replacement
            owner.ask("free", buffer=buffer)
            messages = [actor.numbered(way, **request), actor.numbered("alloc", size=64 * MIB)]
            room, _ = [checked(reply()) for reply in [actor.post(m) for m in reversed(messages)]]
            actor.ask("free", buffer=room["buffer"])
