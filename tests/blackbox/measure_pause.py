"""How long generations pause when the engine is killed, and when it is reloaded.

Usage: python measure_pause.py FOLDER [SEQUENCES [PROMPT_TOKENS]]

The folder needs only a config.json. The pause is the longest wait of any sequence for a token.
"""

import os
import signal
import sys
import tempfile
import time

from harness import Client, Daemon, ctl
from small_model import Talker, prompt_of

TOKENS_AROUND = 50


def pause_s(daemon, sequences, number):
    """Each sequence has tokens in flight, so the pause is over once all have many more."""
    os.kill(daemon.stats()["engine_pid"], number)
    epoch, talker = sequences[0].talker.receipt >> 40, sequences[0].talker
    heard, longest, after = [time.monotonic()] * len(sequences), 0, 0
    while after < TOKENS_AROUND:
        counts = [len(each.results) for each in sequences]
        talker.receive()
        grown = [i for i, each in enumerate(sequences) if len(each.results) > counts[i]]
        for i in grown:
            longest, heard[i] = max(longest, time.monotonic() - heard[i]), time.monotonic()
        after += talker.receipt >> 40 > epoch and len(grown) == len(sequences)
    return longest


def main(folder, count=8, prompt=1024):
    with tempfile.TemporaryDirectory() as sockets:
        daemon = Daemon(sockets)
        try:
            ctl(daemon, "model", "add", folder, "--random", "--name", "m")
            with Client(daemon.url) as client:
                talker = Talker(client)
                for name, number in ("killed", signal.SIGKILL), ("reloaded", signal.SIGHUP):
                    sequences = [talker.open() for _ in range(int(count))]
                    for seed, each in enumerate(sequences):
                        each.start(prompt_of(int(prompt), seed), None, False, stop_tokens=[])
                    for each in sequences:
                        each.wait(TOKENS_AROUND)
                    print(f"{name}: {pause_s(daemon, sequences, number):.2f} s")
                    for each in sequences:
                        each.close()
        finally:
            daemon.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
