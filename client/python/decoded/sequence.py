"""Sequences, and generating on them. See docs/models.md."""

from __future__ import annotations

import asyncio
import ctypes
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from . import _native, _native_models, _tokens, errors
from ._native import check
from ._native_models import lib
from ._session import Link, wait_in_slices
from ._tokens import Tokens, token_array, whole
from ._worker import Worker

End = Literal["stop_token", "max_tokens", "context"]
_ENDS: tuple[End | None, ...] = (None, "stop_token", "max_tokens", "context")


class Token(int):
    """A token's number, with what else is known of it."""

    end: End | None = None  # on a generation's last token, why it is the last
    logprob: float | None = None
    top_logprobs: Mapping[int, float] | None = None  # the likeliest first


class _Handle:
    """The C sequence, which is for one thread at a time."""

    def __init__(self, link: Link) -> None:
        self.link, self.pointer, self.lock = link, ctypes.c_void_p(), threading.Lock()
        self.turn = 0  # rises whenever a generation is ended

    def use(self, function: Callable[..., int], *arguments: object) -> None:
        _ = self.link.session  # stays open meanwhile
        with self.lock:
            check(function, self.open_pointer(), *arguments)

    def open_pointer(self) -> ctypes.c_void_p:
        if not self.pointer:
            raise errors.BadHandle("the sequence was closed")
        return self.pointer

    def ask(self, function: Callable[..., int], *arguments: object) -> None:
        self.link.session.worker.call(functools.partial(self.use, function, *arguments))

    def cancel(self, turn: int) -> None:
        with self.lock:
            if self.pointer and self.turn == turn:
                lib.dcd_cancel(self.pointer, None)

    def close(self) -> None:
        with self.lock:
            lib.dcd_sequence_close(self.pointer)
            self.pointer = ctypes.c_void_p()

    def later(self, job: Callable[[], None]) -> None:
        if session := self.link.current:
            session.worker.post(job)


class Sequence:
    """From Model.sequence or fork. Only its client can see it."""

    def __init__(self, link: Link, make: Callable[[ctypes.c_void_p], None]) -> None:
        self._handle = _Handle(link)
        handle, closers = self._handle, link.session.closers
        closers[id(handle)] = handle.close
        link.session.worker.call(lambda: make(handle.pointer))
        self._id: int = lib.dcd_sequence_id(handle.pointer)
        self.vocabulary: int = lib.dcd_sequence_vocabulary(handle.pointer)
        self.context: int = lib.dcd_sequence_context(handle.pointer)

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(wait=kind is not KeyboardInterrupt)

    def __del__(self) -> None:
        self.close(wait=False)

    def close(self, wait: bool = True) -> None:
        """Frees it, also while it generates. An event loop can do without the `wait`."""
        session = self._handle.link.current
        if session and (close := session.closers.pop(id(self._handle), None)):
            self._end_generation()
            (session.worker.call if wait else session.worker.post)(close)

    def _end_generation(self) -> None:
        self._handle.turn += 1
        if session := self._handle.link.current:
            session.wakeups.wake([getattr(self, "_id", 0)])

    def _view(self, read: Callable[[Any, int], Any]) -> Any:
        count, _ = ctypes.c_size_t(), self._handle.link.session
        with self._handle.lock:
            return read(lib.dcd_sequence_tokens(self._handle.open_pointer(), count), count.value)

    @property
    def tokens(self) -> list[int]:
        """All that was fed, and all that a generation has given."""
        return list(self._view(lambda tokens, count: tokens[:count]))

    def __len__(self) -> int:
        return int(self._view(lambda _, count: count))

    def __bool__(self) -> bool:
        return True

    @overload
    def feed(self, tokens: Tokens, logits: None = None) -> None: ...
    @overload
    def feed(self, tokens: Tokens, logits: Literal["last", "all"]) -> NDArray[np.float32]: ...
    def feed(self, tokens: Tokens, logits: str | None = None) -> NDArray[np.float32] | None:
        """Appends tokens. With `logits`, it waits for those that follow the last token, as
        [vocabulary], or each token, as [len(tokens), vocabulary]."""
        given = token_array("tokens", tokens)
        if logits not in (None, "last", "all"):
            raise errors.BadArgument(f"logits: got {logits!r}, needs 'last', 'all' or None")
        rows = 0 if logits is None else 1 if logits == "last" else given.size
        # C refuses what is past the context before it writes anything.
        out = np.empty((min(rows, self.context), self.vocabulary), np.float32)
        arguments = (lib.dcd_feed_logits, given.ctypes, given.size, rows, out.ctypes)
        self._end_generation()
        if logits is None:
            self._handle.ask(*arguments)
            return None
        session, worker = self._handle.link.session, Worker()  # others' work need not wait
        try:
            session.worker.call(lambda: None)
            worker.call(functools.partial(self._handle.use, *arguments))
        finally:
            worker.stop()
        return out[0] if logits == "last" else out

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._end_generation()
        self._handle.ask(lib.dcd_truncate, whole("length", length))

    def fork(self, length: int | None = None) -> Sequence:
        """Another sequence with these tokens, or the first `length`, that shares their cache."""
        kept = len(self) if length is None else whole("length", length)
        return Sequence(
            self._handle.link,
            functools.partial(self._handle.use, lib.dcd_sequence_fork, kept),
        )

    def generate(
        self,
        prompt: Tokens = (),
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_tokens: Tokens | None = None,
        logit_bias: Mapping[int, float] | None = None,
        allowed_tokens: Tokens | None = None,
        mask: Any = None,
        logprobs: bool | int = False,
        prompt_logprobs: bool = False,
    ) -> Generation:
        """Feeds `prompt` and starts generating. The daemon runs on without waiting for the caller.

        `temperature` is 0 (greedy) by default, and 1 beside `top_k`, `top_p` or `min_p`. `logprobs`
        is True, or how many of the likeliest tokens to list as well. With `prompt_logprobs` the
        prompt's tokens come first. `mask` is bool [vocabulary] or its bits as int32, or a function
        that gives one for each token, from the token before it (None at first).
        """
        if temperature is None and (top_k or top_p or min_p):
            temperature = 1.0
        settings = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "repetition_penalty": repetition_penalty,
        }
        top = 0 if isinstance(logprobs, bool) else logprobs
        request = _native_models.Generation(
            size=ctypes.sizeof(_native_models.Generation),
            max_tokens=0 if max_tokens is None else whole("max_tokens", max_tokens),
            sampling=_tokens.sampling(settings),
            seeded=seed is not None,
            seed=0 if seed is None else _tokens.seed_of(seed),
            mask_each=callable(mask),
            logprobs=logprobs is not False or bool(prompt_logprobs),
            top_logprobs=whole("logprobs", top, _native_models.MAX_TOP_LOGPROBS),
            prompt_logprobs=bool(prompt_logprobs),
            prompt_only=max_tokens == 0,
        )
        arrays: dict[str, NDArray[Any]] = {"prompt": token_array("prompt", prompt)}
        request.prompt_count = arrays["prompt"].size
        if stop_tokens is not None:
            arrays["stop_tokens"] = token_array("stop_tokens", stop_tokens)
            request.stop_count = arrays["stop_tokens"].size
        if not isinstance(logit_bias, Mapping | None):
            raise errors.BadArgument("logit_bias: needs a dict from tokens to numbers")
        if logit_bias:
            arrays["bias_tokens"] = token_array("logit_bias", logit_bias)
            arrays["biases"] = np.fromiter(logit_bias.values(), np.float32)
            request.bias_count = len(logit_bias)
        if allowed_tokens is not None:
            mask = self._mask_of(allowed_tokens, mask)
        if mask is not None:
            first = mask(None) if callable(mask) else mask
            arrays["mask"] = _tokens.mask_bits(first, self.vocabulary)
        for name, array in arrays.items():
            setattr(request, name, array.ctypes.data)
        request.arrays = arrays  # for as long as a job may read them

        unscored = request.prompt_count if prompt_logprobs else 0
        if max_tokens == 0 and not unscored:
            self.feed(arrays["prompt"])
            return Generation(self, request, None, 0, "max_tokens")
        self._end_generation()
        made = Generation(self, request, mask if callable(mask) else None, unscored, None)
        self._handle.ask(lib.dcd_generate, request)
        return made

    def _mask_of(self, allowed_tokens: Tokens, mask: Any) -> NDArray[np.bool_]:
        allowed, vocabulary = token_array("allowed_tokens", allowed_tokens), self.vocabulary
        if mask is not None:
            raise errors.BadArgument("give allowed_tokens or a mask, not both")
        if (wrong := allowed[(allowed < 0) | (allowed >= vocabulary)]).size:
            raise errors.BadArgument(
                f"allowed_tokens: {wrong[0]} is outside the vocabulary, 0 to {vocabulary - 1}"
            )
        return np.bincount(allowed, minlength=vocabulary) > 0


class Generation:
    """The tokens as they come, for `for` and `async for`. Dropping or closing it, or changing its
    sequence, ends it at the last token that it gave."""

    def __init__(
        self,
        sequence: Sequence,
        request: _native_models.Generation,
        mask: Callable[[Token], Any] | None,
        unscored: int,
        end: End | None,
    ) -> None:
        self.sequence, self.end = sequence, end  # `end` is set with the last token
        self._handle, self._turn = sequence._handle, sequence._handle.turn
        self._scored, self._mask, self._unscored = bool(request.logprobs), mask, unscored
        self._unmasked: Token | None = None  # the next token waits for a mask, after this one
        self._masking = threading.Lock()
        self._token, self._failure = _native_models.Token(), _native.Failure()

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        """Never waits."""
        if self._is_running():
            self.sequence._end_generation()
            self._handle.later(functools.partial(self._handle.cancel, self._handle.turn))

    def _is_running(self) -> bool:
        return self.end is None and self._turn == self._handle.turn

    def _send_mask(self) -> None:
        with self._masking:  # the thread of a wait that was cancelled may still be here
            if self._mask and self._unmasked is not None:
                bits = _tokens.mask_bits(self._mask(self._unmasked), self.sequence.vocabulary)
                self._unmasked = None
                self._handle.ask(self._allow, bits)

    def _allow(self, pointer: ctypes.c_void_p, bits: NDArray[np.uint8], error: object) -> int:
        """Never for a later generation of the sequence."""
        return int(lib.dcd_allow(pointer, bits.ctypes, error)) if self._is_running() else 0

    def _poll(self, milliseconds: int) -> int:
        _ = self._handle.link.session  # stays open meanwhile
        with self._handle.lock:
            pointer = self._handle.open_pointer()
            return int(lib.dcd_next(pointer, milliseconds, self._token, self._failure))

    def _take(self, code: int) -> Token:
        if code:
            raise self._failure.exception()
        got = self._token
        token = Token(got.id)
        if got.end:
            token.end = self.end = _ENDS[got.end]
        if self._scored:
            token.logprob, count = got.logprob, got.top_count
            token.top_logprobs = dict(zip(got.top_ids[:count], got.top_logprobs, strict=False))
        if self._unscored:
            self._unscored -= 1
        elif self._mask:
            self._unmasked = token
        return token

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> Token:
        if not self._is_running():
            raise StopIteration
        self._send_mask()
        return self._take(wait_in_slices(self._poll, None))

    def __aiter__(self) -> Generation:
        return self

    async def __anext__(self) -> Token:
        if self._unmasked is not None and self._is_running():
            await asyncio.to_thread(self._send_mask)
        while self._is_running():
            wakeups = self._handle.link.session.wakeups
            with wakeups.expect(self.sequence._id) as news:
                if (code := self._poll(0)) != _native.TIMEOUT:
                    return self._take(code)
                wakeups.serve(self._handle.link.session)
                await news
        raise StopAsyncIteration
