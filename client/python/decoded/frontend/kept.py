"""The sequences of earlier requests, which later ones fork so as to feed only what is new.

Keeping one costs no device memory that is wanted elsewhere: when the pool is full, the daemon drops
the caches of idle sequences.

Attention's cache can be forked at any token. A recurrent state can be forked only where it stands,
and the next turn seldom begins with all of this one, as templates drop the reasoning. So such a
model also keeps a *landmark*: a sequence that stops where later prompts are likely to branch off.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .. import errors
from ..model import Model
from ..sequence import Sequence

MAX_SEQUENCES, MAX_TOKENS = 512, 1 << 23
_WORTH_A_LANDMARK = 64  # tokens that two prompts turn out to share

TokenArray = NDArray[np.int32]


@dataclass(eq=False)
class Entry:
    owner: str
    sequence: Sequence
    tokens: TokenArray
    prompt_length: int | None  # None for a landmark
    is_running: bool = False
    reused: int = 0  # tokens of the prompt that it had from others
    landmarks: list["Entry"] = field(default_factory=list)  # made for it, while it is running


def _shared(a: TokenArray, b: TokenArray) -> int:
    length = min(len(a), len(b))
    differences = a[:length] != b[:length]
    return int(differences.argmax()) if differences.any() else length


def _forkable(entry: Entry, shared: int, prompt_length: int) -> int:
    """Of the shared tokens, how many a recurrent state need not read again."""
    if entry.prompt_length is None:
        return shared if shared == len(entry.tokens) else 0
    if shared == len(entry.tokens) < prompt_length and not entry.is_running:
        return shared
    # The daemon has a copy of the state from the end of the entry's prompt.
    return entry.prompt_length if entry.prompt_length <= min(shared, prompt_length - 1) else 0


class Kept:
    """One model's. It is for one thread."""

    def __init__(self) -> None:
        self._entries: dict[Entry, None] = {}  # the least recently used first

    def open(self, model: Model, owner: str, prompt: TokenArray, landmarks: Iterable[int]) -> Entry:
        """Its sequence has a beginning of the prompt. Feed it the rest, and then `add` it."""
        parent, reused, shared = self._best(owner, prompt, model.is_recurrent)
        try:
            sequence = parent.sequence.fork(reused) if parent else model.sequence()
        except errors.NotFound:  # the model was removed, and has been added again
            self.clear()
            sequence, reused = model.sequence(), 0
        reused_cache = min(reused, len(prompt) - 1)  # an answer begins with a pass over the last
        entry = Entry(owner, sequence, prompt, len(prompt), is_running=True, reused=reused_cache)
        found = [shared] if shared >= reused + _WORTH_A_LANDMARK else []
        for length in sorted({*landmarks, *found}) if model.is_recurrent else ():
            if length > (fed := len(entry.sequence)):
                entry.sequence.feed(prompt[fed:length])
                entry.landmarks.append(Entry(owner, entry.sequence, prompt[:length], None))
                entry.sequence = entry.sequence.fork()
        return entry

    def _best(
        self, owner: str, prompt: TokenArray, is_recurrent: bool
    ) -> tuple[Entry | None, int, int]:
        """Also gives what it saves, and the most that any entry shares with the prompt."""
        best, saved, longest = None, 0, 0
        for entry in reversed(self._entries):
            could_save_more = saved < min(len(entry.tokens), len(prompt))
            if entry.owner == owner and could_save_more and entry.tokens[saved] == prompt[saved]:
                shared = _shared(entry.tokens, prompt)
                longest = max(longest, shared)
                saves = _forkable(entry, shared, len(prompt)) if is_recurrent else shared
                if saves > saved:
                    best, saved = entry, saves
        if best:
            self._entries[best] = self._entries.pop(best)
        return best, saved, longest

    def add(self, entry: Entry) -> None:
        self._entries.update(dict.fromkeys([*entry.landmarks, entry]))

    def finish(self, entry: Entry, generated: list[int]) -> None:
        """Keeps an answer, in place of those that it goes on from."""
        entry.tokens = np.append(entry.tokens, np.array(generated, np.int32))
        count = tokens = 0
        for other in [each for each in reversed(self._entries) if not each.is_running]:
            count, tokens = count + 1, tokens + len(other.tokens)
            if count >= MAX_SEQUENCES or tokens > MAX_TOKENS or self._outdates(entry, other):
                self._discard(other)
        entry.is_running, entry.landmarks = False, []

    def give_up(self, entry: Entry) -> None:
        for each in (entry, *entry.landmarks):
            self._discard(each)

    @staticmethod
    def _outdates(new: Entry, old: Entry) -> bool:
        length = len(old.tokens)
        return (
            old.owner == new.owner
            and old.prompt_length is not None
            and length <= len(new.tokens)
            and old.tokens[-1] == new.tokens[length - 1]
            and _shared(old.tokens, new.tokens) == length
        )

    def _discard(self, entry: Entry) -> None:
        self._entries.pop(entry, None)
        entry.sequence.close(wait=False)

    def clear(self) -> None:
        for entry in list(self._entries):
            self._discard(entry)
