"""Write a fuzz target's first inputs, and a dictionary of the words in them.

Usage: seeds.py TARGET CORPUS_FOLDER DICTIONARY_FILE
"""

import json
import math
import re
import struct
import sys
from pathlib import Path

import msgpack

SIZES = {"u8": 1, "e2m1": 1, "e4m3": 1, "bf16": 2, "f16": 2, "f32": 4, "i32": 4}
ARENA = 1 << 19


def handle(n):
    """See fuzz_request.c. A client's first slab is number 1, and its first buffer number 2."""
    return int.from_bytes(b"HANDLE_" + bytes([n]), "big")


def inline(dtype, *shape):
    return {"dtype": dtype, "shape": shape, "data": bytes(SIZES[dtype] * math.prod(shape))}


def indices(*values, shape=None):
    data = struct.pack(f"<{len(values)}i", *values)
    return {"dtype": "i32", "shape": shape or [len(values)], "data": data}


def stored(place, dtype, *shape):
    return {"buffer": handle(2), "offset": place << 14, "dtype": dtype, "shape": shape}


def call(op, options=None, **tensors):
    return {"op": op, "tensors": tensors, "options": options or {}}


def calls():
    q, kv = stored(0, "bf16", 1, 2, 576), stored(1, "bf16", 2, 4, 576)
    fp8 = {"kv": stored(1, "e4m3", 2, 4, 576), "kv_scale": inline("f32")}
    pages = {"kv_indptr": indices(0, 2), "kv_indices": indices(1, 0), "kv_lens": indices(5)}
    table = {"block_table": indices(1, 0, shape=[1, 2]), "kv_lens": indices(7)}
    one = {"state_indices": indices(1, shape=[1, 1]), "cu_seqlens": indices(0, 1)}
    one["num_accepted_tokens"] = indices(1)
    rows = {"src": stored(0, "f32", 2, 4), "dst": {**stored(1, "f32", 2, 4), "strides": [8, 1]}}
    return [
        call("mla_decode", {"sm_scale": 0.1, "causal": False}, q=q, kv=kv, **pages, lse={}),
        call("mla_decode", {"q_fp8": "always"}, q=q, **fp8, **table, qo_indptr=indices(0, 1)),
        call("mla_decode", {"num_splits": 2}, q=q, kv=kv, topk_indices=indices(3, shape=[1, 1])),
        call("mla_append", rows=stored(0, "bf16", 1, 576), slots=indices(2), **fp8),
        call("quantize_fp8", x=inline("bf16", 2, 4)),
        call("gemv", w=stored(0, "f16", 2, 2, 16), x=inline("f16", 1, 16), expert_ids=indices(1)),
        call(
            "nvfp4_gemv",
            {"out_dtype": "f32", "scale_layout": "plain"},
            w=stored(0, "e2m1", 2, 8),
            w_scale=inline("e4m3", 2, 1),
            x=inline("bf16", 1, 16),
            alpha=inline("f32"),
            bias=inline("f32", 2),
        ),
        call(
            "gdn_decode",
            {"activation": "sigmoid", "first_live_slot": 0},
            mixed_qkv=stored(0, "bf16", 1, 384),
            a=inline("bf16", 1, 1),
            b=inline("bf16", 1, 1),
            a_log=inline("f32", 1),
            dt_bias=inline("f32", 1),
            state=stored(4, "bf16", 2, 1, 128, 128),
            output_gate=stored(1, "bf16", 1, 1, 128),
            norm_weight=stored(2, "bf16", 128),
            **one,
        ),
        call(
            "gdn_conv",
            x=inline("bf16", 1, 8),
            weight=stored(0, "bf16", 8, 4),
            conv_state=stored(1, "bf16", 2, 3, 8),
            **one,
        ),
        call("copy", **rows, src_rows=indices(1, -1), dst_rows=indices(0, 1)),
        call("copy", **rows),
    ]


def ask(kind, **fields):
    return {"type": kind, **fields}


def model_sessions():
    def own(kind, number, dtype, *shape):
        return {"buffer": kind << 56 | number, "dtype": dtype, "shape": shape}

    def tokens(*values):
        return indices(*values)["data"]

    x, last, logits = own(1, 1, "bf16", -1, 64), own(1, 2, "bf16", -2, 64), own(1, 3, "f32", -2, 32)
    table, q = stored(0, "bf16", 32, 64), own(1, 1, "bf16", -1, 1, 64)
    caches = {"k_cache": own(2, 0, "bf16", 1, 4, 1, 64), "v_cache": own(2, 1, "bf16", 1, 4, 1, 64)}
    spec = {"name": "m", "vocabulary": 32, "context": 16, "page_tokens": 4, "end_tokens": [1]}
    spec |= {"pool_tokens": 24, "pool_sequences": 2, "sampling": {"top_p": 0.5}}
    pools = [{"per": "page", "bytes": 512}] * 2 + [{"per": "slot", "bytes": 8}]
    program = [
        call("embed", table=table, ids=own(3, 0, "i32", -1), out=x),
        call(
            "gqa_append",
            q=q,
            k=q,
            v=q,
            slots=own(3, 2, "i32", -1),
            q_out=own(1, 4, "bf16", -1, 1, 64),
            **caches,
        ),
        call("embed", table=x, ids=own(3, 7, "i32", -2), out=last),
        call("gemv", {"out_dtype": "f32"}, w=table, x=last, out=logits),
    ]
    start = [
        ask("alloc", size=ARENA, memory="weights"),
        ask("add_model", spec=spec, pools=pools, calls=program, logits=logits["buffer"]),
        ask("open", sequence=1, model="m"),
        ask("feed", sequence=1, turn=1, at=0, tokens=tokens(2, 3, 4, 5, 6), logits=2),
        ask("fork", sequence=2, parent=1, length=4),
    ]
    sampling = {"temperature": 1.0, "top_k": 3, "min_p": 0.1, "repetition_penalty": 1.1}
    turns = [
        {"max_tokens": 9, "sampling": sampling, "seed": 1, "stop_tokens": [2], "top_logprobs": 2},
        {
            "tokens": tokens(1, 2),
            "prompt_logprobs": True,
            "bias_tokens": tokens(1),
            "biases": bytes(4),
        },
        {"mask": tokens(6), "mask_each": True, "logprobs": True},
    ]
    ends = [ask("receive"), ask("allow", sequence=2, at=5, mask=tokens(1)), ask("receive")]
    return [[*start, ask("generate", sequence=2, **turn), *ends] for turn in turns] + [
        [*start, ask("close", sequence=1), ask("models", name="m"), ask("remove_model", name="m")],
        [ask("check_model", spec={**spec, "weight_bytes": 1 << 30})],
    ]


def request_seeds():
    alloc, span = ask("alloc", size=ARENA), {"buffer": handle(2), "offset": 8}
    write, read = {**span, "data": b"abcd"}, {**span, "size": 4}
    layer = {"up:w": stored(0, "f16", 2, 16), "up:bias": stored(1, "f32", 2)}
    sessions = [[alloc, ask("call", **each)] for each in calls()] + [
        [ask("hello", version=1, name="seed", priority="high", auth="secret")],
        [ask("sync", token=bytes(24), seq=1)],
        [alloc, ask("calls", calls=calls()[-2:], deadline_us=10**7)],
        [alloc, ask("write", **write), ask("read", **read), ask("free", buffer=handle(2))],
        [
            alloc,
            ask("prepare", calls=calls()[-1:]),
            ask("run", step=1, write=[write], read=[read]),
            ask("release", step=1),
        ],
        [
            ask("alloc", size=ARENA, memory="weights"),
            ask("publish", tensors=layer, more=True),
            ask("publish", tensors={}, staged=2, replace=True, mappable=False),
            ask("call", **call("gemv", w={"name": "up"}, x=inline("f16", 1, 16))),
            ask("lookup", name="up:w"),
            ask("list", prefix="up", after="up:a"),
            ask("remove", names=["up"]),
        ],
        [
            ask("alloc", size=ARENA, memory="mappable_weights"),
            ask("publish", tensors=layer, refused={"down": "rotated"}, mappable=True),
            ask("lookup", name="down"),
            ask("remove", prefixes=["u", "d"]),
        ],
        [
            ask("alloc", size=ARENA),
            ask("alloc", size=ARENA, memory="transfer"),
            ask("write", buffer=handle(2), size=64, via=handle(4), via_offset=8),
            ask("read", buffer=handle(2), offset=8, size=64, via=handle(4)),
        ],
        [ask("doorbell"), ask("close_doorbell", doorbell=handle(1)), ask("sync"), ask("bye")],
        [ask("import", ipc_handle=bytes(64), offset=0, size=8), ask("import", descriptor=1)],
    ]
    return [
        b"\xc1\xc1".join(map(msgpack.packb, session)) for session in sessions + model_sessions()
    ]


def reply_seeds():
    limits = ["message_bytes", "inline_bytes", "queue_depth", "queue_bytes", "reply_cache_bytes"]
    hello = {"version": 1, "token": bytes(24), "epoch": 1, "features": ["doorbells"]}
    entry = {"name": "a", "dtype": "f16", "shape": [2], "bytes": 4, "uid": 0}
    replies = [
        {**hello, "device": {"name": "cpu"}, "limits": dict.fromkeys(limits, 1 << 16)},
        {"outputs": [{"out": inline("f32", 2, 2)}], "queue_ns": 1, "gpu_ns": 2, "call": 0},
        {"data": [bytes(4), bytes(8)]},
        {"data": bytes(8)},
        {"buffer": 7, "size": 1},
        {"tensor": {**stored(1, "f32", 2, 4), "strides": [8, 1]}},
        {"names": [entry, {**entry, "name": "b"}], "more": True},
        {"uptime_s": 1.5, "pid": -1, "clients": [{"name": "é", "local": True, "uid": None}]},
    ]
    return [
        bytes([function]) + msgpack.packb({"code": code, "message": "why", **reply})
        for function, reply in enumerate(replies)
        for code in ["ok", "bad_index", "busy"]
    ]


def safetensors_seeds():
    def file(*tensors, **header):
        end = 0
        for name, dtype, shape, size in tensors:
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
            end += size
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + bytes(end)

    return [
        file(),
        file(("a", "F32", [], 4), ("b", "BF16", [2, 3], 12), __metadata__={"format": "pt"}),
        file(("w", "F4", [2, 4], 4), ("s", "F8_E4M3", [2], 2), ("none", "I64", [0, 5], 0)),
        file(("é", "U8", [1, 1, 1, 1, 1, 2], 2), ("flag", "BOOL", [1], 1)),
    ]


def main(target, corpus, dictionary):
    seeds = {"request": request_seeds, "reply": reply_seeds, "safetensors": safetensors_seeds}
    words = set()
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds[target]()):
        (corpus / f"seed-{number}").write_bytes(seed)
        words.update(re.findall(rb"[\xa1-\xbf]?\w{2,}", seed))
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in sorted(words))
    dictionary.write_text("".join(f'"{word}"\n' for word in escaped))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
