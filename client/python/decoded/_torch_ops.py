"""The kernels as torch.ops.decoded.*, which write the tensors that they are given.

Outputs are allocated outside the ops, where torch.compile sees it. The workspace is allocated
inside, so PyTorch's allocator keeps it apart for each stream and graph.
"""

import functools
from typing import Any

import numpy as np
import torch

from . import _arrays, _dtypes, _launch, _native, errors
from ._binding import GEMVS, PADDED_ROWS, SCALARS, bind, is_k_major

_library = torch.library.Library("decoded", "DEF")
_GPU_BACKEND = "hip" if torch.version.hip else "cuda"


def _schema(op: _native.Op) -> str:
    tensors = [
        f"Tensor{'' if role == _native.INPUT else f'(a{at}!)'}{'?' * (name in op.optional)} {name}"
        for at, (name, role) in enumerate(op.roles.items())
    ]
    options = [f"{kind}? {name}" for name, kind in op.options.items()]
    return f"({', '.join(tensors + options)}) -> ()"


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
    """Inductor 2.11 takes a view's symbolic offset for 0, so an op that writes pool[layer] would
    write pool[0]. This reads the offset from the graph, as Inductor does a view's strides."""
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


_PARAMETERS = {name: (*op.roles, *op.options) for name, op in _native.OPS.items()}
_TENSORS = {name: tuple(op.roles) for name, op in _native.OPS.items()}
_REQUIRED = {name: tuple(op.roles.keys() - op.optional) for name, op in _native.OPS.items()}
for _name, _op in _native.OPS.items():
    _library.define(_name + _schema(_op))
    for _key in ("CPU", "CUDA"):
        _library.impl(_name, functools.partial(_run, _name), _key)
    torch.library.register_fake(f"decoded::{_name}", _trace, lib=_library)


def _gemv_output(given: dict[str, Any]) -> torch.Tensor:
    w, x, ids, dtype = given["w"], given["x"], given["expert_ids"], given["out_dtype"]
    if w.dim() < 2 or x.dim() < 2:
        name = "w" if w.dim() < 2 else "x"
        raise errors.BadArgument(f"{name}: got {list(given[name].shape)}, needs 2 or 3 axes")
    if dtype is None:
        dtype = torch.float16 if x.element_size() == 1 else x.dtype
    else:
        dtype = getattr(torch, _dtypes.TO_TORCH.get(dtype, "float32"))
    if is_k_major(w.shape, w.stride()):
        count = w.shape[2] if ids is None else ids.numel()
        tokens = 1 if x.shape[0] == PADDED_ROWS else x.shape[0]
        return x.new_empty((count, tokens, w.shape[0]), dtype=dtype).permute(2, 1, 0)
    count = ids.numel() if ids is not None else w.shape[0] if w.dim() > 2 else 1
    first = () if x.dim() == 2 and count == 1 else (count,)
    return x.new_empty((*first, x.shape[-2], w.shape[-2]), dtype=dtype)


def _new_output(op: str, name: str, given: dict[str, Any]) -> torch.Tensor:
    """The contract's shapes once more, since torch.compile needs them for symbolic sizes."""
    if op in GEMVS:
        return _gemv_output(given)
    if op == "mla_decode":
        q = given["q"]
        if name == "lse":
            return q.new_empty(q.shape[:2], dtype=torch.float32)
        dtype = torch.float16 if q.dtype == torch.float16 else torch.bfloat16
        return q.new_empty((*q.shape[:2], 512), dtype=dtype)
    if op == "quantize_fp8" and name == "scale":
        return given["x"].new_empty((1,), dtype=torch.float32)
    model = given["output_gate" if op == "gdn_decode" else "x"]
    dtype = torch.float8_e4m3fn if op == "quantize_fp8" else torch.bfloat16
    return model.new_empty(model.shape, dtype=dtype)


def _scalar(model: torch.Tensor, value: float) -> torch.Tensor:
    if torch.compiler.is_compiling():  # as a fill, each value would need its own compilation
        return model.new_ones((), dtype=torch.float32) * value
    return model.new_full((), value, dtype=torch.float32)


def call(op: str, outputs: tuple[str, ...], arguments: dict[str, Any]) -> list[Any]:
    given, model = dict(arguments), next(iter(arguments.values()))
    for name in _TENSORS[op]:
        value = given[name]
        if name in SCALARS and isinstance(value, (float, int, np.floating)):
            given[name] = _scalar(model, value if isinstance(value, float) else float(value))
        elif value is None and (name in outputs or name not in _REQUIRED[op]):
            continue
        elif not isinstance(value, torch.Tensor):
            raise errors.BadArgument(f"{name}: got {type(value).__name__}, needs a torch.Tensor")
        elif value.is_meta != model.is_meta:  # PyTorch would only trace the op
            raise errors.BadArgument(
                f"{name}: got a tensor on {value.device}, needs {model.device}"
            )
        elif name == "kv_scale" and value.dtype == torch.float8_e8m0fnu:
            if op == "mla_append" and torch.compiler.is_compiling():
                raise errors.BadArgument("kv_scale: torch.compile cannot write e8m0; pass uint8")
            given[name] = value.view(torch.uint8)  # nor pass it to an op
    if isinstance(given.get("out_dtype"), torch.dtype):
        given["out_dtype"] = _dtypes.FROM_TEXT.get(str(given["out_dtype"]), str(given["out_dtype"]))
    elif not isinstance(given.get("out_dtype"), (str, type(None))):
        given["out_dtype"] = _dtypes.name_of(given["out_dtype"])
    for name in outputs:
        if given[name] is None:
            given[name] = _new_output(op, name, given)
    getattr(torch.ops.decoded, op).default(*[given[name] for name in _PARAMETERS[op]])
    return [given[name] for name in outputs]
