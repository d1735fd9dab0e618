"""What `python -m decoded serve` and `chat` do with their arguments."""

import argparse
import contextlib
import functools
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from .. import errors
from ..client import connect
from ..daemon import Daemon
from .app import MAX_ANSWERS, create_app
from .failures import ApiError, SetupError
from .files import read_text
from .guard import is_loopback
from .loading import open_models
from .served import ServedModel
from .terminal import converse

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, or a request may meet its end
_DRAIN_SECONDS = 10


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, object]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


@contextlib.contextmanager
def _private_daemon() -> Iterator[str]:
    """Nobody would start it again, so its end is this process's too."""
    print("decoded: no daemon is running, so this starts a private one", file=sys.stderr)
    with Daemon() as daemon:
        leaving = threading.Event()

        def watch() -> None:
            daemon.process.wait()
            if not leaving.is_set():
                os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield daemon.url
        finally:
            leaving.set()
            if status := daemon.process.returncode:
                raise SetupError(f"the private daemon has ended, with status {status}")


@contextlib.contextmanager
def _models(arguments: argparse.Namespace, wanted: list[str]) -> Iterator[list[ServedModel]]:
    token = arguments.token_file and read_text(Path(arguments.token_file))
    dial = functools.partial(connect, name="frontend", auth=token, tls_ca_file=arguments.tls_ca)
    with contextlib.ExitStack() as stack:
        url = arguments.url or os.environ.get("DECODED_URL")
        try:
            dial(url).close()
        except errors.Disconnected:
            if url:
                raise
            if not wanted:
                raise SetupError(
                    "no daemon is running: give a folder or a Hugging Face name"
                ) from None
            url = stack.enter_context(_private_daemon())
        options = _given(arguments, "context", "cache")
        yield open_models(wanted, lambda: dial(url), tokenizer=arguments.tokenizer, **options)


def _api_keys(arguments: argparse.Namespace) -> list[str]:
    keys = list(arguments.api_key)
    if (key := os.environ.pop("DECODED_API_KEY", None)) is not None:  # a private daemon needs none
        keys.append(key)
    if arguments.api_key_file:
        lines = map(str.strip, read_text(Path(arguments.api_key_file)).splitlines())
        if not (found := [line for line in lines if line and not line.startswith("#")]):
            raise SetupError(f"{arguments.api_key_file} has no API key: write one on each line")
        keys += found
    keys = [key.strip() for key in keys]
    if not all(key and all("!" <= letter <= "~" for letter in key) for key in keys):
        raise SetupError("an API key needs one or more ASCII characters, and no spaces")
    return keys


def _listen(host: str, port: int, has_keys: bool) -> socket.socket:
    try:
        choices = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(choices, key=lambda each: each[0] != socket.AF_INET)
        if not has_keys and not is_loopback(str(address[0])):
            raise SetupError(
                f"other machines can reach {host}, so it needs an API key: give --api-key-file, "
                "--api-key or DECODED_API_KEY"
            )
        listener = socket.create_server(address, family=family)
    except OSError as cause:
        raise SetupError(f"cannot listen on {host}, port {port}: {cause.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _serve(arguments: argparse.Namespace) -> None:
    keys = _api_keys(arguments)
    with (
        _listen(arguments.host, arguments.port, bool(keys)) as listener,
        _models(arguments, arguments.models) as models,
    ):
        app = create_app(
            models,
            api_keys=keys,
            origins=[origin.rstrip("/") for origin in arguments.allow_origin],
            max_answers=arguments.max_answers or MAX_ANSWERS,
        )
        config = uvicorn.Config(
            app,
            log_level="warning",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"Serving {', '.join(model.name for model in models)} at {url}", flush=True)
        uvicorn.Server(config).run([listener])


def _chat(arguments: argparse.Namespace) -> None:
    with _models(arguments, [arguments.model]) as (model,):
        converse(model, arguments.system, _given(arguments, "temperature", "seed", "max_tokens"))


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that a private daemon is tidied away
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup has it ignored
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    warnings.formatwarning = lambda message, *_, **__: f"decoded: {message}\n"
    try:
        {"serve": _serve, "chat": _chat}[arguments.command](arguments)
    except ApiError as cause:
        print(f"decoded: {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
