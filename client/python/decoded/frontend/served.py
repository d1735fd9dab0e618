"""One model as the frontend serves it: its text files, its connection and its kept sequences."""

import asyncio
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import errors
from ..client import Client
from ..model import Model
from ..sequence import Generation
from .bodies import Sampling, check
from .failures import ApiError, SetupError
from .files import read_object
from .kept import Entry, Kept, TokenArray
from .template import load_template
from .vocabulary import Vocabulary

# Settings of generation_config.json that we lack, with the value that asks for nothing.
_LACKING = {"num_beams": 1, "typical_p": 1} | dict.fromkeys(
    "bad_words_ids begin_suppress_tokens epsilon_cutoff eta_cutoff min_length min_new_tokens "
    "no_repeat_ngram_size sequence_bias stop_strings suppress_tokens".split(),
    0,
)


@dataclass(frozen=True)
class Prompt:
    tokens: TokenArray
    landmarks: tuple[int, ...] = ()  # lengths at which later prompts are likely to branch off


@dataclass(frozen=True)
class Run:
    generation: Generation
    entry: Entry


def _default_sampling(folder: Path, model: Model) -> dict[str, Any]:
    """OpenAI's temperature, unless the checkpoint says otherwise."""
    stated = read_object(path := folder / "generation_config.json")
    if asked := [key for key, idle in _LACKING.items() if (stated.get(key) or idle) != idle]:
        warnings.warn(f"these settings of {path} are not applied: {', '.join(asked)}", stacklevel=1)
    try:
        defaults = {"temperature": 1.0} | model.sampling | check(Sampling, stated).sampling()
    except ApiError as cause:
        raise SetupError(f"{path}: {cause}") from None
    return defaults | {"temperature": 0.0} if stated.get("do_sample") is False else defaults


class ServedModel:
    """From open_models. Whatever waits for the daemon runs on its one thread, in order."""

    def __init__(
        self,
        name: str,
        folder: Path,
        connect: Callable[[], Client],
        attach: Callable[[Client], Model],
    ) -> None:
        """`attach` finds or adds the model, and does so again if the daemon has started anew."""
        self.name, self.created = name, int(time.time())
        self._connect, self._attach, self._client = connect, attach, connect()
        self._model = attach(self._client)
        self.context = self._model.context
        self.is_recurrent = self._model.is_recurrent
        self.vocabulary = Vocabulary(folder, self._model.vocabulary, self._model.end_tokens)
        self.template = load_template(folder, self.vocabulary)
        self.sampling = _default_sampling(folder, self._model)
        self._kept, self._thread = Kept(), ThreadPoolExecutor(1, "decoded")
        self._last_failure = (0.0, "")  # to connect: its time and its cause

    def _reconnect(self, asked_at: float) -> Model:
        """An attempt can take seconds, so its failure holds for all who have waited behind it."""
        if asked_at < self._last_failure[0]:
            raise errors.Disconnected(self._last_failure[1])
        self._kept.clear()
        self._client.close()
        try:
            client = self._connect()
        except errors.Disconnected as cause:
            self._last_failure = (time.monotonic(), str(cause))
            raise
        model, self._client = self._attach(client), client
        return model

    def _current_model(self, asked_at: float) -> Model:
        try:
            model = self._client.model(self._model.name)
        except (errors.Disconnected, errors.Expired):
            model = self._reconnect(asked_at)
        if (model.source, model.vocabulary) != (self._model.source, self._model.vocabulary):
            raise SetupError(f"'{model.name}' is now another checkpoint: restart the frontend")
        self._model, self.context = model, model.context
        return model

    async def check(self) -> None:
        """Raises what a request would, if the daemon or the model is gone."""
        await asyncio.wrap_future(self._thread.submit(self._current_model, time.monotonic()))

    def start(self, owner: str, prompt: Prompt, settings: Mapping[str, Any]) -> Future[Run]:
        """`settings` are for Sequence.generate. Every start needs its `end`."""
        return self._thread.submit(self._start, time.monotonic(), owner, prompt, settings)

    def _start(
        self, asked_at: float, owner: str, prompt: Prompt, settings: Mapping[str, Any]
    ) -> Run:
        model, tokens = self._current_model(asked_at), prompt.tokens
        if settings.get("prompt_logprobs"):  # the daemon scores only what it reads
            entry = Entry(owner, model.sequence(), tokens, len(tokens), is_running=True)
        else:
            entry = self._kept.open(model, owner, tokens, prompt.landmarks)
        try:
            generation = entry.sequence.generate(tokens[len(entry.sequence) :], **settings)
        except BaseException:
            self._kept.give_up(entry)
            raise
        self._kept.add(entry)
        return Run(generation, entry)

    def end(self, started: Future[Run], generated: list[int] | None) -> None:
        """Keeps the sequence of a whole answer, and frees that of one given up. Never waits."""

        def job() -> None:
            if started.cancelled() or started.exception():
                return
            run = started.result()
            run.generation.close()
            if generated is None:
                self._kept.give_up(run.entry)
            else:
                self._kept.finish(run.entry, generated)

        started.cancel()
        self._thread.submit(job)
