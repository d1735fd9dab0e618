"""The ops, as libdecoded declares them. Everything that Python knows of an op is read from here."""

import math
import re
from dataclasses import dataclass
from typing import Any

from . import _native

# The ops whose `w` may name a published layer, or be a K-major view.
GEMVS = ("gemv", "fp8_gemv", "nvfp4_gemv")
_INDEX, _SCALAR, _WEIGHT = 1, 2, 4  # DCD_TRAIT_*
_INPUT, _OUTPUT = 0, 1  # dcd_role
_OPTION_TYPES = ("float", "int", "bool", "str")  # by dcd_option_kind


@dataclass(frozen=True)
class TensorFacts:
    name: str
    optional: bool
    may_be_left_out: bool  # also if it is allocated, or may come with a published layer
    is_output: bool
    is_written: bool
    is_index: bool
    is_scalar: bool  # may be one f32, which is then only read
    is_weight: bool
    shapes: tuple[tuple[str, ...], ...]  # such as ("T", "H", "512"), for each rank that it may have


@dataclass(frozen=True)
class OptionFacts:
    name: str
    type: str
    required: bool
    default: str | float | None  # None if it is required, or the tensors decide
    choices: tuple[str, ...]
    is_dtype: bool


@dataclass(frozen=True)
class Op:
    name: str
    help: str
    tensors: dict[str, TensorFacts]
    options: dict[str, OptionFacts]
    leader: str  # the tensor beside which outputs are allocated


def _tensor(op: str, info: Any) -> TensorFacts:
    name, is_weight = info.name.decode(), bool(info.traits & _WEIGHT)
    comes_with_layer = op in GEMVS and is_weight and name != "w"
    shapes = re.match(r"(\[[^]]*\]( or )?)*", info.help.decode())
    return TensorFacts(
        name,
        optional=bool(info.optional),
        may_be_left_out=info.optional or info.role == _OUTPUT or comes_with_layer,
        is_output=info.role == _OUTPUT,
        is_written=info.role != _INPUT,
        is_index=bool(info.traits & _INDEX),
        is_scalar=bool(info.traits & _SCALAR),
        is_weight=is_weight,
        shapes=tuple(
            tuple(each.split(", "))
            for each in re.findall(r"\[(.*?)\]", shapes[0] if shapes else "")
        ),
    )


def _option(info: Any) -> OptionFacts:
    choices = (
        [each.decode() for each in _native.each(info.choices.__getitem__)] if info.choices else []
    )
    kinds: tuple[Any, ...] = (float, int, bool, lambda at: choices[int(at)])
    return OptionFacts(
        info.name.decode(),
        type=_OPTION_TYPES[info.kind],
        required=bool(info.required),
        default=None if math.isnan(info.initial) else kinds[info.kind](info.initial),
        choices=tuple(choices),
        is_dtype=bool(choices) and all(each in _native.DTYPE_CODES for each in choices),
    )


def _op(name: bytes) -> Op:
    lib = _native.client
    tensors = [_tensor(name.decode(), at.contents) for at in _native.each(lib.dcd_op_tensor, name)]
    options = [_option(at.contents) for at in _native.each(lib.dcd_op_option, name)]
    leader = min(tensors, key=lambda each: (each.may_be_left_out, each.is_index, each.is_weight))
    return Op(
        name.decode(),
        lib.dcd_op_help(name).decode(),
        {each.name: each for each in tensors},
        {each.name: each for each in options},
        leader.name,
    )


OPS = {name.decode(): _op(name) for name in _native.each(_native.client.dcd_op_name)}
