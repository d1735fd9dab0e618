"""From an answer's tokens to what may be shown of it so far.

Tokens become whole characters, those are sorted into reasoning, text and tool calls, and the text
is searched for stop strings. Each stage holds back what the next tokens may yet change.
"""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..sequence import Token
from .tool_formats import CALL, CALL_END, Call
from .vocabulary import Vocabulary

THINK, THINK_END = "<think>", "</think>"
Finish = Literal["stop", "length", "tool_calls"]
# Whether the prompt has opened the reasoning, the model may open it, or there is none.
Reasoning = Literal["open", "possible", "none"]


@dataclass(slots=True)
class Spelled:
    token: Token
    offset: int  # of its first character, in all that the answer's tokens spell


@dataclass(slots=True)
class Piece:
    """A stretch of one answer."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[int, Call]] = field(default_factory=list)  # each with its number
    tokens: list[Spelled] = field(default_factory=list)  # only those with log-probabilities
    finish: Finish | None = None

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.calls or self.finish)

    @staticmethod
    def join(pieces: Sequence["Piece"]) -> "Piece":
        return Piece(
            pieces[0].index,
            "".join(each.text for each in pieces),
            "".join(each.reasoning for each in pieces),
            [call for each in pieces for call in each.calls],
            [token for each in pieces for token in each.tokens],
            pieces[-1].finish,
        )


def _undecided_from(text: str, sought: str) -> int:
    """Where the longest ending of `text` begins that `sought` starts with."""
    at = text.find(sought[0], max(len(text) - len(sought) + 1, 0))
    while at >= 0 and not sought.startswith(text[at:]):
        at = text.find(sought[0], at + 1)
    return len(text) if at < 0 else at


class Characters:
    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int] = frozenset()) -> None:
        self._vocabulary, self._hidden = vocabulary, hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.count = 0

    def add(self, token: int, is_last: bool) -> str:
        spelling = b"" if token in self._hidden else self._vocabulary.bytes_of(token)
        text = self._decoder.decode(spelling, is_last)
        self.count += len(text)
        return text


class Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [each for each in stops if each]
        self.held, self.found = "", False

    def add(self, text: str, is_last: bool) -> str:
        text = self.held + text
        matches = [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]
        if matches:  # the first to be complete, so that it is the same however tokens fall
            self.found, cut = True, min(matches)[1]
        elif is_last:
            cut = len(text)
        else:
            cut = min((_undecided_from(text, each) for each in self._stops), default=len(text))
        self.held = text[cut:]
        return text[:cut]


class Sorter:
    """Takes the markup out. The white space around it is the template's, and goes too."""

    def __init__(
        self,
        reasoning: Reasoning = "none",
        read_call: Callable[[str], Call] | None = None,
        one_call: bool = False,
    ) -> None:
        self._read_call, self._one_call = read_call, one_call
        self._state = {"open": self._think, "possible": self._begin, "none": self._speak}[reasoning]
        self._after_tag = reasoning == "open"
        self._held, self._searched, self._gap = "", 0, ""
        self.call_count = 0

    @property
    def is_done(self) -> bool:
        return self._one_call and self.call_count > 0

    def add(self, text: str, is_last: bool, piece: Piece) -> None:
        self._held += text
        while not self.is_done:
            if self._after_tag:
                self._held = self._held.lstrip()
                self._after_tag = not self._held
            if not self._state(is_last, piece):
                break

    def _take_until(self, tag: str, is_last: bool) -> tuple[str, bool]:
        """What is sure to come before the tag, and whether the tag has come."""
        before, found, after = self._held.partition(tag)
        if found:
            self._held, self._gap = after, before[len(before.rstrip()) :]
            return before.rstrip(), True
        sure = before if is_last else before[: _undecided_from(before, tag)].rstrip()
        self._held = before[len(sure) :]
        return sure, False

    # The states. Each tells whether it has handed over to another.

    def _begin(self, is_last: bool, _: Piece) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._state, self._after_tag = start[len(THINK) :], self._think, True
        elif is_last or not THINK.startswith(start):
            self._state = self._speak
        return self._state != self._begin

    def _think(self, is_last: bool, piece: Piece) -> bool:
        text, ended = self._take_until(THINK_END, is_last)
        piece.reasoning += text
        if ended:
            self._state, self._after_tag = self._speak, True
        return ended

    def _speak(self, is_last: bool, piece: Piece) -> bool:
        if not self._read_call:
            piece.text, self._held = self._held, ""
            return False
        text, calls = self._take_until(CALL, is_last)
        piece.text += text
        if calls:
            self._state, self._searched = self._call, 0
        return calls

    def _call(self, is_last: bool, piece: Piece) -> bool:
        """The closing tag may also stand inside an argument. What never becomes a call is text."""
        assert self._read_call
        while (end := self._held.find(CALL_END, self._searched)) >= 0:
            self._searched = end + len(CALL_END)
            try:
                piece.calls.append((self.call_count, self._read_call(self._held[:end])))
            except ValueError:
                continue
            self.call_count += 1
            self._held = self._held[self._searched :]
            self._state, self._after_tag = self._speak, True
            return True
        self._searched = max(self._searched, len(self._held) - len(CALL_END))
        if is_last:
            piece.text += self._gap + CALL + self._held
        return False


class Reader:
    """All the stages, for one answer."""

    def __init__(
        self, index: int, characters: Characters, sorter: Sorter, stops: Stops, scores_end: bool
    ) -> None:
        self._scores_end = scores_end
        self._index, self._characters, self._sorter, self._stops = index, characters, sorter, stops
        self._scored: list[Spelled] = []

    def add(self, token: Token) -> Piece:
        piece, is_last = Piece(self._index), token.end is not None
        if token.logprob is not None and (self._scores_end or token.end != "stop_token"):
            self._scored.append(Spelled(token, self._characters.count))
        self._sorter.add(self._characters.add(token, is_last), is_last, piece)
        piece.text = self._stops.add(piece.text, is_last or self._sorter.is_done)
        if self._stops.found or self._sorter.is_done or token.end == "stop_token":
            piece.finish = "tool_calls" if self._sorter.call_count else "stop"
        elif is_last:
            piece.finish = "length"
        if piece and self._scored:
            piece.tokens = self._take_shown()
        return piece

    def _take_shown(self) -> list[Spelled]:
        """Tokens that lie wholly within a stop string, or what may become one, are not shown."""
        count, held = len(self._scored), len(self._stops.held)
        while held and count and self._scored[count - 1].offset >= self._characters.count - held:
            count -= 1
        shown, self._scored = self._scored[:count], self._scored[count:]
        return shown
