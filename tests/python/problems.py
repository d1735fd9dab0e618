"""A small call of each op, with what it must give in float64.

These show that every argument reaches the kernel. tests/conformance tests the kernels themselves.
"""

from typing import NamedTuple

import numpy as np
from kits import BF16, E4M3

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Problem(NamedTuple):
    op: str
    arguments: dict
    results: list  # what the call returns
    updated: dict = {}


def normal(seed, *shape, dtype=BF16):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_close(got, expected, limit=5e-3):
    assert got.shape == expected.shape
    got, expected = np.atleast_1d(wide(got), wide(expected))
    errors = np.linalg.norm(got - expected, axis=-1)
    assert (errors <= limit * np.linalg.norm(expected, axis=-1)).all(), errors.max()


def check(problem, kit, given, returned):
    returned = () if returned is None else returned if type(returned) is tuple else (returned,)
    for got, expected in zip(returned, problem.results, strict=True):
        assert_close(kit.get(got), expected)
    for name, expected in problem.updated.items():
        assert_close(kit.get(given[name]), expected)


def mla_decode(heads=3, lengths=(150, 7)):
    """An fp8 cache with its head axis, a float for its scale and int64 indices."""
    q, kv = normal(1, 2, heads, 576), normal(2, 12, 16, 1, 576, dtype=E4M3)
    table = np.array([[9, 3, 0, 1, 2, 4, 5, 6, 7, 8], [11] + [-1] * 9])
    outs, sums = [], []
    for query, pages, length in zip(wide(q), table, lengths, strict=True):
        rows = wide(kv)[pages].reshape(-1, 576)[:length] * 0.5
        weights = np.exp(query @ rows.T * 0.07)
        outs.append(weights @ rows[:, :512] / weights.sum(-1, keepdims=True))
        sums.append(np.log(weights.sum(-1)))
    arguments = dict(q=q, kv=kv, kv_scale=0.5, block_table=table, kv_lens=np.array(lengths))
    arguments.update(sm_scale=0.07, return_lse=True)
    return Problem("mla_decode", arguments, [np.array(outs), np.array(sums)])


def mla_append():
    rows, kv = normal(3, 3, 576), normal(4, 2, 4, 576)
    after = kv.copy()
    after[1, 2], after[0, 0] = rows[0], rows[2]
    arguments = dict(rows=rows, slots=np.array([6, -1, 0]), kv=kv)
    return Problem("mla_append", arguments, [], {"kv": after})


def quantize_fp8():
    x = normal(5, 3, 40)
    scale = np.abs(x.astype(np.float32)).max().reshape(1) / np.float32(448)
    return Problem("quantize_fp8", dict(x=x), [(x.astype(np.float32) / scale).astype(E4M3), scale])


def unpack(codes, scales):
    values = np.stack([E2M1[codes & 15], E2M1[codes >> 4]], -1).reshape(*codes.shape[:-1], -1)
    return values * wide(scales).repeat(16, -1)


def packed(seed, *shape):
    random = np.random.default_rng(seed)
    codes = random.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
    return codes, random.uniform(0.25, 2, (*shape[:-1], shape[-1] // 16)).astype(E4M3)


def nvfp4_gemv():
    (w, scales), x, ids = packed(6, 3, 40, 64), normal(7, 2, 64), np.array([2, 0])
    arguments = dict(x=x, w=w, w_scale=scales, alpha=0.25, expert_ids=ids, out_dtype="f32")
    return Problem("nvfp4_gemv", arguments, [wide(x) @ unpack(w, scales)[ids].swapaxes(1, 2) / 4])


def gemv(m=24, k=48):
    w, x, bias = normal(8, m, k), normal(9, 3, k), normal(10, m, dtype=np.float32)
    return Problem("gemv", dict(x=x, w=w, bias=bias), [wide(x) @ wide(w).T + bias])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


REQUESTS = dict(
    state_indices=np.array([[2], [0]], np.int32),
    cu_seqlens=np.arange(3),
    num_accepted_tokens=np.ones(2, np.int32),
    first_live_slot=0,
)


def gdn_decode():
    qkv, a, b, gate = normal(11, 2, 512), normal(12, 2, 2), normal(13, 2, 2), normal(14, 2, 2, 128)
    a_log, dt_bias = normal(15, 2, 2, dtype=np.float32)
    state, weight = normal(16, 3, 2, 128, 128, dtype=np.float32), normal(17, 128)
    after, out = wide(state), np.empty((2, 2, 128))
    for token, slot in enumerate((2, 0)):
        q, k, *values = wide(qkv[token]).reshape(4, 128)
        q, k = (each / np.sqrt(each @ each + 1e-6) for each in (q, k))
        for head, v in enumerate(values):
            step = np.log1p(np.exp(wide(a)[token, head] + dt_bias[head]))
            s = after[slot, head] * np.exp(-np.exp(a_log[head]) * step)
            s = after[slot, head] = s + sigmoid(wide(b)[token, head]) * np.outer(v - s @ k, k)
            o = wide((s @ q * 0.1).astype(BF16))
            out[token, head] = o / np.sqrt(np.mean(o**2) + 0.01) * wide(weight)
    arguments = dict(mixed_qkv=qkv, a=a, b=b, a_log=a_log, dt_bias=dt_bias, state=state, **REQUESTS)
    arguments.update(output_gate=gate, norm_weight=weight)
    arguments.update(scale=0.1, norm_eps=0.01, activation="sigmoid")
    return Problem("gdn_decode", arguments, [out * sigmoid(wide(gate))], {"state": after})


def gdn_conv():
    x, weight, state = normal(18, 2, 24), normal(19, 24, 4), normal(20, 3, 3, 24)
    sequence = np.concatenate([state[[2, 0]], x[:, None]], 1)
    total, after = (wide(sequence) * wide(weight).T).sum(1), state.copy()
    after[[2, 0]] = sequence[:, 1:]
    arguments = dict(x=x, weight=weight, conv_state=state, **REQUESTS)
    return Problem("gdn_conv", arguments, [total * sigmoid(total)], {"conv_state": after})


def copy():
    src, dst = normal(21, 4, 8), normal(22, 3, 8)
    arguments = dict(src=src, dst=dst, src_rows=np.array([3, -1]), dst_rows=np.array([0, 2]))
    return Problem("copy", arguments, [], {"dst": np.stack([src[3], dst[1], dst[2] * 0])})


def normed(x, weight):
    return wide(x) / np.sqrt(np.mean(wide(x) ** 2, -1, keepdims=True) + 0.01) * (1 + wide(weight))


def gated(both):
    gate, up = np.split(wide(both), 2, -1)
    return gate * sigmoid(gate) * up


def fp8_gemv():
    w, x, weight, residual = (
        normal(23, 48, 32, dtype=E4M3),
        normal(24, 19, 32),
        normal(25, 32),
        normal(26, 19, 24),
    )
    arguments = dict(x=x, w=w, w_scale=np.full((1, 1), 0.5, np.float32), alpha=0.25)
    arguments.update(
        norm_weight=weight, norm_eps=0.01, norm_offset=1, activation="swiglu", residual=residual
    )
    return Problem(
        "fp8_gemv", arguments, [gated(normed(x, weight) @ wide(w).T / 8) + wide(residual)]
    )


def experts():
    x, (up, scales), down = normal(27, 3, 32), packed(28, 5, 64, 32), normal(29, 5, 32, 32)
    ids, weights = np.array([[4, 0], [1, 4], [2, 3]]), normal(30, 3, 2, dtype=np.float32)
    inner = gated(np.einsum("tpfd,td->tpf", unpack(up, scales)[ids], wide(x)) / 8)
    arguments = dict(x=x, expert_ids=ids, expert_weights=weights, w_down=down)
    arguments.update(w_up=up, w_up_scale=scales, up_alpha=0.125)
    return Problem(
        "experts", arguments, [np.einsum("tp,tpdf,tpf->td", weights, wide(down)[ids], inner)]
    )


def route():
    scores = normal(31, 3, 12, dtype=np.float32)
    ids = np.argsort(-scores)[:, :2]
    weights = 2 * sigmoid(wide(np.take_along_axis(scores, ids, 1)))
    return Problem(
        "route", dict(scores=scores, top_k=2, scoring="sigmoid", scale=2), [ids, weights]
    )


def embed():
    table, ids = normal(32, 7, 24), np.array([6, 0, 6])
    return Problem("embed", dict(table=table, ids=ids), [table[ids]])


def rms_norm():
    x, weight, residual = normal(33, 3, 2, 24), normal(34, 24), normal(35, 3, 2, 24)
    arguments = dict(x=x, weight=weight, residual=residual, eps=0.01, offset=1)
    return Problem(
        "rms_norm", arguments, [normed(x + residual, weight)], {"residual": x + residual}
    )


def swiglu():
    gate, up = normal(36, 2, 3, 24)
    return Problem("swiglu", dict(gate=gate.copy(), up=up.copy()), [gated(np.hstack([gate, up]))])


def rope():
    x, positions, frequencies = (
        normal(37, 3, 2, 16),
        np.array([5, 0, 9]),
        normal(38, 8, dtype=np.float32),
    )
    low, high = np.split(wide(x), 2, -1)
    turned = (low + 1j * high) * np.exp(1j * positions[:, None, None] * frequencies)
    arguments = dict(x=x, positions=positions, frequencies=frequencies)
    return Problem("rope", arguments, [], {"x": np.concatenate([turned.real, turned.imag], -1)})


def gqa_append():
    q, k, v, weight = (
        normal(39, 3, 2, 64),
        normal(40, 3, 1, 64),
        normal(41, 3, 1, 64),
        normal(42, 64),
    )
    caches = {name: np.zeros((1, 4, 1, 64), BF16) for name in ("k_cache", "v_cache")}
    after = {
        name: np.concatenate([0 * k[:1], new[::-1]])[None]
        for name, new in zip(caches, (normed(k, weight), v), strict=True)
    }
    arguments = dict(
        q=q, k=k, v=v, slots=np.array([3, 2, 1]), q_norm=weight, k_norm=weight, **caches
    )
    return Problem(
        "gqa_append", arguments | dict(norm_eps=0.01, norm_offset=1), [normed(q, weight)], after
    )


def gqa_decode():
    q, k, v = normal(43, 3, 2, 64), normal(44, 3, 4, 1, 64), normal(45, 3, 4, 1, 64)
    weights = np.exp(np.einsum("thd,tsd->ths", wide(q), wide(k)[:, :, 0]) / 8)
    arguments = dict(
        q=q, k_cache=k, v_cache=v, block_table=np.arange(3)[:, None], kv_lens=np.full(3, 4)
    )
    return Problem(
        "gqa_decode", arguments, [weights @ wide(v)[:, :, 0] / weights.sum(-1, keepdims=True)]
    )


def sample():
    logits = normal(46, 3, 50, dtype=np.float32)
    arguments = dict(
        logits=logits, slots=np.arange(3), positions=np.arange(3), return_logprobs=True
    )
    arguments["settings"] = np.tile(np.float32([0, 0, 0, 0, 0, 0, 0, 4]), (3, 1))
    return Problem(
        "sample", arguments, [logits.argmax(1), logits.max(1) - np.log(np.exp(wide(logits)).sum(1))]
    )


def random():
    out = np.zeros((3, 8), np.float32)
    return Problem("random", dict(out=out, seed=7, mean=2, deviation=0), [], {"out": out + 2})


ALL = [mla_decode, mla_append, quantize_fp8, nvfp4_gemv, gemv, gdn_decode, gdn_conv, copy]
ALL += [fp8_gemv, experts, route, embed, rms_norm, swiglu, rope, gqa_append, gqa_decode]
ALL += [sample, random]
