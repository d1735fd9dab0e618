"""`python -m decoded demo`, and the wheel's two programs."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from . import Daemon, Error, connect, nvfp4
from .daemon import program

_ERROR_LIMIT = 5e-3
_RUNS = 200


def _become(name: str) -> NoReturn:
    os.execv(program(name), [program(name), *sys.argv[1:]])


def decoded() -> NoReturn:
    _become("decoded")


def decodectl() -> NoReturn:
    _become("decodectl")


def _show_python(url: str) -> bool:
    random = np.random.default_rng(0)
    layer = nvfp4.quantize(random.standard_normal((1024, 1024), np.float32))
    token = random.standard_normal((1, 1024)).astype(ml_dtypes.bfloat16)
    expected = token.astype(np.float64) @ nvfp4.dequantize(**layer).astype(np.float64).T
    with connect(url) as client:
        weights: dict[str, Any] = {name: client.tensor(array) for name, array in layer.items()}
        with client.record() as step:
            out = step.nvfp4_gemv(x=client.tensor(token), **weights)
        times = []
        for _ in range(_RUNS):
            start = time.perf_counter()
            step.run()
            times.append(time.perf_counter() - start)
        got = client.read(out).astype(np.float64)
    error = float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
    print(
        f"\nFrom Python: a step with a 1024x1024 nvfp4_gemv has the error {error:.1e} and takes "
        f"{statistics.median(times) * 1e6:.1f} us  {'ok' if error <= _ERROR_LIMIT else 'WRONG'}"
    )
    return error <= _ERROR_LIMIT


def _demo(url: str) -> int:
    status = subprocess.run([program("decodectl"), "--url", url, "demo"]).returncode
    return status or int(not _show_python(url))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m decoded")
    demo = parser.add_subparsers(required=True, dest="command").add_parser(
        "demo", help="run, check and time the three main ops, and a step from Python"
    )
    where = demo.add_mutually_exclusive_group()
    where.add_argument("--url", help="a running daemon; default a private one")
    where.add_argument("--backend", default="auto", help="of the private daemon")
    given = parser.parse_args()
    try:
        if given.url:
            return _demo(given.url)
        with Daemon("--backend", given.backend) as daemon:
            return _demo(daemon.url)
    except Error as error:
        print(f"decoded: {error.code}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
