"""/v1/completions: a prompt goes to the model as it is written."""

from typing import Any

import numpy as np

from ..sequence import Token
from . import logprobs
from .answers import Job
from .bodies import MAX_CHOICES, CompletionBody
from .failures import ApiError
from .grammar import Rules
from .reading import Characters, Piece, Spelled
from .served import Prompt, ServedModel

_DEFAULT_MAX_TOKENS = 16  # OpenAI's
_MAX_ECHOED_SCORES = 1 << 21


class CompletionJob(Job):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    scores_end = True
    body: CompletionBody

    def __init__(self, served: ServedModel, body: CompletionBody) -> None:
        super().__init__(served, body)
        if (count := len(body.prompt) * body.n) > MAX_CHOICES:
            raise ApiError(f"asks for {count} answers, and the limit is {MAX_CHOICES}", "prompt")
        if self.settings["max_tokens"] is None:
            self.settings["max_tokens"] = _DEFAULT_MAX_TOKENS
        if body.logprobs is not None:
            self.settings.update(logprobs=body.logprobs, prompt_logprobs=body.echo)
        self._texts: list[str] = []
        for given in body.prompt:
            self._add_prompt(given)
        if body.echo and body.logprobs is not None:
            scores = sum(len(each.tokens) for each in self.prompts) * body.n * (body.logprobs + 1)
            if scores > _MAX_ECHOED_SCORES:
                problem = (
                    f"asks for {scores} scores of prompts, and the limit is {_MAX_ECHOED_SCORES}"
                )
                raise ApiError(problem, "logprobs")
        if (schema := body.response_format.definition) is not None:
            rules = Rules(served.vocabulary)
            self.constrain(rules.compile(rules.json(schema), [schema], "response_format"))

    def _add_prompt(self, given: str | list[int]) -> None:
        if isinstance(given, str):
            tokens = self.encode("prompt", given, self.body.add_special_tokens).ids
        else:
            self.check_length("prompt", len(tokens := given))
        self.check_tokens("prompt", tokens)
        self.prompts.append(Prompt(np.array(tokens, np.int32), (len(tokens),)))
        if not isinstance(given, str):
            given = b"".join(map(self.served.vocabulary.bytes_of, tokens)).decode(errors="replace")
        self._texts.append(given)

    def opening(self, index: int, scored_prompt: list[Token]) -> Piece | None:
        if not self.body.echo:
            return None
        text, characters = self._texts[index // self.body.n], Characters(self.served.vocabulary)
        tokens = []
        for token in scored_prompt:
            tokens.append(Spelled(token, characters.count))
            characters.add(token, token is scored_prompt[-1])
        # The tokenizer may have put something in front. Offsets count from the prompt's end.
        for each in tokens:
            each.offset = max(each.offset - characters.count, -len(text))
        return Piece(index, text, tokens=tokens)

    def whole_choice(self, piece: Piece) -> dict[str, Any]:
        scores = None
        if self.body.logprobs is not None:
            start = len(self._texts[piece.index // self.body.n])
            tokens = [Spelled(each.token, start + each.offset) for each in piece.tokens]
            scores = logprobs.for_completion(self.served.vocabulary, tokens)
        return {
            "index": piece.index,
            "text": piece.text,
            "logprobs": scores,
            "finish_reason": piece.finish,
        }

    def chunk_choices(self, piece: Piece) -> list[dict[str, Any]]:
        return [self.whole_choice(piece)]
