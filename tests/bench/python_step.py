"""What a prepared step costs from Python, beside `decodectl bench` on the same daemon.

Usage: python_step.py [SECONDS [ROUNDS]]

The load and the method are those of serve/doorbell: gdn_decode of one request in device memory, one
run at a time from a client with no GPU context, 0.1 s of warm-up and the median of a window. C and
Python take turns, and each figure is the median of the rounds. "step" is the same over TCP.
"""

import json
import socket
import statistics
import subprocess
import sys
import time

import ml_dtypes
import numpy as np

import decoded
from decoded.daemon import program

WARM_UP_NS = 100_000_000


def record(client):
    random = np.random.default_rng(0)

    def uniform(dtype, *shape):
        return client.tensor(random.uniform(-1, 1, shape).astype(dtype))

    with client.record() as step:
        step.gdn_decode(
            mixed_qkv=uniform(ml_dtypes.bfloat16, 1, 8192),
            a=uniform(ml_dtypes.bfloat16, 1, 32),
            b=uniform(ml_dtypes.bfloat16, 1, 32),
            a_log=uniform(np.float32, 32),
            dt_bias=uniform(np.float32, 32),
            state=uniform(np.float32, 2, 32, 128, 128),
            state_indices=client.tensor(np.ones((1, 1), np.int32)),
            cu_seqlens=client.tensor(np.arange(2, dtype=np.int32)),
            num_accepted_tokens=client.tensor(np.ones(1, np.int32)),
            output_gate=uniform(ml_dtypes.bfloat16, 1, 32, 128),
            norm_weight=uniform(ml_dtypes.bfloat16, 128),
        )
    return step


def from_python(url, _, seconds):
    clock, times = time.perf_counter_ns, []
    with decoded.connect(url) as client:
        step = record(client)
        start = clock() + WARM_UP_NS
        while not times or clock() < start + seconds * 1e9:
            began = clock()
            step.run()
            now = clock()
            if now >= start:
                times.append(now - began)
    return statistics.median(times) / 1000


def from_c(url, path, seconds):
    command = [program("decodectl"), "--url", url, "bench", "--json", "--seconds", str(seconds)]
    command += ["--op", "gdn_decode", "--shape", "1", "--path", path]
    (row,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return row["p50_us"]


def main(seconds=1.0, rounds=3):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        tcp_url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    with decoded.Daemon("--listen", tcp_url, "--insecure") as daemon:
        print(f"{'path':10}{'C (us)':>10}{'Python (us)':>13}{'more':>8}   the rounds' range")
        for path, url in (("doorbell", daemon.url), ("step", tcp_url)):
            pairs = [
                [measure(url, path, seconds) for measure in (from_c, from_python)]
                for _ in range(int(rounds))
            ]
            c, python = map(statistics.median, zip(*pairs, strict=True))
            ranges = ", ".join(f"{min(t):.1f} to {max(t):.1f}" for t in zip(*pairs, strict=True))
            print(f"{path:10}{c:10.1f}{python:13.1f}{python - c:8.1f}   {ranges}")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
