"""Messages, handles and names, against a real daemon."""

import re
import subprocess
import sys

import msgpack
import numpy as np
import pytest
from harness import ROOT, Client, Refused, from_inline, inline

W = np.arange(64, dtype="f2").reshape(4, 16) / 8
X = np.ones((1, 16), "f2")


def refusal(client, kind, **fields):
    with pytest.raises(Refused) as caught:
        client.ask(kind, **fields)
    return caught.value


def multiply(client, w):
    reply = client.ask("call", op="gemv", tensors={"w": w, "x": inline(X)})
    return from_inline(reply["outputs"]["out"]).ravel().tolist()


def assert_serves(client):
    assert multiply(client, inline(W)) == W.sum(axis=1).tolist()


def test_the_example_on_the_protocol_page_runs(daemon):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/protocol.md").read_text(), re.S)[1]
    done = subprocess.run(
        [sys.executable, "-c", f"URL = {daemon.url!r}\n{code}"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.stdout == "[8. 8. 8. 8.]\n", done.stderr


def test_hello_describes_the_daemon(client):
    assert client.hello["version"] == client.hello["epoch"] == client.hello["next_seq"] == 1
    assert client.hello["limits"]["message_bytes"] == 16 << 20
    assert {"descriptors", "doorbells"} <= set(client.hello["features"])
    later = client.exchange({"type": "hello", "version": 7, "from_the_future": True})
    assert (later["code"], later["version"]) == ("ok", 1)


MALFORMED = {
    "empty": (b"", "bad_message", "empty"),
    "not a map": (b"\x93\x01\x02\x03", "bad_message", "not a map"),
    "truncated": (msgpack.packb({"type": "hello"})[:-2], "bad_message", "truncated"),
    "trailing bytes": (msgpack.packb({"type": "hello"}) + b"\0", "bad_message", "follow"),
    "huge declared count": (b"\x81\xa1a\xdd\x02\x00\x00\x00", "bad_message", "truncated"),
    "integer key": (b"\x81\x01\x02", "bad_message", "key"),
    "extension type": (b"\x81\xa1a\xd4\x01\x00", "bad_message", "0xd4"),
    "reserved byte": (b"\x81\xa1a\xc1", "bad_message", "0xc1"),
    "deep": (b"\x81\xa1a" + b"\x91" * 5000 + b"\0", "limit", "nest"),
    "many values": (msgpack.packb({"a": [0] * (1 << 20)}), "limit", "values"),
    "no token": (msgpack.packb({"type": "sync", "seq": 1}), "bad_message", "token"),
    "wrong token": (msgpack.packb({"type": "sync", "token": b"x" * 24}), "expired", "token"),
    "no version": (msgpack.packb({"type": "hello"}), "bad_message", "version"),
    "version 0": (msgpack.packb({"type": "hello", "version": 0}), "unsupported", "version"),
    "field twice": (b"\x83\xa4type\xa5hello" + b"\xa7version\x01" * 2, "bad_message", "twice"),
    "key not UTF-8": (b"\x83\xa4type\xa5hello\xa7version\x01\xa1\xff\x01", "bad_message", "'?'"),
}


def test_malformed_messages_are_refused_by_cause(client):
    for case, (message, code, words) in MALFORMED.items():
        reply = client.exchange(message)
        assert reply["code"] == code and words in reply["message"], (case, reply)
    assert_serves(client)


def test_a_token_with_one_wrong_byte_is_unknown(client):
    token = client.token[:-1] + bytes([client.token[-1] ^ 1])
    assert client.exchange({"type": "sync", "token": token, "seq": 1})["code"] == "expired"


def test_bad_requests_name_their_fault(client):
    w = client.put(W)

    def call(**tensors):
        return {"op": "gemv", "tensors": {"w": w, "x": inline(X), **tensors}}

    cases = [
        ("frobnicate", {}, "bad_message", "frobnicate"),
        ("alloc", {"size": -1}, "bad_message", "size"),
        ("alloc", {"size": 1, "colour": "red"}, "bad_message", "colour"),
        ("alloc", {"size": 1, "memory": "disk"}, "bad_message", "disk"),
        ("alloc", {"size": 2**64 - 1}, "limit", "--max-memory"),
        ("read", {"buffer": w["buffer"], "size": 129}, "bad_argument", "overrun"),
        (
            "read",
            {"buffer": w["buffer"], "offset": 2**64 - 1, "size": 2},
            "bad_argument",
            "overrun",
        ),
        ("write", {"buffer": w["buffer"], "offset": 128, "data": b"x"}, "bad_argument", "overrun"),
        ("call", {"op": "gemm", "tensors": {}}, "bad_argument", "gemm"),
        ("call", call(y=w), "bad_argument", "'y'"),
        ("call", {**call(), "options": {"speed": 11}}, "bad_argument", "speed"),
        ("call", {**call(), "options": {"out_dtype": "f64"}}, "bad_argument", "f64"),
        ("call", call(w={**w, "offset": 2}), "bad_argument", "w: 128 bytes at offset 2 overrun"),
        ("call", call(w={**w, "strides": [17, 1]}), "bad_argument", "overrun"),
        ("call", call(w={**w, "strides": [-16, 1]}), "bad_argument", "negative"),
        ("call", call(w={**w, "shape": [2**62, 2**62]}), "bad_argument", "larger than any"),
        ("call", call(w={**w, "shape": [1] * 7}), "bad_argument", "axes"),
        ("call", call(w={**w, "dtype": "f128"}), "bad_argument", "f128"),
        ("call", call(x={**inline(X), "data": b"abc"}), "bad_argument", "x: got 3 bytes"),
        ("call", call(x={"dtype": "f16", "shape": [1, 16]}), "bad_argument", "x: needs"),
        ("call", call(x=7), "bad_message", "x: "),
        ("call", call(out={**w, "shape": [1, 1, 4]}), "bad_argument", "overlaps w"),
        ("call", call(w={"name": "nobody"}), "not_found", "nobody"),
        ("call", call(w={**w, "shape": [2**26, 16], "strides": [0, 1]}), "limit", "inline"),
        ("calls", {"calls": [call()] * 2049}, "limit", "2048"),
        ("prepare", {"calls": [call()]}, "bad_argument", "call 0: x: needs a buffer"),
        ("run", {"step": 1}, "bad_handle", "step 1"),
    ]
    for kind, fields, code, words in cases:
        refused = refusal(client, kind, **fields)
        assert refused.code == code and words in refused.message, (kind, words, refused)
    assert_serves(client)


def test_a_bad_index_is_named_and_the_other_rows_complete(client):
    rows = np.arange(12, dtype="f4").reshape(3, 4)
    tensors = {
        "src": inline(rows),
        "src_rows": inline(np.array([2, 99, 0], "i4")),
        "dst": inline(np.full((3, 4), -1, "f4")),
    }
    refused = refusal(client, "call", op="copy", tensors=tensors)
    assert refused.code == "bad_index"
    assert refused.message.startswith("src_rows[1] = 99 is out of range: it must be a row of src")
    assert from_inline(refused.reply["outputs"]["dst"])[:, 0].tolist() == [8, -1, 0]
    assert_serves(client)


def test_stale_and_foreign_handles_are_refused(daemon, client):
    w = client.put(W)
    with Client(daemon.url) as other:
        assert refusal(other, "read", buffer=w["buffer"], size=1).code == "bad_handle"
        assert refusal(other, "free", buffer=w["buffer"]).code == "bad_handle"
        assert refusal(other, "publish", tensors={"stolen": w}).code == "bad_handle"
        with pytest.raises(Refused, match="bad_handle: w:"):
            multiply(other, w)
        with pytest.raises(Refused, match="bad_handle"):
            other.pass_descriptors("map", buffer=w["buffer"])
    client.ask("free", buffer=w["buffer"])
    assert client.put(W)["buffer"] != w["buffer"]
    assert refusal(client, "free", buffer=w["buffer"]).code == "bad_handle"
    assert refusal(client, "read", buffer=w["buffer"], size=1).code == "bad_handle"


@pytest.mark.parametrize("memory", ["device", "host", "weights"])
def test_a_published_tensor_is_sealed_and_outlives_its_publisher(daemon, client, memory):
    with Client(daemon.url) as publisher:
        w = publisher.put(W, memory)
        publisher.ask("publish", tensors={"w": w, "row": {**w, "offset": 32, "shape": [1, 16]}})
        in_place = client.ask("lookup", name="w")["tensor"]["buffer"] == w["buffer"]
        assert in_place == (memory == "weights")
        scribble = publisher.submit("write", buffer=w["buffer"], data=bytes(128))()
        assert scribble["code"] == ("denied" if in_place else "ok")
        publisher.ask("bye")

    shared = client.ask("lookup", name="w")["tensor"]
    assert multiply(client, {"name": "w"}) == multiply(client, shared) == W.sum(axis=1).tolist()
    assert multiply(client, {"name": "row"}) == [W[1].sum()]
    assert refusal(client, "write", buffer=shared["buffer"], data=b"x").code == "denied"
    overwrite = {"src": inline(W), "dst": {"name": "w"}}
    assert refusal(client, "call", op="copy", tensors=overwrite).code == "denied"
    with pytest.raises(Refused, match="denied"):
        client.pass_descriptors("map", buffer=shared["buffer"])

    client.ask("remove", names=["w", "row"])
    assert refusal(client, "read", buffer=shared["buffer"], size=1).code == "bad_handle"


def test_a_step_cannot_write_what_was_published_after_it_was_prepared(client):
    w, zeros = client.put(W, "weights"), client.put(np.zeros_like(W))
    step = client.ask("prepare", calls=[{"op": "copy", "tensors": {"src": zeros, "dst": w}}])[
        "step"
    ]
    client.ask("publish", tensors={"w": w})
    client.ask("run", step=step)
    assert multiply(client, {"name": "w"}) == W.sum(axis=1).tolist()


def test_publish_and_remove_change_all_names_or_none(client):
    w, doubled = client.put(W), client.put(2 * W)
    client.ask("publish", tensors={"taken": w})
    assert refusal(client, "publish", tensors={"a": w, "taken": w}).code == "exists"
    assert (
        refusal(client, "publish", tensors={"a": w, "b": {**w, "offset": 8}}).code == "bad_argument"
    )
    assert refusal(client, "publish", tensors={"a": w, "line\nbreak": w}).code == "bad_argument"
    assert refusal(client, "remove", names=["taken", "absent"]).code == "not_found"
    assert [entry["name"] for entry in client.ask("list")["names"]] == ["taken"]
    client.ask("publish", tensors={"taken": doubled}, replace=True)
    assert multiply(client, {"name": "taken"}) == (2 * W).sum(axis=1).tolist()


def test_names_published_in_pieces_appear_together_and_list_in_pages(client):
    w = client.put(W, "weights")
    names = [f"n{i * 7919 % 5000:04}" for i in range(5000)]
    client.ask("publish", tensors=dict.fromkeys(names[:3000], w), more=True)
    assert client.ask("list")["names"] == []
    assert "3000" in refusal(client, "publish", tensors={"late": w}, staged=2999).message
    client.ask("publish", tensors=dict.fromkeys(names[:3000], w), more=True)
    client.ask("publish", tensors=dict.fromkeys(names[3000:], w), staged=3000)

    listed, more = [], True
    while more:
        page = client.ask("list", after=listed[-1] if listed else None)
        listed += [entry["name"] for entry in page["names"]]
        more = page["more"]
    assert listed == sorted(names)
    assert len(client.ask("list", prefix="n12")["names"]) == 100


def test_a_layer_supplies_the_inputs_that_a_call_leaves_out(client):
    alpha, bias = client.put(np.array([2], "f4")), client.put(np.ones(4, "f4"))
    client.ask("publish", tensors={"up:w": client.put(W), "up:alpha": alpha, "up:bias": bias})
    assert multiply(client, {"name": "up"}) == (2 * W.sum(axis=1) + 1).tolist()
    own_alpha = {"w": {"name": "up"}, "x": inline(X), "alpha": inline(np.array([0], "f4"))}
    out = client.ask("call", op="gemv", tensors=own_alpha)["outputs"]["out"]
    assert from_inline(out).ravel().tolist() == [1] * 4


def test_a_decode_loop_keeps_one_plan_and_its_workspace_as_it_grows(daemon, client):
    kv, q = client.put(np.ones((40, 16, 576), "f2")), client.put(np.ones((2, 16, 576), "f2"))
    seen = set()
    for pages in range(1, 21):
        table = inline(np.arange(2 * pages, dtype="i4").reshape(2, pages))
        lengths = inline(np.array([16 * pages, 15 * pages], "i4"))
        tensors = {"q": q, "kv": kv, "block_table": table, "kv_lens": lengths}
        reply = client.ask("call", op="mla_decode", tensors=tensors, options={"sm_scale": 1 / 24})
        out = from_inline(reply["outputs"]["out"])
        assert np.allclose(out, 1, atol=1e-3)
        stats = daemon.stats()
        seen.add((stats["plans"]["misses"], stats["memory"]["workspace_bytes"]))
    assert len(seen) == 1 and stats["plans"]["misses"] == 1


def test_plans_are_cached_by_shape_and_bounded(start_daemon):
    daemon = start_daemon("--max-plans", 2)
    with Client(daemon.url) as client:
        for rows in [1, 1, 2, 1, 3, 1, 2]:
            assert multiply(client, inline(W[:rows])) == W[:rows].sum(axis=1).tolist()
    stats = daemon.stats()
    assert stats["plans"] == {"cached": 2, "hits": 3, "misses": 4, "evictions": 2}
    assert stats["ops"]["gemv"]["calls"] == sum(stats["ops"]["gemv"]["gpu_time"]["buckets"]) == 7
