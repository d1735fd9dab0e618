"""Holding an answer to a grammar: llguidance says which tokens may come next, as a mask."""

import json
import re
from collections.abc import Callable

import llguidance
import numpy as np
from numpy.typing import NDArray

from . import schemas
from .failures import ApiError
from .vocabulary import Vocabulary

Masks = Callable[[int | None], NDArray[np.int32]]

MAX_GRAMMAR_LENGTH = 1 << 20

# Left free to write white space, a model may never write anything else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# Where a grammar leaves no choice, llguidance tokenises the text itself, and would make a token's
# spelling into that token. With this option the model chooses how to spell it.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """Builds a grammar in llguidance's Lark syntax. Each method gives an expression of it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._length = vocabulary, 0
        self._names: dict[tuple[str, str], str] = {}

    def _define(self, kind: str, body: str, option: str = "") -> str:
        self._length += len(body)
        if self._length > MAX_GRAMMAR_LENGTH:
            raise ApiError(f"the schemas make a grammar of over {MAX_GRAMMAR_LENGTH >> 20} MiB")
        return self._names.setdefault((option, body), f"{kind}{len(self._names)}")

    def named(self, expression: str) -> str:
        return self._define("rule", expression)

    def json(self, schema: schemas.Schema, is_strict: bool = True) -> str:
        """Unless it `is_strict`, keywords that cannot be enforced are passed over."""
        options = _JSON_STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self._define("json", "%json " + json.dumps({**schema, "x-guidance": options}))

    def literal(self, text: str) -> str:
        """A tag that is one token of the vocabulary has to be named by its number."""
        added = self._vocabulary.added
        parts = filter(None, re.split(r"(</?\w+>)", text))
        return " ".join(f"<[{added[each]}]>" if each in added else quoted(each) for each in parts)

    def text_without(self, *tags: str) -> str:
        others = (f"~({_ANY_TEXT} {quoted(tag)} {_ANY_TEXT})" for tag in tags)
        return self._define("TEXT", " & ".join([_ANY_TEXT, *others]))

    def text_until(self, tag: str, but: str | None = None) -> str:
        """Any text and then the tag. The text never holds `but`."""
        banned = [but] if but else []
        if tag in self._vocabulary.added:
            return f"{self.text_without(tag, *banned)} {self.literal(tag)}"
        return self._define("until", f"{self.text_without(*banned)} {quoted(tag)}", "[lazy]")

    def compile(self, start: str, given: list[schemas.Schema], param: str) -> "Grammar":
        """`given` are the request's schemas, and `param` is the field that gets the blame."""
        lines = [f"{name}{option}: {body}" for (option, body), name in self._names.items()]
        if cause := schemas.past_limits(given):
            raise ApiError(f"the schema cannot be enforced: {cause}", param)
        text = json.dumps(given, ensure_ascii=False)
        if '"pattern' in text or self._vocabulary.defuse.finds(text):
            lines.append(_NO_FORCING)
        return Grammar(self._vocabulary, "\n".join([f"start: {start}", *lines]), param)


class Grammar:
    def __init__(self, vocabulary: Vocabulary, lark: str, param: str) -> None:
        self._words, self._param = -(-vocabulary.size // 32), param
        self._matcher = llguidance.LLMatcher(
            vocabulary.for_grammars,
            llguidance.LLMatcher.grammar_from_lark(lark),
            log_level=0,
            limits=_LIMITS,
        )
        self._check(self._matcher)

    def _check(self, matcher: llguidance.LLMatcher) -> None:
        if matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error())
            cause = re.split(r"\n *\d+ \| |\n<", cause)[0]  # without the grammar's own text
            raise ApiError(f"the schema cannot be enforced: {cause.strip()[:500]}", self._param)

    def masks(self) -> Masks:
        """For one answer, as Sequence.generate takes it."""
        matcher = self._matcher.deep_copy()

        def next_mask(last: int | None) -> NDArray[np.int32]:
            if last is not None:
                matcher.consume_token(last)
            bits = matcher.compute_bitmask()
            self._check(matcher)
            return np.frombuffer(bits, np.int32, self._words)

        return next_mask
