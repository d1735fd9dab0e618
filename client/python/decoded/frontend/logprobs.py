"""Log-probabilities, in the shapes of OpenAI's two endpoints."""

import math
from collections.abc import Sequence
from typing import Any

from .reading import Spelled
from .vocabulary import Vocabulary

_LEAST = -9999.0  # JSON has no infinity


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def for_chat(vocabulary: Vocabulary, tokens: Sequence[Spelled]) -> dict[str, Any]:
    def describe(token: int, logprob: float) -> dict[str, Any]:
        spelling = vocabulary.bytes_of(token)
        return {"token": _name(spelling), "logprob": max(logprob, _LEAST), "bytes": list(spelling)}

    content = []
    for token in (each.token for each in tokens):
        assert token.logprob is not None and token.top_logprobs is not None
        top = [describe(*each) for each in token.top_logprobs.items()]
        content.append(describe(token, token.logprob) | {"top_logprobs": top})
    return {"content": content, "refusal": None}


def for_completion(vocabulary: Vocabulary, tokens: Sequence[Spelled]) -> dict[str, Any]:
    names, values, tops = [], list[float | None](), list[dict[str, float] | None]()
    for token in (each.token for each in tokens):
        assert token.logprob is not None and token.top_logprobs is not None
        names.append(_name(vocabulary.bytes_of(token)))
        if math.isnan(token.logprob):  # nothing came before it
            values.append(None)
            tops.append(None)
            continue
        top: dict[str, float] = {}
        for other, logprob in (*token.top_logprobs.items(), (token, token.logprob)):
            top.setdefault(_name(vocabulary.bytes_of(other)), max(logprob, _LEAST))
        values.append(max(token.logprob, _LEAST))
        tops.append(top)
    offsets = [each.offset for each in tokens]
    return {"tokens": names, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets}
