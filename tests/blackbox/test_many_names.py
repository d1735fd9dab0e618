"""Work on many names or buffers is done in slices, and names still change at one instant."""

import os
import signal

import numpy as np
import pytest
from harness import Client, checked, eventually, from_inline
from workloads import gemv_call

LAYERS = 5000
X = np.ones((1, 16), "f2")


def layers(client, weight, alpha):
    w = client.put(np.full((1, 16), weight, "f2"), "weights")
    scale = client.put(np.full((1, 1), alpha, "f4"), "weights")
    return {f"l{i:05}:{k}": v for i in range(LAYERS) for k, v in [("w", w), ("alpha", scale)]}


def products(client):
    """Of the first and the last layer, in one request; None if there are none."""
    calls = [gemv_call({"name": f"l{i:05}"}, X) for i in (0, LAYERS - 1)]
    reply = client.submit("calls", calls=calls)()
    if reply["code"] == "not_found" and reply["call"] == 0:
        return None
    return tuple(from_inline(each["out"]).item() for each in checked(reply)["outputs"])


def count_names(client):
    count, page = 0, {"more": True, "names": [{"name": ""}]}
    while page["more"]:
        page = client.ask("list", after=page["names"][-1]["name"])
        count += len(page["names"])
    return count


def watch(other, until):
    seen = [products(other)]
    while seen[-1] != until:
        seen.append(products(other))
    return seen


def test_others_are_served_meanwhile_and_see_all_of_it_or_none(daemon, client):
    with Client(daemon.url) as other:
        client.ask("publish", tensors=layers(client, 1, 2))
        done = client.submit("publish", tensors=layers(client, 4, 8), replace=True)
        assert set(watch(other, (512, 512))) <= {(32, 32), (512, 512)}
        checked(done())
        done = client.submit("remove", prefixes=["l"])
        seen = watch(other, None)
        checked(done())
        assert set(seen) == {(512, 512), None} and len(seen) > 2


def test_changes_of_the_same_layers_take_turns(daemon, client):
    with Client(daemon.url) as other:
        changes = [(c, layers(c, value, value)) for c, value in [(client, 1), (other, 2)]]
        for done in [c.submit("publish", tensors=each, replace=True) for c, each in changes]:
            checked(done())
        assert products(client) in [(16, 16), (64, 64)]
        assert daemon.stats()["memory"]["names"] == 2 * LAYERS


@pytest.mark.parametrize("in_effect", [False, True])
def test_a_crash_leaves_all_of_it_or_none(daemon, client, in_effect):
    client.ask("publish", tensors=layers(client, 1, 2))
    before = daemon.stats()
    with Client(daemon.url) as other:
        client.submit("publish", tensors=layers(client, 4, 8), replace=True)
        if in_effect:
            watch(other, (512, 512))
        while daemon.stats()["memory"]["published_bytes"] == before["memory"]["published_bytes"]:
            if products(other) == (512, 512):
                break
    os.kill(before["engine_pid"], signal.SIGKILL)
    daemon.wait_for_epoch(before["epoch"] + 1)
    outcomes = set()
    for _ in range(2):
        with Client(daemon.url) as other:
            outcomes.add(products(other))
            assert count_names(other) == daemon.stats()["memory"]["names"] == 2 * LAYERS
        daemon.kill_engine()
    assert outcomes == {(512, 512)} or (outcomes == {(32, 32)} and not in_effect)


@pytest.mark.parametrize("ending", ["bye", "evict"])
def test_a_client_with_many_scattered_buffers_goes_whole(daemon, client, ending):
    buffers = []
    for _ in range(30):
        replies = [client.submit("alloc", size=1) for _ in range(100)]
        buffers += [checked(reply())["buffer"] for reply in replies]
        for reply in [client.submit("free", buffer=each) for each in buffers[-100::2]]:
            checked(reply())
    daemon.kill_engine()
    assert daemon.stats()["memory"]["buffers"] == len(buffers) // 2
    if ending == "bye":
        client.redial()
        client.ask("bye")
    else:
        daemon.admin("evict", client=client.hello["client"])
        eventually(lambda: not daemon.stats()["clients"])
    assert daemon.stats()["memory"]["slabs"] == 0
