"""Users' tokens, masks and settings, as C takes them. ctypes would wrap what is out of range."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrays, errors
from ._native_models import Sampling

Tokens = Iterable[int]


def _as_numpy(values: Any) -> NDArray[Any]:
    if _arrays.is_torch(values):
        values = values.cpu().numpy()
    is_whole = isinstance(values, np.ndarray | list | tuple) or not isinstance(values, Iterable)
    return np.asarray(values if is_whole else list(values))


def token_array(name: str, tokens: Tokens) -> NDArray[np.int32]:
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise errors.BadArgument(f"{name}: got {type(tokens).__name__}, needs token numbers")
    given = _as_numpy(tokens)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise errors.BadArgument(
            f"{name}: got {given.dtype} {list(given.shape)}, needs one list of token numbers"
        )
    made = np.ascontiguousarray(given, np.int32)
    if (wrong := np.flatnonzero(made != given)).size:
        raise errors.BadArgument(
            f"{name}[{wrong[0]}] = {given[wrong[0]]} is outside the vocabulary"
        )
    return made


def mask_bits(mask: Any, vocabulary: int) -> NDArray[np.uint8]:
    given, words = _as_numpy(mask), -(-vocabulary // 32)
    if given.dtype == np.bool_ and given.shape == (vocabulary,):
        return np.packbits(np.pad(given, (0, 32 * words - vocabulary)), bitorder="little")
    if given.dtype in (np.int32, np.uint32) and given.size == words:
        return np.array(given).reshape(-1).view(np.uint8)
    raise errors.BadArgument(
        f"mask: got {given.dtype} {list(given.shape)}, needs bool [{vocabulary}], or its bits as "
        f"int32 [{words}]"
    )


def whole(name: str, value: object, most: int = 2**31 - 1) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) <= most:
        raise errors.BadArgument(f"{name}: got {value!r}, needs a whole number from 0 to {most}")
    return int(value)


def seed_of(value: object) -> int:
    if not isinstance(value, numbers.Integral):
        raise errors.BadArgument(f"seed: got {value!r}, needs a whole number")
    return int(value) % 2**64


def sampling(settings: dict[str, Any]) -> Sampling:
    """None leaves a setting off. C spells that 0, which users may mean as a value."""
    made = Sampling()
    for name, value in settings.items():
        if not hasattr(Sampling, name):
            raise errors.BadArgument(f"there is no sampling setting '{name}'")
        if value is None:
            continue
        if not isinstance(value, numbers.Real):
            raise errors.BadArgument(f"{name}: got {value!r}, needs a number")
        setattr(made, name, whole(name, value) if name == "top_k" else value)
        if name in ("top_p", "repetition_penalty") and getattr(made, name) == 0:
            raise errors.BadArgument(f"{name}: got {value!r}, needs more than 0; 1 turns it off")
    return made
