"""Loading a checkpoint and using what it published."""

import json

import numpy as np
from checkpoints import K, normal
from harness import ctl, from_inline, inline

X = normal(np.random.default_rng(0), 3, K)
MOE = "model.layers.1.mlp.experts"


def names(daemon):
    return {entry["name"] for entry in json.loads(ctl(daemon, "ls", "--json").stdout)}


def refusal(daemon, *words):
    """The message of a load that must fail and change nothing."""
    before = names(daemon)
    message = ctl(daemon, "load", *words, status=1).stderr
    assert names(daemon) == before
    return message


def stored_bytes(client, name):
    tensor = client.ask("lookup", name=name)["tensor"]
    size = client.ask("list", prefix=name)["names"][0]["bytes"]
    start = tensor.get("offset", 0)
    return client.ask("read", buffer=tensor["buffer"], offset=start, size=size)["data"]


def multiply(client, layer, op="nvfp4_gemv", experts=None):
    tensors = {"w": {"name": layer}, "x": {"dtype": "bf16", "shape": X.shape, "data": X.tobytes()}}
    if experts:
        tensors["expert_ids"] = inline(np.array(experts, "i4"))
    reply = client.ask("call", op=op, tensors=tensors, options={"out_dtype": "f32"})
    return from_inline(reply["outputs"]["out"])


def assert_product(got, *matrices, bias=0):
    wanted = np.stack([X.astype("f8") @ matrix.astype("f8").T + bias for matrix in matrices])
    assert got.shape == wanted.shape
    assert np.all(np.linalg.norm(got - wanted, axis=-1) <= 1e-4 * np.linalg.norm(wanted, axis=-1))


def moe_tensors(convention, layers):
    per_expert = (convention(f"{MOE}.{n}.up_proj", layer) for n, layer in enumerate(layers))
    return {name: tensor for tensors in per_expert for name, tensor in tensors.items()}
