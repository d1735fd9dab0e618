"""The ops inside this process, with no daemon.

PyTorch's tensors run on their device, on its current stream, also under CUDA graphs and
torch.compile. Other arrays run on the CPU. Nothing waits for the GPU, so `synchronize` is where a
bad index is reported.
"""

import functools
import sys
from typing import Any

from . import _arrays, _launch, _native, errors
from ._binding import bind
from ._signatures import Array, Ops


def _call_on_host(op: str, outputs: tuple[str, ...], arguments: dict[str, Any]) -> list[Array]:
    bound, results = bind(op, arguments), [arguments[name] for name in outputs]
    if any(view.device is not None for view in bound.views.values()):
        raise errors.BadArgument("on a GPU, decoded.ops needs torch tensors: use torch.from_dlpack")
    allocate = functools.partial(_arrays.empty_beside, None)
    for at, name in enumerate(outputs):
        if results[at] is None:
            results[at] = bound.add_output(name, _launch.output_layout(bound, name), allocate)
    _launch.launch(_launch.open_kernels("cpu", 0), bound, None, 0, allocate)
    return results


class _InProcess(Ops):
    def _call(self, op: str, outputs: tuple[str, ...], arguments: dict[str, Any]) -> list[Array]:
        if not _arrays.is_torch(next(iter(arguments.values()))):
            return _call_on_host(op, outputs, arguments)
        from . import _torch_ops

        return _torch_ops.call(op, outputs, arguments)


def promise_constant_weights(promised: bool = True) -> None:
    """Lets later ops load their weights early, since no kernel before them writes those."""
    (_launch.promises.add if promised else _launch.promises.discard)(b"constant_weights")


def synchronize() -> None:
    """Waits for the GPU, and raises BadIndex if any op or graph met one since the last time."""
    for (backend, device), kernels in list(_launch.opened.items()):
        if backend != "cpu":
            sys.modules["torch"].cuda.synchronize(device)
        _native.check(_native.kernels.dcd_kernels_error, kernels)


_ops = _InProcess()
# Written by scripts/signatures.py from here on.
copy = _ops.copy
embed = _ops.embed
experts = _ops.experts
fp8_gemv = _ops.fp8_gemv
gdn_conv = _ops.gdn_conv
gdn_decode = _ops.gdn_decode
gemv = _ops.gemv
gqa_append = _ops.gqa_append
gqa_decode = _ops.gqa_decode
mla_append = _ops.mla_append
mla_decode = _ops.mla_decode
nvfp4_gemv = _ops.nvfp4_gemv
quantize_fp8 = _ops.quantize_fp8
random = _ops.random
rms_norm = _ops.rms_norm
rope = _ops.rope
route = _ops.route
sample = _ops.sample
swiglu = _ops.swiglu
