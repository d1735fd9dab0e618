"""A job's answers as an HTTP response: one JSON object, or server-sent events."""

import json
import secrets
import time
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Send

from .. import errors
from .answers import Answers, Job
from .failures import ApiError
from .reading import Piece

# ASCII alone, since some clients take such characters as U+2028 for the end of a line.
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_to_json(content), status, headers, "application/json")


def error_response(cause: errors.Error | ApiError) -> Response:
    error = ApiError.of(cause)
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return json_response(error.body(), error.status, headers)


def _head(job: Job, kind: str) -> dict[str, Any]:
    return {
        "id": f"{job.id_prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": job.served.name,
    }


async def gather(answers: Answers) -> list[Piece]:
    pieces: list[list[Piece]] = [[] for _ in range(answers.count)]
    async for batch in answers.batches():
        for piece in batch:
            pieces[piece.index].append(piece)
    return [Piece.join(each) for each in pieces]


def whole(job: Job, pieces: list[Piece], usage: dict[str, Any]) -> Response:
    choices = [job.whole_choice(piece) for piece in pieces]
    return json_response(_head(job, job.whole_object) | {"choices": choices, "usage": usage})


async def write_events(send: Send, events: list[dict[str, Any]], is_last: bool = False) -> None:
    lines = [*map(_to_json, events), *(["[DONE]"] if is_last else [])]
    text = "".join(f"data: {line}\n\n" for line in lines)
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


async def stream(job: Job, answers: Answers, send: Send) -> None:
    """A failure after the headers is the last event."""
    with_usage = job.body.stream_options.include_usage
    head = _head(job, job.chunk_object) | ({"usage": None} if with_usage else {})
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for batch in answers.batches():
            choices = (choice for piece in batch for choice in job.chunk_choices(piece))
            await write_events(send, [head | {"choices": [choice]} for choice in choices])
        last = [head | {"choices": [], "usage": answers.usage()}] if with_usage else []
    except (errors.Error, ApiError) as cause:
        last = [ApiError.of(cause).body()]
    await write_events(send, last, is_last=True)
