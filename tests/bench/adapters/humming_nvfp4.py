"""Humming on NVFP4 weights, with and without dependent launch. Needs `pip install humming-kernels`.

It compiles its kernels and repacks the weights first, which is not timed.
"""

from functools import partial

import torch
from humming.layer import HummingLayer
from torch_rows import tensors

NAME = "Humming"
ERROR_LIMIT = 2e-2


def repacked(w, w_scale, alpha):
    rows, pairs = w.shape
    config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    layer = HummingLayer(rows, 2 * pairs, config, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_tensors({"weight": w, "weight_scale": w_scale, "weight_scale_2": alpha})
    layer.transform()
    return layer


def kernels(row):
    if not (row.name.startswith("gemv/w4a16/") and "x1/" in row.name):
        return
    stacks = tensors(row, "x", "out", "w", "w_scale", "alpha")
    sets = [[stack[0] for stack in each] for each in stacks]
    layers = [repacked(*each[2:]) for each in sets]

    def launch(i, dependent):
        layers[i](*sets[i][:2], use_pdl=dependent)

    for dependent in False, True:
        yield partial(launch, dependent=dependent)
