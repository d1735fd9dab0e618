"""Whether a call costs more in a crowded daemon, and how soon memory and engines come back.

Usage: python measure_scale.py [CLIENTS [BUFFERS]]

Two daemons take turns, one of them holding idle clients that each have a step, a doorbell and a
share of the buffers. Every figure is the median of the turns.
"""

import contextlib
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time

from harness import BACKEND, Client, Daemon, checked, eventually, program
from workloads import Counter, Doorbell

TURNS, BATCH = 7, 100


def crowd(stack, daemon, clients, buffers):
    for number in range(clients):
        client = stack.enter_context(Client(daemon.url))
        calls = Counter(client).calls
        step = client.ask("prepare", calls=calls)["step"]
        assert stack.enter_context(Doorbell(client)).run(step) is None
        share = len(range(number, buffers, clients)) - 3  # the counter has three
        for start in range(0, share, BATCH):
            for reply in [client.submit("alloc", size=256) for _ in range(share)[start:][:BATCH]]:
                checked(reply())


def call_us(daemon, path):
    words = [program("decodectl"), "--url", daemon.url, "bench", "--json", "--seconds", "0.5"]
    words += ["--op", "nvfp4_gemv", "--shape", "16x64x1", "--path", path]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)[0]["p50_us"]


def allocation_us(daemon):
    times = []
    with Client(daemon.url) as client:
        client.ask("alloc", size=256)
        for _ in range(300):
            start = time.perf_counter()
            client.ask("free", buffer=client.ask("alloc", size=256)["buffer"])
            times.append(time.perf_counter() - start)
        client.ask("bye")
    return statistics.median(times) * 1e6


def reclaim_ms(daemon):
    words = [program("soak_client"), daemon.url, "2"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as victim:
        victim.stdout.readline()
        start = time.perf_counter()
        victim.kill()
        eventually(lambda: all(c["pid"] != victim.pid for c in daemon.stats()["clients"]))
        return (time.perf_counter() - start) * 1e3


def recovery_ms(daemon):
    time.sleep(0.6)  # or the keeper would see a crash loop, and back off
    before = daemon.stats()
    start = time.perf_counter()
    os.kill(before["engine_pid"], signal.SIGKILL)
    daemon.wait_for_epoch(before["epoch"] + 1)
    return (time.perf_counter() - start) * 1e3


ROWS = {
    "call, us": lambda daemon: call_us(daemon, "call"),
    "step, us": lambda daemon: call_us(daemon, "step"),
    "doorbell, us": lambda daemon: call_us(daemon, "doorbell"),
    "alloc and free from Python, us": allocation_us,
    "killed client to freed memory, ms": reclaim_ms,
    "killed engine to new engine, ms": recovery_ms,
}


def main(clients=256, buffers=100_000):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        daemons = []
        for _ in range(2):
            daemons.append(Daemon(stack.enter_context(tempfile.TemporaryDirectory(prefix="dcd"))))
            stack.callback(daemons[-1].stop)
        crowd(stack, daemons[1], clients, buffers)
        stats = daemons[1].stats()
        print(f"{BACKEND}: {len(stats['clients'])} clients, {stats['memory']['buffers']} buffers")
        print(f"{'':36}{'empty':>10}{'crowded':>10}")
        for name, measure in ROWS.items():
            turns = [[measure(daemon) for daemon in daemons] for _ in range(TURNS)]
            empty, crowded = map(statistics.median, zip(*turns, strict=True))
            print(f"{name:36}{empty:10.1f}{crowded:10.1f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
