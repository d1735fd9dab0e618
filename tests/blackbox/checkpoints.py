"""Checkpoints as ModelOpt and compressed-tensors write them, with the weights that they mean."""

import json
import math
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.numpy import save_file

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
INDEX = "model.safetensors.index.json"
M, K = 24, 96


@dataclass
class Nvfp4:
    packed: np.ndarray
    scales: np.ndarray
    multiplier: np.float32

    @classmethod
    def draw(cls, rng, m=M, k=K):
        packed = rng.integers(0, 256, (m, k // 2), "u1")
        scales = rng.integers(0, 0x7F, (m, k // 16), "u1").view(float8_e4m3fn)
        return cls(packed, scales, np.float32(10 ** rng.uniform(-5, -3)))

    def values(self):
        codes = np.stack([self.packed & 15, self.packed >> 4], -1).reshape(len(self.packed), -1)
        return E2M1[codes] * self.scales.astype("f8").repeat(16, -1) * self.multiplier


def modelopt(name, layer):
    return {
        f"{name}.weight": layer.packed,
        f"{name}.weight_scale": layer.scales,
        f"{name}.weight_scale_2": np.array(layer.multiplier),
        f"{name}.input_scale": np.array(0.02, "f4"),
    }


def compressed_tensors(name, layer):
    return {
        f"{name}.weight_packed": layer.packed,
        f"{name}.weight_scale": layer.scales,
        f"{name}.weight_global_scale": np.array([1 / layer.multiplier], "f4"),
        f"{name}.input_global_scale": np.array([50], "f4"),
    }


def fused_experts(name, layers, multipliers):
    """ModelOpt's form for experts that the model keeps in one parameter."""
    return {
        name: np.stack([layer.packed for layer in layers]),
        f"{name}_weight_scale": np.stack([layer.scales for layer in layers]),
        f"{name}_weight_scale_2": np.array(multipliers, "f4"),
    }


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(bfloat16)


def write_single(folder, tensors):
    path = folder / "model.safetensors"
    save_file(tensors, path, {"format": "pt"})
    return path


def write_sharded(folder, tensors, shards=3):
    """Deals the tensors out in turn, so that layers and stacks straddle the shards."""
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: files[i % shards] for i, name in enumerate(sorted(tensors))}
    for file in files:
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    return folder


def write_header(path, header, data_bytes):
    """Any header, right or wrong, and then a hole of zeros."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + data_bytes)
    return path


def write_zeros(path, shapes):
    """Tensors of bytes that take no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape)
        header[name] = {"dtype": "U8", "shape": shape, "data_offsets": [start, end]}
    return write_header(path, header, end)
