"""For kernels that are called from PyTorch: a row's tensors and its stream."""

import ctypes
import math

import torch

DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "e2m1": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,
    "i32": torch.int32,
    "u8": torch.uint8,
}


def on_host(tensor):
    size = math.prod(tensor.shape) * tensor.element_bytes
    memory = (ctypes.c_byte * size).from_address(tensor.address)
    return torch.frombuffer(memory, dtype=DTYPES[tensor.dtype]).view(tensor.shape)


def on_gpu(tensor):
    return torch.as_tensor(tensor, device="cuda").view(DTYPES[tensor.dtype])


def tensors(row, *names):
    """For each set, a list of the named tensors. PyTorch's work then goes to the row's stream."""
    wrap = on_host if row.backend == "cpu" else on_gpu
    if wrap is on_gpu:
        torch.cuda.set_stream(torch.cuda.ExternalStream(row.stream))
    return [[wrap(row.tensor(name, i)) for name in names] for i in range(row.sets)]


def is_plain_mla(row, cache):
    """Whether the row has that kind of cache, and one query for each request, all of one length."""
    *prefix, kind, sizes = row.name.split("/")
    plain = prefix == ["mla"] or (len(prefix) == 2 and prefix[1].startswith("h"))
    return row.name.startswith("mla/") and plain and kind == cache and "x" in sizes


def with_own_outputs(call, outputs):
    """The pair that peers.py wants for a `call(i)` that returns its result."""
    latest = [None]

    def launch(i):
        latest[0] = None  # PyTorch can then reuse its memory, and need not allocate in a graph
        latest[0] = call(i)

    return launch, lambda i: outputs[i].copy_(latest[0].view_as(outputs[i]))
