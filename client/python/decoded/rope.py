"""A config's `rope_parameters`, as the ops rope, gqa_append, mla_append and mla_decode need."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _native, errors

_KINDS = ("default", "linear", "yarn", "llama3")
_OPTIONAL = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor")


class _Rope(ctypes.Structure):
    _fields_ = [
        ("kind", ctypes.c_int),
        ("dims", ctypes.c_int32),
        ("rope_theta", ctypes.c_double),
        ("factor", ctypes.c_double),
        ("original_max_position_embeddings", ctypes.c_double),
        *((name, ctypes.c_double) for name in _OPTIONAL),
        ("exact_bounds", ctypes.c_int32),
        ("low_freq_factor", ctypes.c_double),
        ("high_freq_factor", ctypes.c_double),
    ]


def _read(parameters: Mapping[str, Any], head_dim: int) -> _Rope:
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind not in _KINDS:
        raise errors.Unsupported(f"rope_type: got {kind!r}, needs one of {', '.join(_KINDS)}")
    numbers = [field[0] for field in _Rope._fields_ if field[1] is ctypes.c_double]
    return _Rope(
        _KINDS.index(kind),
        int(head_dim * parameters.get("partial_rotary_factor", 1)),
        exact_bounds=not parameters.get("truncate", True),
        **{name: parameters.get(name) or 0 for name in numbers},
    )


def frequencies(parameters: Mapping[str, Any], head_dim: int) -> tuple[np.ndarray, float]:
    """The ops' `frequencies`, and their `scale` or `rope_scale`. For MLA, `head_dim` is 64."""
    rope, scale = _read(parameters, head_dim), ctypes.c_double()
    table = np.empty(max(rope.dims // 2, 0), np.float32)
    _native.check(_native.client.dcd_rope_frequencies, ctypes.byref(rope), table.ctypes.data, scale)
    return table, scale.value


def mla_sm_scale(parameters: Mapping[str, Any], qk_head_dim: int) -> float:
    """mla_decode's `sm_scale`. `qk_head_dim` is `qk_nope_head_dim + qk_rope_head_dim`."""
    return float(_native.client.dcd_mla_sm_scale(ctypes.byref(_read(parameters, 0)), qk_head_dim))
