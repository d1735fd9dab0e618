"""Allocating an op's output for PyTorch, also while torch.compile traces with symbolic sizes.

The library says what the output is for the sizes at hand. An extent that the op's declaration names
as it names an input's is then taken from that input, and so stays symbolic.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from . import _dtypes, _launch
from ._binding import bind
from ._catalogue import OPS, TensorFacts
from ._view import View

_Facts = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]  # with the shape and the strides


@functools.lru_cache(maxsize=1024)
def _infer(
    op: str, name: str, tensors: tuple[tuple[str, _Facts], ...], options: tuple[Any, ...]
) -> tuple[torch.dtype, tuple[int, ...], bool]:
    """The dtype and the shape, and whether the caller gets them K-major."""
    views = {
        key: View(_dtypes.name_of(dtype), shape, strides)
        for key, (dtype, shape, strides) in tensors
    }
    bound = bind(op, views | dict(zip(OPS[op].options, options, strict=True)))
    dtype, shape = bound.output_form(_launch.output_layout(bound, name))
    return getattr(torch, _dtypes.TO_TORCH[dtype]), shape, bound.k_major


def _now(size: Any) -> int:
    """A size's present value. Unlike int(), this does not tie the compiled code to it."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return int(size if hint is None else hint)


def _labels(facts: TensorFacts, rank: int) -> Sequence[str]:
    """Of each axis. A tensor may have left out its first."""
    for missing in (0, 1):
        for shape in facts.shapes:
            if shape == ("...",):
                return [f"...{axis}" for axis in range(rank)]
            if len(shape) == rank + missing:
                return shape[missing:]
    return [""] * rank


def _follow_inputs(op: str, name: str, tensors: dict[str, Any], shape: Sequence[int]) -> list[Any]:
    declared, named, found = OPS[op].tensors, [], []
    for key, tensor in tensors.items():
        for label, size in zip(_labels(declared[key], tensor.dim()), tensor.shape, strict=True):
            named.append((label[:-4], size - 1) if label.endswith(" + 1") else (label, size))
    for label, extent in zip(_labels(declared[name], len(shape)), shape, strict=True):
        sizes = [size for each, size in named if label and each == label and _now(size) == extent]
        if not sizes and not label.isdigit():  # the weights decide it, in a way that is not named
            _fix([tensor for key, tensor in tensors.items() if declared[key].is_weight])
        found.append(sizes[0] if sizes else extent)
    return found


def _fix(tensors: Sequence[Any]) -> None:
    """Has torch.compile compile again for other shapes of these."""
    for tensor in tensors:
        tuple(map(int, tensor.shape))


def new_output(op: str, name: str, *values: Any) -> Any:
    """`values` are the op's tensors and then its options, in the order of their declaration."""
    declared = OPS[op].tensors
    tensors = {
        key: value
        for key, value in zip(declared, values, strict=False)
        if value is not None and not declared[key].is_output
    }
    facts = [(key, (each.dtype, each.shape, each.stride())) for key, each in tensors.items()]
    symbolic = any(
        type(each) is not torch.Tensor and _is_symbolic(each) for each in tensors.values()
    )
    if symbolic:
        facts = [
            (key, (dtype, tuple(map(_now, shape)), tuple(map(_now, strides))))
            for key, (dtype, shape, strides) in facts
        ]
    dtype, shape, k_major = _infer(op, name, tuple(facts), values[len(declared) :])
    if symbolic and k_major:
        _fix(list(tensors.values()))
    sizes = _follow_inputs(op, name, tensors, shape) if symbolic and not k_major else shape
    made = tensors[OPS[op].leader].new_empty(sizes, dtype=dtype)
    return made.permute(2, 1, 0) if k_major else made


def _is_symbolic(tensor: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in (*tensor.shape, *tensor.stride()))
