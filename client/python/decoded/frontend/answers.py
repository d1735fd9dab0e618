"""Running a request's answers side by side, whichever endpoint it came to."""

import abc
import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar

from tokenizers import Encoding

from ..sequence import Token
from .bodies import Body
from .failures import ApiError, too_long
from .grammar import Grammar
from .reading import Characters, Piece, Reader, Sorter, Stops
from .served import Prompt, Run, ServedModel

_WAITING_PIECES = 256  # beyond these, a slow client's tokens wait in the daemon


class Job(abc.ABC):
    """A request that has been checked and made into prompts. Each prompt gets `n` answers."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    scores_end: ClassVar[bool] = False  # whether `logprobs` has the token that ended the answer

    def __init__(self, served: ServedModel, body: Body) -> None:
        self.served, self.body = served, body
        self.prompts: list[Prompt] = []
        self.grammar: Grammar | None = None
        vocabulary = served.vocabulary
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            self.check_tokens(name, list(getattr(body, name) or ()))
        ends = [] if body.ignore_eos else vocabulary.end_tokens
        self.settings: dict[str, Any] = served.sampling | body.sampling()
        self.settings.update(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop_tokens=sorted({*ends, *body.stop_token_ids}),
            logit_bias=body.logit_bias,
            allowed_tokens=body.allowed_token_ids,
        )
        sought = "\0".join(body.stop)
        unsought = (token for text, token in vocabulary.special.items() if text not in sought)
        self.hidden = frozenset({*unsought, *self.settings["stop_tokens"]})

    @property
    def count(self) -> int:
        return len(self.prompts) * self.body.n

    def check_tokens(self, param: str, tokens: Sequence[int]) -> None:
        size = self.served.vocabulary.size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise ApiError(f"{token} is outside the vocabulary, 0 to {size - 1}", param)

    def check_length(self, param: str, length: int) -> None:
        context, wanted = self.served.context, self.settings["max_tokens"]
        if length == 0:
            raise ApiError("is empty, and the model needs a token to go on from", param)
        if length + (1 if wanted is None else wanted) > context:
            answer = "at least 1" if wanted is None else f"max_tokens = {wanted}"
            asked = f"the prompt's {length} tokens and {answer} for the answer are more"
            raise too_long(param, context, asked)

    def encode(self, param: str, text: str, add_special: bool = False) -> Encoding:
        encoding = self.served.vocabulary.encode(text, self.served.context, add_special)
        if encoding is None:
            raise too_long(param, self.served.context, "the prompt alone has more")
        self.check_length(param, len(encoding))
        return encoding

    def constrain(self, grammar: Grammar) -> None:
        for name in ("allowed_token_ids", "ignore_eos"):
            if getattr(self.body, name):
                raise ApiError("cannot be used while a schema or a tool call is enforced", name)
        self.grammar = grammar

    def sorter(self) -> Sorter:
        return Sorter()

    def opening(self, index: int, scored_prompt: list[Token]) -> Piece | None:
        """What comes before an answer's own tokens."""
        return None

    @abc.abstractmethod
    def whole_choice(self, piece: Piece) -> dict[str, Any]: ...

    @abc.abstractmethod
    def chunk_choices(self, piece: Piece) -> list[dict[str, Any]]: ...


class Answers:
    """From `running`."""

    def __init__(self, job: Job) -> None:
        self._job, self.count = job, job.count
        self._pieces: asyncio.Queue[Piece | Exception] = asyncio.Queue(_WAITING_PIECES)
        self.generated: dict[int, list[int]] = {}  # of those that have finished
        self.reused = 0

    def start(self, owner: str, index: int) -> Future[Run]:
        job = self._job
        number, choice = divmod(index, job.body.n)
        seed = None if job.body.seed is None else job.body.seed + choice
        mask = job.grammar.masks() if job.grammar else None
        return job.served.start(
            owner, job.prompts[number], job.settings | {"seed": seed, "mask": mask}
        )

    async def read(self, index: int, run: Run) -> None:
        try:
            await self._read(index, run)
        except Exception as failure:
            await self._pieces.put(failure)

    async def _read(self, index: int, run: Run) -> None:
        job, generated = self._job, list[int]()
        scored = len(run.entry.tokens) if job.settings.get("prompt_logprobs") else 0
        opening = job.opening(index, [await anext(run.generation) for _ in range(scored)])
        if opening is not None:
            await self._pieces.put(opening)
        characters = Characters(job.served.vocabulary, job.hidden)
        reader = Reader(index, characters, job.sorter(), Stops(job.body.stop), job.scores_end)
        piece = Piece(index, finish="length" if job.settings["max_tokens"] == 0 else None)
        async for token in run.generation:
            generated.append(token)
            if (piece := reader.add(token)).finish:
                break
            if piece:
                await self._pieces.put(piece)
        if not piece.finish:
            raise ApiError("the connection to the daemon was lost", status=503)
        run.generation.close()
        self.generated[index] = generated
        await self._pieces.put(piece)

    async def batches(self) -> AsyncIterator[list[Piece]]:
        """The pieces of all the answers, as many at a time as are ready."""
        unfinished = self.count
        while unfinished:
            ready = [await self._pieces.get()]
            ready += [self._pieces.get_nowait() for _ in range(self._pieces.qsize())]
            pieces = [each for each in ready if isinstance(each, Piece)]
            unfinished -= sum(piece.finish is not None for piece in pieces)
            yield pieces
            for each in ready:
                if isinstance(each, Exception):
                    raise each

    def usage(self) -> dict[str, Any]:
        read = sum(len(prompt.tokens) for prompt in self._job.prompts)
        written = sum(map(len, self.generated.values()))
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": self.reused},
        }


@contextlib.asynccontextmanager
async def running(job: Job, owner: str) -> AsyncIterator[Answers]:
    """Entered once the daemon has taken every answer. Leaving ends those that still run."""
    answers = Answers(job)
    started, readers = list[Future[Run]](), list[asyncio.Task[None]]()
    try:
        for index in range(answers.count):
            started.append(answers.start(owner, index))
            run = await asyncio.wrap_future(started[-1])
            answers.reused += run.entry.reused if index % job.body.n == 0 else 0
            readers.append(asyncio.create_task(answers.read(index, run)))
        yield answers
    finally:
        for reader in readers:
            reader.cancel()
        for index, each in enumerate(started):
            job.served.end(each, answers.generated.get(index))
