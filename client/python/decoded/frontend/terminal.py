"""`python -m decoded chat`: a conversation in the terminal."""

import asyncio
import contextlib
import importlib
import io
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

from .answers import running
from .bodies import ChatBody, check
from .chat import ChatJob
from .failures import ApiError
from .reading import Piece
from .served import ServedModel

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not steer the terminal


def _show(text: str, is_dim: bool = False) -> None:
    text = _CONTROL.sub("", text)
    if text and is_dim and sys.stdout.isatty():
        text = f"\x1b[2m{text}\x1b[0m"
    print(text, end="", flush=True)


async def _answer(job: ChatJob) -> Piece:
    pieces, times = list[Piece](), [time.perf_counter()]
    async with running(job, owner="") as answers:
        async for batch in answers.batches():
            for piece in filter(None, batch):
                _show(piece.reasoning, is_dim=True)
                follows_thought = piece.text and pieces and pieces[-1].reasoning
                _show(f"\n\n{piece.text}" if follows_thought else piece.text)
                pieces.append(piece)
                times.append(time.perf_counter())
    count = answers.usage()["completion_tokens"]
    rate = (
        (count - 1) / (times[-1] - times[1]) if len(pieces) > 1 else count / (times[1] - times[0])
    )
    _show("\n")
    first = times[1] - times[0]
    print(f"[{count} tokens, {rate:.1f} tokens/s, the first after {first:.2f} s]", file=sys.stderr)
    return Piece.join(pieces)


def _lines(is_live: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if is_live:
        importlib.import_module("readline")  # it gives `input` its line editing
    with contextlib.suppress(EOFError):
        while (line := input("> " if is_live else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def converse(served: ServedModel, system: str | None, fields: dict[str, Any]) -> None:
    """`fields` are those of a request, such as its temperature."""

    def job_for(messages: list[dict[str, str]]) -> ChatJob:
        return ChatJob(served, check(ChatBody, fields | {"model": "", "messages": messages}))

    messages = start = [{"role": "system", "content": system}] if system else []
    job_for([*start, {"role": "user", "content": "Hi"}])  # refuses bad options before anyone types
    if is_live := sys.stdin.isatty():
        print(f"{served.name}. Ctrl-C stops an answer, /clear starts anew, and Ctrl-D leaves.")
    for line in _lines(is_live):
        if line == "/clear":
            messages = start
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = asyncio.run(_answer(job_for(asked)))
            messages = [*asked, {"role": "assistant", "content": answer.text}]
        except (ApiError, KeyboardInterrupt) as cause:
            if not is_live:
                raise
            print(f"\n[{str(cause) or 'stopped'}]", file=sys.stderr)
