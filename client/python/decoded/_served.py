"""What a client's plain calls and a step's calls have in common."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from . import _arrays, _dtypes, _native, errors
from ._binding import bind
from ._buffer import Buffer, find_mapped
from ._native import check
from ._native import client as lib
from ._placement import Call
from ._session import Link
from ._view import View, dense_strides
from .tensor import Tensor


def allocate(link: Link, shape: int | Sequence[int], dtype: Any, memory: str) -> Tensor:
    extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if len(extents) > _native.MAX_DIMS or min(extents, default=0) < 0:
        raise errors.BadArgument(
            f"got the shape {list(extents)}, needs up to {_native.MAX_DIMS} axes, none negative"
        )
    view = View(_dtypes.name_of(dtype), extents, dense_strides(extents))
    return Tensor(view._replace(buffer=Buffer.allocate(link, view.nbytes, memory)))


def _allocate_like(link: Link, model: Any, shape: Sequence[int], dtype: str) -> Any:
    """In the library and the kind of memory that `model` is in."""
    if isinstance(model, str):
        return allocate(link, shape, dtype, "device")
    view = _arrays.view_of(model)
    buffer = find_mapped(link.session, view).buffer
    is_torch = _arrays.is_torch(model)
    if not buffer and (is_torch or view.device is None):
        return _arrays.empty_beside(model, shape, dtype)
    made = allocate(link, shape, dtype, "host" if buffer and buffer.memory == "host" else "device")
    if view.buffer or not (is_torch or view.device is None):
        return made
    return made.torch() if is_torch else made.numpy()


def make_call(
    link: Link, op: str, outputs: tuple[str, ...], arguments: dict[str, Any]
) -> tuple[Call, list[Any]]:
    """A call with all its outputs, and the named ones as the caller gets them."""
    session = link.session
    bound = bind(op, arguments)
    call, results = Call(bound), [arguments[name] for name in outputs]
    allocator = functools.partial(_allocate_like, link, next(iter(arguments.values())))
    for at, name in enumerate(outputs):
        if results[at] is not None:
            continue
        layout = _native.Layout()
        if bound.names:
            session.ask(lib.dcd_output_layout, call, name.encode(), layout)
        else:
            check(lib.dcd_output_layout, None, call, name.encode(), layout)
        results[at] = bound.add_output(name, layout, allocator)
    return call, results
