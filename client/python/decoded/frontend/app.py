"""The routes, and the life of a request."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from .. import errors
from . import bodies, replies
from .answers import Job, running
from .chat import ChatJob
from .completions import CompletionJob
from .failures import ApiError
from .guard import OWNER, Guard
from .served import ServedModel

MAX_BODY_BYTES, BODY_SECONDS = 8 << 20, 60
MAX_ANSWERS = 1024
_HEALTH_SECONDS = 2
_PATHS = "There are POST /v1/chat/completions and /v1/completions, and GET /v1/models and /health"


class _Models:
    def __init__(self, models: Iterable[ServedModel]) -> None:
        self._by_name = {model.name: model for model in models}

    def find(self, name: str) -> ServedModel:
        if name not in self._by_name:
            problem = f"there is no {name!r:.300}; this server has {', '.join(self._by_name)}"
            raise ApiError(problem, "model", status=404, code="model_not_found")
        return self._by_name[name]

    @staticmethod
    def _describe(model: ServedModel) -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": model.created,
            "owned_by": "decoded",
            "max_model_len": model.context,
        }

    async def list(self, _: Request) -> Response:
        described = [self._describe(model) for model in self._by_name.values()]
        return replies.json_response({"object": "list", "data": described})

    async def show(self, request: Request) -> Response:
        return replies.json_response(self._describe(self.find(request.path_params["name"])))

    async def health(self, _: Request) -> Response:
        """It needs no key, so it tells no names or paths."""
        checks = asyncio.gather(*(model.check() for model in self._by_name.values()))
        try:
            await asyncio.wait_for(checks, _HEALTH_SECONDS)
        except (errors.Error, ApiError, asyncio.TimeoutError):
            raise ApiError("the daemon is away, or lacks a model", status=503) from None
        return replies.json_response({"status": "ok"})


class _Places:
    """Counts the answers that are running or waiting."""

    def __init__(self, limit: int) -> None:
        self._limit, self._taken = limit, 0

    @contextlib.contextmanager
    def taking(self, count: int) -> Iterator[None]:
        if self._taken + count > self._limit:
            problem = f"this would pass the server's limit of {self._limit} answers at a time"
            raise ApiError(f"{problem} (--max-answers)", status=429, code="rate_limit_exceeded")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _unless_client_leaves(receive: Receive, work: Awaitable[None]) -> None:
    async def leaves() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(leaves())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


class _Endpoint:
    """Plain ASGI, so that it sees a client hang up at any time, and not only when it writes."""

    def __init__(
        self,
        models: _Models,
        places: _Places,
        body: type[bodies.Body],
        job: Callable[[ServedModel, Any], Job],
    ) -> None:
        self._models, self._places, self._body, self._job = models, places, body, job
        # Not the loop's own threads, which work out the masks of running answers.
        self._threads = ThreadPoolExecutor(thread_name_prefix="request")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Message | None = None

        async def send_and_note(message: Message) -> None:
            nonlocal last
            await send(last := message)

        try:
            await self._serve(scope, receive, send_and_note)
        except asyncio.CancelledError:  # by the server, once it has waited long enough
            stopping = ApiError("the server is stopping", status=503)
            if last is None:
                raise stopping from None
            if last.get("more_body") or last["type"] == "http.response.start":
                await replies.write_events(send, [stopping.body()], is_last=True)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._places.taking(1), contextlib.suppress(ClientDisconnect):
            try:
                body = await asyncio.wait_for(_read_body(Request(scope, receive)), BODY_SECONDS)
            except asyncio.TimeoutError:
                raise ApiError(f"the body took over {BODY_SECONDS} s", status=408) from None
            await _unless_client_leaves(receive, self._answer(body, scope, receive, send))

    def _prepare(self, text: bytes) -> Job:
        body = bodies.parse(self._body, text)
        return self._job(self._models.find(body.model), body)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        run = asyncio.get_running_loop().run_in_executor
        job = await run(self._threads, self._prepare, body)
        with self._places.taking(job.count - 1):
            async with running(job, scope[OWNER]) as answers:
                if job.body.stream:
                    return await replies.stream(job, answers, send)
                pieces = await replies.gather(answers)
        response = await run(self._threads, replies.whole, job, pieces, answers.usage())
        await response(scope, receive, send)


async def _on_failure(request: Request, cause: Exception) -> Response:
    if isinstance(cause, HTTPException):
        problem = f"{cause.detail}: {request.method} {request.scope['path']:.200}. {_PATHS}"
        cause = ApiError(problem, status=cause.status_code)
    if not isinstance(cause, errors.Error | ApiError):
        cause = ApiError("the server has failed; its log has the cause", status=500)
    return replies.error_response(cause)


def create_app(
    models: Iterable[ServedModel],
    *,
    api_keys: Collection[str] = (),
    origins: Collection[str] = (),
    max_answers: int = MAX_ANSWERS,
) -> Starlette:
    """An ASGI application. Without `api_keys`, serve it on loopback only."""
    served, places = _Models(models), _Places(max_answers)
    chat = _Endpoint(served, places, bodies.ChatBody, ChatJob)
    completions = _Endpoint(served, places, bodies.CompletionBody, CompletionJob)
    cors = Middleware(
        CORSMiddleware, allow_origins=list(origins), allow_methods=["*"], allow_headers=["*"]
    )
    return Starlette(
        routes=[
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/models", served.list),
            Route("/v1/models/{name:path}", served.show),
            Route("/health", served.health),
        ],
        middleware=[*([cors] if origins else []), Middleware(Guard, api_keys, origins)],
        exception_handlers=dict.fromkeys(
            (ApiError, errors.Error, HTTPException, Exception), _on_failure
        ),
    )
