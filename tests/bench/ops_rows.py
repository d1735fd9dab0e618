"""For `peers.py --ops`: a row's call as a frontend makes it, through decoded.ops."""

import math

from torch_rows import tensors

import decoded
from decoded._catalogue import OPS


def options(row):
    kinds = {"float": float, "int": int, "bool": bool}
    for index, (name, facts) in enumerate(OPS[row.op].options.items()):
        value = row.option(index)
        if not math.isnan(value):
            yield name, facts.choices[int(value)] if facts.choices else kinds[facts.type](value)


def launcher(row):
    names = list(filter(row.has, OPS[row.op].tensors))
    sets = [dict(zip(names, each, strict=True)) for each in tensors(row, *names)]
    op, settings = getattr(decoded.ops, row.op), dict(options(row))
    return lambda i: op(**sets[i], **settings)
