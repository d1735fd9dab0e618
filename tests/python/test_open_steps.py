"""Steps that leave their token count open."""

import numpy as np
import pytest

import decoded

MOST = 5


def values(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("f2")


def layer(ops, w, x, slots, cache, out):
    """Two products, of which the second takes some columns of the first, and a store."""
    wide = ops.gemv(w=w, x=x)
    ops.gemv(w=w, x=wide[:, 16:48], out=out)
    ops.copy(src=out, dst_rows=slots, dst=cache)


@pytest.mark.parametrize("way", ["run", "submit", "enqueue"])
def test_a_run_is_that_of_its_size_and_leaves_other_rows(client, kit, way):
    w, x, slots = values(64, 32), values(MOST, 32), np.arange(MOST)[::-1].copy()
    w, x, slots = kit.put(w), kit.put(x), kit.put(slots)
    cache, out, wanted_cache, wanted_out = (kit.put(np.full((MOST, 64), 7, "f2")) for _ in "abcd")
    with client.record(tokens=MOST) as step:
        step.open(x, slots)
        layer(step, w, x, slots, cache, out)
    for n in [1, 3, MOST]:
        request = getattr(step, way)(tokens=n)
        if request:
            request.wait()
        client.synchronize()
        layer(client, w, x[:n], slots[:n], wanted_cache, wanted_out[:n])
        assert (kit.get(out) == kit.get(wanted_out)).all()
        assert (kit.get(cache) == kit.get(wanted_cache)).all()


def test_several_entries_for_each_token_and_a_second_count(local):
    picks = local.tensor(np.ones((MOST, 2, 16), "f4"))
    flat, last = local.tensor(np.zeros((2 * MOST, 16), "f4")), local.tensor(np.zeros((3, 16), "f4"))
    chosen = local.tensor(np.array([0, 3, 99], "i4"))
    with local.record(tokens=MOST, sequences=3) as step:
        step.open(picks, flat)
        step.open(chosen, last, follows="sequences")
        step.copy(src=picks.view(-1, 16), dst=flat)
        step.copy(src=flat, src_rows=chosen, dst=last)
    step.run(tokens=2, sequences=2)
    assert local.read(flat)[:, 0].tolist() == [1] * 4 + [0] * 6
    assert local.read(last)[:, 0].tolist() == [1, 1, 0]


def test_mistakes_are_named(local):
    w, x = values(16, 32), values(MOST, 32)
    with local.record(tokens=MOST) as step:
        with pytest.raises(decoded.BadArgument, match="cannot follow at most 5 tokens"):
            step.open(w)
        with pytest.raises(decoded.BadArgument, match="not recorded with a number of sequences"):
            step.open(x, follows="sequences")
        step.open(x)
        with pytest.raises(decoded.BadArgument, match="x: .* a part of an open tensor"):
            step.gemv(w=w, x=x[:2])
        step.gemv(w=w, x=x)
    for tokens, words in [(0, "give it, from 1 to 5"), (6, "at most 5"), (1.5, "needs a count")]:
        with pytest.raises(decoded.BadArgument, match=words):
            step.run(tokens)
    with pytest.raises(decoded.BadArgument, match="record.tokens"):
        local.record().open(x)
