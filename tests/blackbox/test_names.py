"""Layers are whole and have one owner, and only what is published can be read."""

import json
import os

import numpy as np
import pytest
from harness import BACKEND, Client, Refused, ctl, eventually, free_port, from_inline, inline
from workloads import MIB, gemv_call

W, X, BIAS = np.ones((4, 16), "f2"), np.ones((1, 16), "f2"), np.full(4, 100, "f4")
SECRET = 0xAB
maps = pytest.mark.skipif(BACKEND != "cpu", reason="mmap cannot map a GPU's memory")


def product(client, layer="up"):
    reply = client.ask("call", **gemv_call({"name": layer}, X))
    return from_inline(reply["outputs"]["out"]).flat[0]


def names(client):
    return [entry["name"] for entry in client.ask("list")["names"]]


def restart(daemon, *clients):
    daemon.kill_engine()
    for client in clients:
        client.redial()


def test_nobody_adds_to_another_users_layer(start_daemon):
    url = f"tcp://127.0.0.1:{free_port()}"
    daemon = start_daemon("--listen", url, "--insecure")
    with Client(daemon.url) as owner, Client(url) as stranger:
        owner.ask("publish", tensors={"up:w": owner.put(W)})
        for replace in False, True:
            with pytest.raises(Refused, match="denied: 'up:bias' .* another user's layer"):
                stranger.ask("publish", tensors={"up:bias": stranger.put(BIAS)}, replace=replace)
        with pytest.raises(Refused, match="denied"):
            stranger.ask("publish", refused={"up": "I say so"}, replace=True)
        assert product(owner) == 16
        owner.ask("publish", tensors={"up:bias": owner.put(BIAS)})
        assert product(stranger) == 116


def test_a_layer_goes_whole(daemon, client):
    layer = {"up:w": client.put(W), "up:alpha": client.put(np.full((1, 1), 0.5, "f4"))}
    client.ask("publish", tensors=layer)
    for fields in {"names": ["up:alpha"]}, {"names": ["up:w"]}, {"prefixes": ["up:a"]}:
        with pytest.raises(Refused, match="bad_argument: .* part of a layer, which goes whole"):
            client.ask("remove", **fields)
    with pytest.raises(Refused, match="not_found: nothing is published under 'down'"):
        client.ask("remove", prefixes=["up", "down"])
    assert product(client) == 8
    with pytest.raises(
        Refused, match="not_found: 'up' is a layer.* parts are alpha, w: .*'up:alpha'"
    ):
        client.ask("lookup", name="up")
    for fields in {"names": ["up"]}, {"names": list(layer)}, {"prefixes": ["u", "up"]}:
        client.ask("remove", **fields)
        assert names(client) == []
        client.ask("publish", tensors=layer)


def test_a_layers_parts_follow_from_the_ops(client):
    ones = np.ones((1, 32, 16), "f2")
    parts = {"w_up": ones, "w_down": ones[:, :16], "down_alpha": np.full((1, 1), 2, "f4")}
    client.ask("publish", tensors={f"mlp:{k}": client.put(v) for k, v in parts.items()})
    x = {**inline(np.full((1, 16), 0x3F80, "u2").view("f2")), "dtype": "bf16"}
    out = client.ask("call", op="experts", tensors={"x": x, "w_up": {"name": "mlp"}})["outputs"]
    bits = np.frombuffer(out["out"]["data"], "u2").astype("u4") << 16
    assert bits.view("f4").tolist() == [2 * 16 * 16 * 16] * 16

    client.ask("publish", tensors={"up:w": client.put(W), "up:w_scale": client.put(BIAS)})
    with pytest.raises(Refused, match="has a w_scale, which gemv does not take"):
        product(client)


def test_a_refused_layer_answers_with_its_cause(daemon, client):
    client.ask("publish", tensors={"up:w": client.put(W)})
    with pytest.raises(Refused, match="exists"):
        client.ask("publish", refused={"up": "it is rotated"})
    refused = {"up": "it is rotated", "both": "it is transposed"}
    client.ask("publish", tensors={"both": client.put(W)}, refused=refused, replace=True)
    restart(daemon, client)
    call = gemv_call({"name": "up"}, X)
    for kind, fields in [
        ("call", call),
        ("prepare", {"calls": [call]}),
        ("lookup", {"name": "up"}),
        ("lookup", {"name": "up:w"}),
    ]:
        with pytest.raises(Refused, match="unsupported: .*'up' was refused: it is rotated"):
            client.ask(kind, **fields)
    with pytest.raises(Refused, match="it is transposed"):
        product(client, "both")
    assert client.ask("lookup", name="both")["tensor"]["shape"] == [4, 16]
    listed = json.loads(ctl(daemon, "ls", "--json").stdout)
    assert {each["name"]: each["refused"] for each in listed} == refused and len(listed) == 2
    assert "up: it is rotated" in ctl(daemon, "ls").stdout

    with pytest.raises(Refused, match="exists: .* part of a refused layer"):
        client.ask("publish", tensors={"up:bias": client.put(BIAS)}, replace=True)
    client.ask("publish", tensors={"up:w": client.put(W)}, replace=True)
    ctl(daemon, "rm", "both")
    assert product(client) == 16 and names(client) == ["up:w"]


def piece(buffer, offset, *shape, **fields):
    return {"buffer": buffer, "offset": offset, "dtype": "u8", "shape": list(shape), **fields}


def secrets_seen(client, buffer):
    """By reads and by calls, dense and strided, all over the first KiB of the buffer."""
    seen = b""
    for offset in range(0, 1024, 16):
        attempts = [("read", {"buffer": buffer, "offset": offset, "size": n}) for n in (16, 32)]
        for src in piece(buffer, offset, 1, 16), piece(buffer, offset, 2, 16, strides=[64, 1]):
            dst = inline(np.zeros(src["shape"], "u1"))
            attempts.append(("call", {"op": "copy", "tensors": {"src": src, "dst": dst}}))
        for reply in [client.submit(kind, **fields) for kind, fields in attempts]:
            answer = reply()
            assert answer["code"] in ("ok", "denied", "bad_argument")
            seen += answer.get("outputs", {}).get("dst", answer).get("data", b"")
    return seen.count(SECRET)


@pytest.mark.parametrize("memory", ["device", "weights", "mappable_weights"])
@pytest.mark.parametrize("rows", [1, 4])
def test_only_published_bytes_can_be_read(daemon, client, memory, rows):
    data = np.full((16, 64), SECRET, "u1")
    data[5 : 5 + rows, 16:32] = 7
    buffer = client.put(data, memory)["buffer"]
    tensor = piece(buffer, 5 * 64 + 16, rows, 16, strides=[64, 1])
    client.ask("publish", tensors={"t": tensor}, mappable=memory == "mappable_weights")
    with Client(daemon.url) as other:
        found = other.ask("lookup", name="t")["tensor"]
        restart(daemon, client, other)
        assert secrets_seen(other, found["buffer"]) == 0
        tensors = {"src": found, "dst": inline(np.zeros((rows, 16), "u1"))}
        assert other.ask("call", op="copy", tensors=tensors)["outputs"]["dst"]["data"] == bytes(
            [7] * 16 * rows
        )
    assert client.ask("read", buffer=buffer, size=1024)["data"] == data.tobytes()


def test_a_removed_tensor_cannot_be_read_through_its_neighbour(daemon, client):
    buffer = client.put(np.repeat(np.array([7, SECRET], "u1"), 512), "weights")["buffer"]
    client.ask("publish", tensors={"a": piece(buffer, 0, 512), "b": piece(buffer, 512, 512)})
    with Client(daemon.url) as other:
        assert secrets_seen(other, buffer) > 0
        client.ask("remove", names=["b"])
        assert secrets_seen(other, buffer) == 0


@maps
@pytest.mark.parametrize("secret", ["same buffer", "neighbour", "freed neighbour", "later"])
def test_a_mapping_shows_only_published_bytes(daemon, client, secret):
    def put(*values):
        return client.put(np.repeat(np.array(values, "u1"), 256), "mappable_weights")["buffer"]

    buffer = put(7, SECRET) if secret == "same buffer" else put(7)
    if "neighbour" in secret:
        neighbour = put(SECRET)
    if secret == "freed neighbour":
        client.ask("free", buffer=neighbour)
    restart(daemon, client)
    client.ask("publish", tensors={"t": piece(buffer, 0, 256)}, mappable=True)
    restart(daemon, client)
    found = client.ask("lookup", name="t")["tensor"]["buffer"]
    assert (found == buffer) == (secret != "same buffer")
    where, (fd,) = client.pass_descriptors("map", buffer=found)
    put(SECRET)
    slab = os.pread(fd, where["slab_size"], 0)
    os.close(fd)
    assert slab[where["offset"] :][:256] == bytes([7] * 256) and SECRET not in slab


def publish_mappable(client, **arrays):
    tensors = {name: client.put(array, "mappable_weights") for name, array in arrays.items()}
    client.ask("publish", tensors=tensors, mappable=True, replace=True)
    for tensor in tensors.values():
        client.ask("free", buffer=tensor["buffer"])
    return tensors["w"]["buffer"]


@maps
@pytest.mark.parametrize(("lasting_bytes", "tells"), [(4, False), (4, True), (MIB // 4, True)])
def test_replaced_weights_are_given_back_once_unmapped(daemon, client, lasting_bytes, tells):
    rounds = 40
    for i in range(rounds):
        lasting = {f"keep{i}": np.zeros(lasting_bytes, "u1")}
        buffer = publish_mappable(client, w=np.full(3 * MIB // 2, i, "u1"), **lasting)
        _, (fd,) = client.pass_descriptors("map", buffer=buffer, until_unmap=tells)
        os.close(fd)
        if tells:
            client.pass_descriptors("unmap", buffer=buffer)
    assert daemon.stats()["memory"]["device_bytes"] <= 12 * MIB + 2 * rounds * lasting_bytes


@maps
@pytest.mark.parametrize("ending", ["unmap", "bye", "evict"])
def test_a_mapping_keeps_its_bytes_until_it_ends(daemon, client, ending):
    def replace_a_few_times():
        for value in range(2, 5):
            publish_mappable(client, w=np.full(256, value, "u1"))
        return os.pread(fd, 256, where["offset"]) == bytes([1] * 256)

    with Client(daemon.url) as replica:
        buffer = publish_mappable(client, w=np.full(256, 1, "u1"), keep=np.zeros(1, "u1"))
        where, (fd,) = replica.pass_descriptors("map", buffer=buffer, until_unmap=True)
        assert replace_a_few_times()
        restart(daemon, client, replica)
        assert replace_a_few_times()
        if ending == "unmap":
            replica.pass_descriptors("unmap", buffer=buffer)
        elif ending == "bye":
            replica.ask("bye")
        else:
            daemon.admin("evict", client=replica.hello["client"])
            eventually(lambda: len(daemon.stats()["clients"]) == 1)
        assert daemon.stats()["memory"]["buffers"] == 2
        restart(daemon, client)
        assert replace_a_few_times() == (ending == "evict")
        os.close(fd)
