"""libdecoded's reader of checkpoints. Its rules are in C alone."""

import bisect
import contextlib
import ctypes
import itertools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from . import _arrays, _dtypes, _native, errors
from ._signatures import Array

Progress = Callable[[int, int], object]
NAME_BYTES = 256
_RANDOM, _CACHES = 1, {"bf16": 0, "fp8": 2}

# A model of experts has so many layers that looking through all names for each would take hours.
_MANY = 2000
_sorted: tuple[tuple[int, int], str, list[str]] = ((0, 0), "", [])


def names_from(tensors: Mapping[str, Any], start: str) -> list[str]:
    """The names that begin with `start`. A large dict's are sorted once, until it changes."""
    global _sorted
    if len(tensors) < _MANY or not isinstance(tensors, dict):
        return [name for name in tensors if name.startswith(start)]
    identity, newest, known = (id(tensors), len(tensors)), next(reversed(tensors)), _sorted
    if known[0] != identity or known[1] is not newest:
        known = _sorted = (identity, newest, sorted(tensors))
    names = known[2]
    following = (names[at] for at in range(bisect.bisect_left(names, start), len(names)))
    return list(itertools.takewhile(lambda name: name.startswith(start), following))


def _part(name: str, array: Array) -> _native.Part:
    try:
        dtype = _native.DTYPE_CODES[_dtypes.name_of(array.dtype)]
    except errors.BadArgument as cause:
        raise errors.BadArgument(f"{name}: {cause}") from None
    shape = tuple(array.shape)
    return _native.Part(_native.encode(name), _native.Layout(dtype, len(shape), shape[:6]))


def _bytes_of(array: Array, offset: int, size: int) -> bytes:
    flat = _arrays.retyped(_arrays.contiguous(array).reshape(-1), "u8")[offset : offset + size]
    return bytes((flat.cpu().numpy() if _arrays.is_torch(flat) else flat).tobytes())


def read_layer(
    tensors: Mapping[str, Any], layer: str, config: Mapping[str, Any] | None = None
) -> tuple[str, dict[str, Array]]:
    """The op that runs a linear layer, and the arguments that the layer gives it."""
    names = [
        name
        for start in ([f"{layer}.", f"{layer}_"] if layer else [""])
        for name in names_from(tensors, start)
    ] + [layer] * (layer in tensors)
    arrays = [tensors[name] for name in names]
    arrays = [each.detach() if _arrays.is_torch(each) else np.asarray(each) for each in arrays]
    arguments: dict[str, Array] = {}

    def read(index: int, offset: int, data: int, size: int, _: object) -> int:
        try:
            ctypes.memmove(data, _bytes_of(arrays[index], offset, size), size)
        except Exception:
            return 1
        return 0

    def take(name: bytes, index: int, layout: Any, values: Any, _: object) -> None:
        shape = layout.contents.shape[: layout.contents.ndim]
        found = arrays[index] if index >= 0 else np.ctypeslib.as_array(values, shape).copy()
        arguments[name.decode()] = found

    op = ctypes.c_char_p()
    _native.check(
        _native.client.dcd_read_layer,
        _native.encode(layer),
        (_native.Part * len(names))(*map(_part, names, arrays)),
        len(names),
        None if config is None else json.dumps(config, default=str).encode(),
        _native.PartReader(read),
        _native.ArgumentVisitor(take),
        None,
        op,
    )
    if _arrays.is_torch(w := arguments["w"]):
        beside = _arrays.namespace(w).as_tensor
        arguments = {name: beside(each, device=w.device) for name, each in arguments.items()}
    return (op.value or b"").decode(), arguments


def add_options(name: str | None, random: bool, cache: str, *sizes: int) -> _native.AddOptions:
    """`sizes` are context, pool_tokens and pool_sequences."""
    if cache not in _CACHES:
        raise errors.BadArgument(f"cache: got {cache!r}, needs 'bf16' or 'fp8'")
    if not all(0 <= size < 2**31 for size in sizes):
        raise errors.BadArgument(
            f"context, pool_tokens and pool_sequences: got {sizes}, each needs 0 to 2^31 - 1"
        )
    flags = _RANDOM * bool(random) | _CACHES[cache]
    encoded = None if name is None else _native.encode(name)
    return _native.AddOptions(ctypes.sizeof(_native.AddOptions), encoded, flags, *sizes)


@contextlib.contextmanager
def observer(progress: Progress | None) -> Iterator[_native.Observer]:
    """Notes become warnings. An exception in `progress`, or Ctrl-C, abandons the job."""
    notes: list[str] = []
    raised: list[BaseException] = []

    def advance(done: int, total: int, _: object) -> int:
        try:
            if progress:
                progress(done, total)
        except BaseException as cause:
            raised.append(cause)
        return len(raised)

    def note(text: bytes, _: object) -> None:
        notes.append(text.decode(errors="replace"))

    try:
        yield _native.Observer(_native.ProgressFunction(advance), _native.NoteFunction(note))
    except BaseException as cause:
        raised.append(cause)  # which also stops a job that the caller has left
        raise raised[0] from None
    for text in notes:
        warnings.warn(text, stacklevel=4)
