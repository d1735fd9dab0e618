"""Reading decodectl's results, and comparing them by the measure of docs/ops.md."""

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors import deserialize

DTYPES = {"BF16": bfloat16, "F8_E4M3": float8_e4m3fn, "F16": "f2", "F32": "f4", "I32": "i4"}


def read_tensors(path):
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in deserialize(path.read_bytes())
    }


def assert_rows_near(got, wanted, limit):
    got, wanted = got.astype("f8"), wanted.astype("f8")
    assert got.shape == wanted.shape and wanted.any()
    errors = np.linalg.norm(got - wanted, axis=-1)
    assert np.all(errors <= limit * np.linalg.norm(wanted, axis=-1)), errors.max()
