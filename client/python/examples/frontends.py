"""Four frontends with no GPU context decode Qwen3-Next layers, on one copy of the weights.

This process stands for a prefill server: it publishes the weights, prefills each frontend's
requests with transformers, and checks what comes back. A frontend needs only numpy. Its activations
lie in pinned host memory, and it runs each layer by doorbell.
"""

import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import linear_attention
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import decoded

FRONTENDS, LAYERS = 4, 3


class Job(NamedTuple):
    """One layer of one frontend."""

    layer: str
    state: NDArray[Any]
    conv_state: NDArray[Any]
    tokens: NDArray[Any]  # [B, T, hidden]


def frontend(url: str, jobs: list[Job], start_line: Any) -> tuple[NDArray[Any], float, bool]:
    """Every layer's outputs, the median microseconds of a layer, and whether CUDA got loaded."""
    batch, count, size = jobs[0].tokens.shape
    outputs, times = np.empty((len(jobs), batch, count, size), np.float32), []
    with decoded.connect(url, name="frontend") as client:
        x, out = client.empty((2, batch, size), "bf16", memory="host").numpy()
        steps = [
            linear_attention.record(client, job.layer, x, out, job.state, job.conv_state)
            for job in jobs
        ]
        start_line.wait(60)
        for token in range(count):
            for at, step in enumerate(steps):
                x[:] = jobs[at].tokens[:, token]
                start = time.perf_counter()
                step.run()
                times.append(time.perf_counter() - start)
                outputs[at, :, token] = out
    return outputs, statistics.median(times) * 1e6, "libcuda" in Path("/proc/self/maps").read_text()


def run_frontends(url: str, work: list[list[Job]]) -> list[tuple[NDArray[Any], float, bool]]:
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(work), spawn) as pool:
        start_line = manager.Barrier(len(work))
        running = [pool.submit(frontend, url, jobs, start_line) for jobs in work]
        return [each.result() for each in running]


def main() -> None:
    import qwen3_next  # here, so that the frontends do not import PyTorch
    import torch
    import trial

    def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
        dtype = ml_dtypes.bfloat16 if tensor.dtype == torch.bfloat16 else np.float32
        return np.array(tensor.float().cpu().numpy(), dtype)

    given = trial.parser(__doc__).parse_args()
    layers = {f"example.{os.getpid()}.{at}": qwen3_next.build(given, at) for at in range(LAYERS)}
    work: list[list[Job]] = [[] for _ in range(FRONTENDS)]
    expected, their_times = [], []
    for jobs in work:
        for layer, module in layers.items():
            hidden = trial.hidden_states(
                given.batch, given.prompt + given.tokens, module.hidden_size
            )
            prompt, tokens = hidden.split([given.prompt, given.tokens], 1)
            original = qwen3_next.Original(module, prompt)
            state, conv_state = map(to_numpy, original.states())
            jobs.append(Job(layer, state, conv_state, to_numpy(tokens)))
            outputs, microseconds = trial.decode(original, tokens)
            expected.append(outputs.cpu())
            their_times.append(microseconds)

    with trial.daemon_url(given) as url, decoded.connect(url) as client:
        trial.describe(f"{FRONTENDS} frontends on {LAYERS} Qwen3-Next layers", given, client)
        names = []
        try:
            for layer, module in layers.items():
                names += linear_attention.publish(client, layer, module.state_dict())
            results = run_frontends(url, work)
            published = client.stats()["memory"]["published_bytes"]
        finally:
            client.remove(*names)

    print(f"{'':14}{'us a layer':>12}{'error':>10}{'GPU context':>14}")
    print(f"{'transformers':14}{statistics.median(their_times):12.0f}")
    errors = []
    for at, (outputs, microseconds, has_cuda) in enumerate(results):
        theirs = torch.stack(expected[at * LAYERS : (at + 1) * LAYERS])
        errors.append(trial.worst_error(torch.from_numpy(outputs), theirs))
        context = "yes" if has_cuda else "no"
        print(f"{f'frontend {at}':14}{microseconds:12.0f}{errors[-1]:10.1e}{context:>14}")
    print(f"\nThe daemon holds {published / 2**20:.1f} MiB of published weights.")
    if not all(error <= trial.ERROR_LIMIT for error in errors):
        sys.exit(f"WRONG: the limit is {trial.ERROR_LIMIT:.0e}")


if __name__ == "__main__":
    main()
