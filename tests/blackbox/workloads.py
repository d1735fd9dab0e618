"""Small workloads whose results tell how often, and in what order, they ran."""

import ctypes
import fcntl
import mmap
import os
import socket
import struct

import numpy as np
from harness import BACKEND, eventually, inline

MIB = 1 << 20
# Linux's values. A Python built against old headers, as conda's is, lacks them and memfd_create.
MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK = 2, 1033, 2


def holdings(daemon):
    stats = daemon.stats()
    memory = stats["memory"]
    return memory["device_bytes"] + memory["host_bytes"], memory["slabs"], len(stats["clients"])


def sealed_memfd(size, seals=F_SEAL_SHRINK):
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"test", MFD_ALLOW_SEALING)
    assert fd >= 0, os.strerror(ctypes.get_errno())
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, F_ADD_SEALS, seals)
    return fd


def import_memfd(client, fd, whole, **fields):
    ticket = client.pass_descriptors("deposit", [fd], size=whole, kind="memfd")[0]["descriptor"]
    return client.ask("import", descriptor=ticket, **fields)


class Counter:
    """A number in device memory that each run of `calls` raises by one."""

    def __init__(self, client):
        self.client = client
        self.value = client.put(np.zeros((1, 1, 1), "f4"))
        before = client.put(np.zeros((1, 1), "f4"))
        one = client.put(np.eye(1, 16, dtype="f2"))
        self.calls = [
            {"op": "copy", "tensors": {"src": {**self.value, "shape": [1, 1]}, "dst": before}},
            {"op": "gemv", "tensors": {"w": one, "x": one, "bias": before, "out": self.value}},
        ]

    def read(self):
        return int(self.client.get(self.value).item())


def slow_call(client, repeats):
    """A GEMV that reads its weights `repeats` times: 8 MiB of them, or 512 KiB on the CPU."""
    k = 4096 if BACKEND == "cpu" else 65536
    w = {
        "buffer": client.ask("alloc", size=128 * k)["buffer"],
        "dtype": "f16",
        "shape": [64, k],
    }
    out = {"buffer": client.ask("alloc", size=128 * repeats)["buffer"], "dtype": "f16"}
    return {
        "op": "gemv",
        "tensors": {
            "w": w,
            "x": {**w, "shape": [1, k]},
            "expert_ids": client.put(np.zeros(repeats, "i4")),
            "out": {**out, "shape": [repeats, 1, 64]},
        },
    }


def call_lasting(client, seconds):
    """Calls that together take about that long here, as the fields of a `calls` request. On a fast
    device they end sooner, since the daemon would refuse more than its --max-work."""
    trials = 16 if BACKEND == "cpu" else 4096  # long beside another process's turn on the GPU
    probe = slow_call(client, trials)
    each = min(client.ask("call", **probe)["gpu_ns"] for _ in range(3)) / trials / 1e9
    weight_bytes = 2 * np.prod(probe["tensors"]["w"]["shape"])
    most = 0.9 * client.hello["limits"]["work_bytes"] / weight_bytes
    repeats = max(1, int(min(seconds / each, most)))
    pieces = repeats // 60000 + 1
    return {"calls": [slow_call(client, repeats // pieces)] * pieces}


def bad_copy(client):
    rows = np.zeros((2, 4), "f4")
    tensors = {"src": client.put(rows), "dst": client.put(rows)}
    return {"op": "copy", "tensors": {**tensors, "src_rows": client.put(np.array([0, 7], "i4"))}}


def gemv_call(w, x):
    return {"op": "gemv", "tensors": {"w": w, "x": inline(x)}}


class Doorbell:
    """The client's side of a doorbell, by the offsets on the protocol page."""

    def __init__(self, client):
        self.handle = client.ask("doorbell")["doorbell"]
        _, (self.page_fd, wake) = client.pass_descriptors("open_doorbell", doorbell=self.handle)
        self.page = mmap.mmap(self.page_fd, 4096)
        self.words = memoryview(self.page).cast("I")
        self.wake = socket.socket(fileno=wake)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.words.release()
        self.page.close()
        self.wake.close()
        os.close(self.page_fd)

    def ring(self, step):
        self.words[0] = step
        self.wake.send(b"!")  # Python has no memory barrier, so it cannot trust `asleep`

    def outcome(self):
        """Waits for the run: None, or the failure's code, call and message."""
        eventually(lambda: self.words[0] == 0)
        failed, call, code, message = struct.unpack_from("Ii32s508s", self.page, 136)
        self.words[136 // 4] = 0
        if not failed:
            return None
        return code.split(b"\0")[0].decode(), call, message.split(b"\0")[0].decode()

    def run(self, step):
        self.ring(step)
        return self.outcome()
