"""Between text and tokens.

The tokenizer finds the spellings of its added tokens, such as <|im_end|>, before it does anything
else. To keep one as text, a Defuser puts a secret into it, which the next stage takes out again.
"""

import itertools
import json
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import llguidance
import tokenizers

from .failures import SetupError
from .files import read_object

# Digits, since a template may change the case of text or write it as JSON.
_SECRET = str(10**23 + secrets.randbelow(9 * 10**23))
_COUNTED_AT_ONCE = 1 << 16  # characters
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def _any_of(words: Iterable[str]) -> str:
    """A pattern that branches letter by letter, so that a thousand words cost no more than one."""
    branches = []
    for first, group in itertools.groupby(sorted(words), lambda word: word[:1]):
        if not first:
            return ""
        branches.append(re.escape(first) + _any_of(word[1:] for word in group))
    return "".join(branches) if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


class Defuser:
    """Keeps these spellings as text, in any string of a JSON value."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._pattern = re.compile(_any_of(spellings))

    def finds(self, text: str) -> bool:
        return bool(self._pattern.search(text))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(lambda found: found[0][0] + _SECRET + found[0][1:], value)
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        return [self(each) for each in value] if isinstance(value, list) else value


def without_secret(text: str) -> str:
    return text.replace(_SECRET, "")


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _is_markup(spelling: str, is_special: bool) -> bool:
    """Not all makers call their markup special: <tool_call> is not, nor DeepSeek's <｜User｜>."""
    return is_special or (spelling.startswith("<") and spelling.endswith(">"))


def _place_spaces(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Llama 2's file puts a space after every added token. Its config may say otherwise."""
    scheme = "always" if config.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
        "▁", "never" if config.get("add_prefix_space") is False else scheme, split=False
    )


def _load(description: dict[str, Any], config: dict[str, Any]) -> tokenizers.Tokenizer:
    for token in description.get("added_tokens", ()):
        if _is_markup(token["content"], token["special"]):
            token["normalized"] = False  # or it is found once the secret is out
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and description["model"].get("byte_fallback"):
        _place_spaces(tokenizer, config)
    added = config.get("added_tokens_decoder") or {}
    listed = sorted(added.items(), key=lambda item: int(item[0]))
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(token["content"], special=token["special"], normalized=False)
            for _, token in listed
            if tokenizer.token_to_id(token["content"]) is None
        ]
    )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class Vocabulary:
    def __init__(self, folder: Path, size: int, end_tokens: Iterable[int]) -> None:
        """`size` and `end_tokens` are the model's."""
        description = read_object(folder / "tokenizer.json")
        config = read_object(folder / "tokenizer_config.json")
        named = read_object(folder / "special_tokens_map.json") | config
        # For templates: bos_token and its like.
        self.named: dict[str, str] = {
            key: spelling
            for role in _ROLES
            if (spelling := _spelling(named.get(key := f"{role}_token")))
        }
        try:
            self._tokenizer = _load(description, config)
            eos = self._tokenizer.token_to_id(self.named.get("eos_token", ""))
            self.end_tokens = sorted({*end_tokens, *([] if eos is None or eos >= size else [eos])})
            self.for_grammars = llguidance.LLTokenizer(
                self._tokenizer.to_str(),
                max(size, self._tokenizer.get_vocab_size()),
                self.end_tokens or None,
            )
        except Exception as cause:  # tokenizers raises nothing narrower
            raise SetupError(f"cannot use {folder / 'tokenizer.json'}: {cause}") from None
        stages = [tokenizers.normalizers.Replace(_SECRET, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = tokenizers.normalizers.Sequence(list(filter(None, stages)))
        added = self._tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: number for number, token in added.items()}
        self.markup = {t.content for t in added.values() if _is_markup(t.content, t.special)}
        self.defuse = Defuser(self.markup)
        self.special: dict[str, int] = {t.content: n for n, t in added.items() if t.special}
        # llguidance keeps the byte 0xFF to mark added tokens with, so it can spell neither.
        last_byte = self._tokenizer.token_to_id("<0xFF>") or self._tokenizer.token_to_id("ÿ")
        self._spellings = {last_byte: b"\xff"}
        self._spellings |= {number: text.encode() for text, number in self.added.items()}
        self.size = size

    def bytes_of(self, token: int) -> bytes:
        """A token may hold part of a character. One that only the model has is empty."""
        if self._tokenizer.id_to_token(token) is None:
            return b""
        return self._spellings.get(token) or self.for_grammars.decode_bytes([token])

    def encode(self, text: str, most: int, add_special: bool = False) -> tokenizers.Encoding | None:
        """None as soon as it is plain that there are more than `most` tokens."""
        if len(text) > max(most, _COUNTED_AT_ONCE):
            count = 0
            for start in range(0, len(text), _COUNTED_AT_ONCE):
                count += len(self._encode(text[start : start + _COUNTED_AT_ONCE], False))
                if count > most + most // 16 + 256:  # each cut may have added some
                    return None
        return self._encode(text, add_special)

    def _encode(self, text: str, add_special: bool) -> tokenizers.Encoding:
        # Only the form for batches lets other threads run meanwhile.
        return self._tokenizer.encode_batch([text], add_special_tokens=add_special)[0]
