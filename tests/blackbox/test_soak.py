"""32 clients, a flood and 8 clients that generate, while clients and engines are killed.

DECODED_SOAK_SECONDS is its least length, and DECODED_SOAK_SEED draws other data and other victims.
soak_client.c and soak_talker.c say what each client checks.
"""

import collections
import contextlib
import os
import random
import re
import select
import subprocess
import time
from pathlib import Path

from harness import BACKEND, PATIENCE_S, Client, eventually, program
from small_model import add_model, is_empty
from workloads import holdings

SECONDS = float(os.environ.get("DECODED_SOAK_SECONDS", 0))
SEED = int(os.environ.get("DECODED_SOAK_SEED", 1))
CLIENTS, TALKERS, ENGINE_KILLS = 32, 8, 10
SHORTEST_LIFE_S = 0.6  # a shorter one counts towards a crash loop


class Worker:
    def __init__(self, stack, daemon, seed, name, *role):
        self.name, words = name, [program(name), daemon.url, str(seed), *role]
        self.process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def wait_until_started(self):
        assert select.select([self.process.stdout], [], [], PATIENCE_S)[0]

    def kill(self):
        assert self.process.poll() is None, "a client failed"
        self.process.kill()
        self.process.communicate()

    def tally(self):
        """Once its input is closed: the rounds that it checked, and its unknown outcomes."""
        assert self.process.wait(PATIENCE_S) == 0, "a client failed"
        return [int(word) for word in self.process.stdout.read().split()[1:]]


def descriptors(pid):
    kinds = collections.Counter()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            kinds[re.sub(r"\[\d+\]", "", os.readlink(link))] += 1
    return kinds


def resident_mib(pid):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def resources(daemon):
    stats = daemon.stats()
    time.sleep(0.05)  # for that connection to close
    engine = descriptors(stats["engine_pid"])
    if BACKEND != "cpu":  # a driver opens descriptors as it sees fit; slabs show in the keeper
        engine = {kind: n for kind, n in engine.items() if re.search("socket|memfd|pidfd", kind)}
    return {"memory": stats["memory"], "engine": engine, "keeper": descriptors(daemon.process.pid)}


def steady(read):
    """A value that is the same twice in a row."""
    return eventually(lambda: (value := read()) == read() and value)


def test_soak(start_daemon, capsys):
    daemon, draw = start_daemon(), random.Random(SEED)
    before, keeper_mib = steady(lambda: resources(daemon)), resident_mib(daemon.process.pid)
    client_kills, recoveries, began = 0, [], time.monotonic()
    with Client(daemon.url) as client:  # the pool is too small for all of them
        add_model(client, "soak", pool_tokens=2048, pool_sequences=12)
        client.ask("bye")
    with contextlib.ExitStack() as stack:

        def new_worker(name="soak_client", *role):
            return Worker(stack, daemon, draw.getrandbits(32), name, *role)

        # Half of them are spared, and so live through every engine.
        spared = [new_worker() for _ in range(CLIENTS // 2)] + [new_worker("soak_client", "flood")]
        mortal = [new_worker() for _ in range(CLIENTS // 2)]
        for workers in spared, mortal:
            workers += [new_worker("soak_talker") for _ in range(TALKERS // 2)]
        for worker in spared + mortal:
            worker.wait_until_started()
        for engine in range(ENGINE_KILLS + 1):
            if engine > 0:
                start = time.monotonic()
                daemon.kill_engine()
                recoveries.append(time.monotonic() - start)
            end = time.monotonic() + max(SECONDS / (ENGINE_KILLS + 1), SHORTEST_LIFE_S)
            while time.monotonic() < end:
                victim = mortal.pop(draw.randrange(len(mortal)))
                victim.kill()
                mortal.append(new_worker(victim.name))
                client_kills += 1
                time.sleep(draw.uniform(0, 0.2))
            eventually(lambda: daemon.stats()["doorbell_runs"] >= CLIENTS)
        for worker in spared + mortal:
            worker.process.stdin.close()
        rounds, unknown = map(sum, zip(*(w.tally() for w in spared + mortal), strict=True))

    eventually(lambda: is_empty(daemon, "soak"))
    with Client(daemon.url) as client:
        client.ask("remove_model", name="soak")
        client.ask("remove", names=["soak:w", "soak:w_scale"])
        client.ask("bye")
    eventually(lambda: holdings(daemon) == (0, 0, 0))
    with contextlib.suppress(AssertionError):
        eventually(lambda: resources(daemon) == before)
    assert steady(lambda: resources(daemon)) == before
    assert daemon.stats()["restarts"] == ENGINE_KILLS
    assert unknown > 0, "no engine was killed with work in flight"
    with capsys.disabled():
        print(
            f"\nsoak on {BACKEND}: {time.monotonic() - began:.0f} s, {rounds} checked rounds,"
            f" {unknown} unknown outcomes, {client_kills} client kills, slowest new engine"
            f" {max(recoveries):.2f} s, keeper {keeper_mib:.1f} to"
            f" {resident_mib(daemon.process.pid):.1f} MiB"
        )
