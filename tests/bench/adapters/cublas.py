"""cuBLAS on bf16 weights. Needs `pip install torch`."""

import torch
from torch_rows import tensors

NAME = "cuBLAS"
ERROR_LIMIT = 1e-2


def kernels(row):
    if not row.name.startswith("gemv/bf16/"):
        return
    sets = tensors(row, "x", "w", "out")

    def launch(i):
        x, w, out = sets[i]
        torch.mm(x[0], w[0].T, out=out[0])

    if len(sets[0][1]) == 1:
        yield launch
