"""The kernels as torch.ops.decoded.*, which write the tensors that they are given.

Outputs are allocated outside the ops, where torch.compile sees it. The workspace is allocated
inside, so PyTorch's allocator keeps it apart for each stream and graph.
"""

import functools
from typing import Any

import numpy as np
import torch

from . import _arrays, _dtypes, _launch, errors
from ._binding import bind
from ._catalogue import OPS, Op
from ._torch_outputs import new_output

_library = torch.library.Library("decoded", "DEF")
_GPU_BACKEND = "hip" if torch.version.hip else "cuda"


def _parameters(op: Op, writes: bool) -> str:
    tensors = [
        f"Tensor{f'(a{at}!)' * (writes and each.is_written)}"
        f"{'?' * (each.optional or not writes)} {each.name}"
        for at, each in enumerate(op.tensors.values())
    ]
    return ", ".join(tensors + [f"{each.type}? {each.name}" for each in op.options.values()])


def _run(op: str, *values: Any) -> None:
    bound = bind(op, dict(zip(_PARAMETERS[op], values, strict=True)))
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    model = next((tensor for tensor in tensors if tensor.is_cuda), tensors[0])
    allocate = functools.partial(_arrays.empty_beside, model)
    if not model.is_cuda:
        return _launch.launch(_launch.open_kernels("cpu", 0), bound, None, 0, allocate)
    device = model.get_device()
    with torch.cuda.device(device):
        is_open = (_GPU_BACKEND, device) in _launch.opened
        if not is_open and torch.cuda.is_current_stream_capturing():
            raise errors.Unsupported("run one op of decoded.ops before you capture a CUDA graph")
        kernels = _launch.open_kernels(_GPU_BACKEND, device)
        _launch.launch(kernels, bound, device, torch._C._cuda_getCurrentRawStream(device), allocate)


@functools.cache
def _mend_inductor() -> None:
    """With no lowering for a view's symbolic offset, Inductor takes it for 0, so an op that writes
    pool[layer] would write pool[0]. 2.11 and 2.16 have none; a version that has is left alone."""
    from torch._inductor import lowering, virtualized

    def offset(_: object) -> Any:
        traced = virtualized.V.graph.current_node.meta["val"]
        return traced.node.expr if isinstance(traced, torch.SymInt) else traced

    op = torch.ops.aten.sym_storage_offset.default
    if op not in lowering.lowerings or op in lowering.fallbacks:
        lowering.register_lowering(op, type_promotion_kind=None)(offset)


def _trace(*_: object) -> None:
    """Runs before any compilation of an op, and only then is Inductor worth importing."""
    _mend_inductor()


_PARAMETERS = {name: (*op.tensors, *op.options) for name, op in OPS.items()}
for _name, _op in OPS.items():
    _library.define(f"{_name}({_parameters(_op, writes=True)}) -> ()")
    for _key in ("CPU", "CUDA"):
        _library.impl(_name, functools.partial(_run, _name), _key)
    torch.library.register_fake(f"decoded::{_name}", _trace, lib=_library)
    # Dynamo cannot trace into the library, but can call this, which leaves only a new_empty.
    _library.define(f"{_name}_output(str which, {_parameters(_op, writes=False)}) -> Tensor")
    _library.impl(
        f"{_name}_output", functools.partial(new_output, _name), "CompositeImplicitAutograd"
    )


def _new_output(op: str, name: str, given: dict[str, Any]) -> Any:
    values = [given[each] for each in _PARAMETERS[op]]
    if torch.compiler.is_compiling():
        return getattr(torch.ops.decoded, f"{op}_output").default(name, *values)
    return new_output(op, name, *values)


def _scalar(model: torch.Tensor, value: float) -> torch.Tensor:
    if torch.compiler.is_compiling():  # as a fill, each value would need its own compilation
        return model.new_ones((), dtype=torch.float32) * value
    return model.new_full((), value, dtype=torch.float32)


def call(op: str, outputs: tuple[str, ...], arguments: dict[str, Any]) -> list[Any]:
    given, model = dict(arguments), next(iter(arguments.values()))
    for name, facts in OPS[op].tensors.items():
        value = given[name]
        if facts.is_scalar and isinstance(value, (float, int, np.floating)):
            given[name] = _scalar(model, value if isinstance(value, float) else float(value))
        elif value is None and (name in outputs or facts.optional):
            continue
        elif not isinstance(value, torch.Tensor):
            raise errors.BadArgument(f"{name}: got {type(value).__name__}, needs a torch.Tensor")
        elif value.is_meta != model.is_meta:  # PyTorch would only trace the op
            raise errors.BadArgument(
                f"{name}: got a tensor on {value.device}, needs {model.device}"
            )
        elif value.dtype == torch.float8_e8m0fnu:
            if facts.is_written and torch.compiler.is_compiling():
                raise errors.BadArgument(f"{name}: torch.compile cannot write e8m0; pass uint8")
            given[name] = value.view(torch.uint8)  # nor pass it to an op
    for name, option in OPS[op].options.items():
        value = given[name]
        if option.is_dtype and isinstance(value, torch.dtype):
            given[name] = _dtypes.FROM_TEXT.get(str(value), str(value))
        elif option.is_dtype and not isinstance(value, (str, type(None))):
            given[name] = _dtypes.name_of(value)
    for name in outputs:
        if given[name] is None:
            given[name] = _new_output(op, name, given)
    getattr(torch.ops.decoded, op).default(*[given[name] for name in _PARAMETERS[op]])
    return [given[name] for name in outputs]
