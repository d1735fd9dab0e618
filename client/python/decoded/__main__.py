"""`python -m decoded`, and the wheel's two programs."""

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
_MODEL = "a folder, a Hugging Face name, or one of the daemon's models"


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


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"got {text!r}, needs 0 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}, needs a whole number above 0")
    return int(text)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the daemon").add_argument
    add("--url", help="default $DECODED_URL, this user's or the system's, or else a private one")
    add("--token-file", metavar="FILE", help="the daemon's token, for TCP")
    add("--tls-ca", metavar="FILE", help="who vouches for the daemon, for tls+tcp://")
    add = parser.add_argument_group("the model").add_argument
    add("--tokenizer", metavar="MODEL", help="take the tokenizer and the chat template from here")
    add("--context", metavar="N", type=_count, help="the most tokens of a prompt with its answer")
    add("--cache", choices=["bf16", "fp8"], help="fp8 halves the memory of attention's cache")


def _add_serve_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="[NAME=]MODEL", help=f"{_MODEL}; default all of those")
    add("--host", default="127.0.0.1", help="default 127.0.0.1; beyond loopback it needs a key")
    add("--port", type=_port, default=8000, help="default 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", action="append", default=[], help="also $DECODED_API_KEY")
    add("--api-key-file", metavar="FILE", help="a key on each line")
    add("--allow-origin", metavar="URL", action="append", default=[], help="of a trusted web page")
    add("--max-answers", metavar="N", type=_count, help="running or waiting; default 1024")
    _add_model_options(parser)


def _add_chat_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--system", metavar="TEXT", help="the system prompt")
    add("--temperature", metavar="T", type=float, help="default the checkpoint's, or else 1")
    add("--seed", metavar="N", type=int)
    add("--max-tokens", metavar="N", type=_count, help="of each answer")
    _add_model_options(parser)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m decoded")
    add = parser.add_subparsers(required=True, dest="command").add_parser
    _add_serve_options(add("serve", help="serve models through OpenAI's HTTP API"))
    _add_chat_options(add("chat", help="talk to a model in the terminal"))
    demo = add("demo", help="run, check and time the three main ops, and a step from Python")
    where = demo.add_mutually_exclusive_group()
    where.add_argument("--url", help="a running daemon; default a private one")
    where.add_argument("--backend", default="auto", help="of the private daemon")
    return parser.parse_args()


def _run_frontend(given: argparse.Namespace) -> int:
    try:
        from .frontend import commands
    except ModuleNotFoundError as missing:
        sys.exit(f"decoded: {missing.name} is missing: install the package as decoded[serve]")
    return commands.run(given)


def main() -> int:
    given = _parse_arguments()
    try:
        if given.command != "demo":
            return _run_frontend(given)
        if given.url:
            return _demo(given.url)
        with Daemon("--backend", given.backend) as daemon:
            return _demo(daemon.url)
    except Error as error:
        print(f"decoded: {error.code}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
