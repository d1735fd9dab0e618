"""The binding of models and sequences, on the model of examples/own_model.py."""

import asyncio
import contextlib
import gc
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import decoded

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "client/python/examples/own_model.py"
build = runpy.run_path(str(EXAMPLE))["build"]
FLAT = {"temperature": 1e6, "seed": 1}  # draws that no rounding changes


@pytest.fixture
def model(client):
    made = build(client)
    yield made
    made.remove()


def figures(client):
    return client.stats()["models"]["mine"]


def epoch_of(client):
    with contextlib.suppress(decoded.Disconnected):
        return client.stats()["epoch"]


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def test_the_example_runs():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True)
    assert done.stdout.count(",") == 15


def test_a_model_describes_itself(client, model):
    assert [each.name for each in client.models()] == ["mine"]
    found = client.model("mine")
    assert (found.vocabulary, found.context, found.end_tokens) == (1000, 2048, [])
    assert found.weight_bytes > 10**6 and found.pool_tokens >= 2048
    with pytest.raises(decoded.NotFound, match="no model 'other'"):
        client.model("other")


def test_feeding_forking_and_generating(model):
    with model.sequence() as s:
        assert s.feed(range(5)) is None
        every = s.feed(np.array([5, 6, 7]), logits="all")
        assert (every.shape, every.dtype) == ((3, 1000), np.float32)
        with s.fork(6) as branch:
            np.testing.assert_allclose(branch.feed([6, 7], logits="last"), every[-1], atol=0.05)
        generation = s.generate(max_tokens=4, logprobs=3)
        tokens = list(generation)
        assert s.tokens == [*range(8), *tokens] and len(s) == 12
        assert [each.end for each in tokens] == [None, None, None, "max_tokens"]
        assert generation.end == "max_tokens" and list(generation) == []
        assert every[-1][tokens[0]] > every[-1].max() - 0.05
        assert next(iter(tokens[0].top_logprobs.items())) == (tokens[0], tokens[0].logprob)
        s.truncate(2)
        assert list(s.generate([9], max_tokens=0)) == [] and s.tokens == [0, 1, 9]
    with pytest.raises(decoded.BadHandle, match="closed"):
        s.feed([1])


def test_logits_of_more_than_a_message_come_in_parts(start_small):
    model, prompt = start_small("--max-message", "128K"), list(range(100))
    every = model.sequence().feed(prompt, logits="all")
    np.testing.assert_allclose(every[70], model.sequence().feed(prompt[:71], "last"), atol=0.05)


@pytest.fixture
def start_small():
    kept = []

    def start(*flags):
        kept.append(
            decoded.Daemon("--backend", os.environ.get("DECODED_TEST_BACKEND", "auto"), *flags)
        )
        kept.append(decoded.connect(kept[0].url))
        return build(kept[1])

    start.kept = kept
    yield start
    kept[1].close()
    kept[0].stop()


def test_a_caller_that_stops_early_keeps_what_it_was_given(client, model):
    s, whole = model.sequence(), list(model.sequence().generate([1], max_tokens=10, **FLAT))
    for _ in s.generate([1], **FLAT):
        if len(s) == 4:
            break
    wait_until(lambda: figures(client)["running"] == 0 and figures(client)["pages_used"] == 1)
    stale = s.generate(**FLAT)
    assert next(stale) == whole[3]
    assert list(s.generate(max_tokens=6, **FLAT)) == whole[4:] and list(stale) == []
    del s, stale
    gc.collect()
    wait_until(lambda: figures(client)["sequences"] == 0)


def test_masks_biases_and_stop_tokens(model):
    s = model.sequence()
    assert set(s.generate([1], max_tokens=30, allowed_tokens={4, 999}, **FLAT)) == {4, 999}
    assert list(s.generate(logit_bias={7: 100}, stop_tokens=[7])) == [7]

    def one_more(last):
        return np.arange(1000) == (50 if last is None else last + 1)

    assert list(s.generate(max_tokens=4, mask=one_more)) == [50, 51, 52, 53]
    bits = np.zeros((1, 32), np.int32)
    bits[0, 1] = 1
    assert list(s.generate(max_tokens=2, mask=bits)) == [32, 32]
    scored = list(s.generate([3, 4], max_tokens=2, prompt_logprobs=True, mask=one_more))
    assert scored == s.tokens[-4:] == [3, 4, 50, 51] and all(each.logprob < 0 for each in scored)


def test_bad_arguments_are_refused_at_once_and_lose_nothing(model):
    s = model.sequence()
    s.feed([1])
    for arguments, cause in [
        ({"prompt": "text"}, "needs token numbers"),
        ({"prompt": [[1, 2]]}, "one list"),
        ({"prompt": [1.5]}, "one list"),
        ({"prompt": [1000]}, r"tokens\[0\] = 1000 is outside"),
        ({"prompt": [2**32 + 1]}, "4294967297 is outside"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 2**32 + 1}, "max_tokens"),
        ({"temperature": -0.5}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": 1.5}, "top_k"),
        ({"seed": "a"}, "seed"),
        ({"logprobs": 21}, "logprobs"),
        ({"allowed_tokens": []}, "allows no token"),
        ({"allowed_tokens": [1000]}, "allowed_tokens"),
        ({"mask": [True]}, "mask"),
        ({"mask": lambda _: None}, "mask"),
        ({"logit_bias": {1000: 1}}, "bias_tokens"),
        ({"logit_bias": np.zeros(1000)}, "logit_bias"),
    ]:
        with pytest.raises(decoded.BadArgument, match=cause):
            s.generate(**arguments)
    with pytest.raises(decoded.Limit, match="2049 tokens, and the model's context is 2048"):
        s.feed([1] * 2048, logits="all")
    assert s.tokens == [1] and len(list(s.generate(max_tokens=2))) == 2


def test_a_sequence_has_the_sizes_of_the_model_that_has_the_name_now(client, model):
    model.remove()
    with client.build_model("mine", vocabulary=48, context=64) as b:
        x, last = b.temporary(["tokens", 48]), b.temporary(["sequences", 48])
        logits, same = b.temporary(["sequences", 48], "f32"), b.weight(np.eye(48), "bf16")
        b.call("embed", table=same, ids=b.token_ids, out=x)
        b.call("embed", table=x, ids=b.rows, out=last)
        b.call("gemv", w=same, x=last, out=logits, out_dtype="f32")
        b.publish(logits)
    with model.sequence() as s:
        assert np.array_equal(s.feed([3, 4, 5], logits="all"), np.eye(48)[3:6])
        assert s.context == 64


def test_a_wait_that_is_cancelled_asks_for_no_mask_twice(model):
    asked = []

    def slowly(last):
        asked.append(last)
        time.sleep(0.1)
        return np.arange(1000) == len(asked)

    async def impatiently(generation):
        while not generation.end:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(anext(generation), 0.03)

    with model.sequence() as s:
        asyncio.run(impatiently(s.generate([0], max_tokens=3, mask=slowly)))
        assert (asked, s.tokens) == ([None, 1, 2], [0, 1, 2, 3])


def test_an_event_loop_runs_many_generations_with_one_thread(model):
    async def talk(number):
        mask = (lambda _: np.ones(1000, bool)) if number % 20 == 0 else None
        with model.sequence() as s:
            return [token async for token in s.generate([number], max_tokens=8, mask=mask, **FLAT)]

    async def all_of_them():
        return await asyncio.gather(*map(talk, range(100)))

    before = threading.active_count()
    found = asyncio.run(all_of_them())
    assert len(found[0]) == 8 and all(each == found[0] for each in found)
    wait_until(lambda: threading.active_count() <= before)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_a_generation_outlives_the_engine(start_small, number):
    model = start_small()
    client, whole = start_small.kept[1], list(model.sequence().generate([1], max_tokens=40, **FLAT))
    generation = model.sequence().generate([1], max_tokens=40, mask=lambda _: [True] * 1000, **FLAT)
    tokens = [next(generation) for _ in range(20)]
    os.kill(client.stats()["engine_pid"], number)
    wait_until(lambda: epoch_of(client) == 2)
    assert tokens + list(generation) == whole


def test_a_process_that_exits_frees_its_sequences_at_once(daemon, remote):
    model = build(remote)
    script = f"""import decoded
generation = decoded.connect({daemon.tcp_url!r}).model("mine").sequence().generate([1])
next(generation)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert figures(remote)["sequences"] == 0
    model.remove()


def test_a_builders_mistake_names_its_call(local):
    with local.build_model("wrong", vocabulary=16, context=16) as b:
        x = b.temporary(["tokens", 32])
        assert x[:, 8:24].split(1, 2).swap(0, 1).shape == (2, "tokens", 8)
        with pytest.raises(decoded.BadArgument, match="axis 0 is open"):
            x[:1]
        b.call("embed", table=b.weight(np.zeros((16, 16)), "bf16"), ids=b.token_ids, out=x)
        with pytest.raises(decoded.BadArgument, match=r"call 0 \(embed\): out"):
            b.publish(b.temporary(["sequences", 16], "f32"))


def test_a_view_is_what_numpy_would_give_or_says_what_is_wrong(local):
    with local.build_model("views", vocabulary=16, context=16) as b:
        x = b.temporary(["tokens", 4, 8])
        assert x[:, -1].shape == ("tokens", 8) and x[..., :2].shape == ("tokens", 4, 2)
        assert x.split(-1, 2).join(-3).swap(-1, 1).shape == ("tokens", 4, 8)
        assert x.join(0).shape == ("tokens * 4", 8)
        for view, cause in [
            (lambda: x[0], "axis 0 is open"),
            (lambda: x[:, 4], "index: got 4, needs a whole number from -4 to 3"),
            (lambda: x[:, 2**64 + 1], "index: got"),
            (lambda: x[:, None], "index: got None"),
            (lambda: x[:, ::2], "a step of 1"),
            (lambda: x[:, :, :, :], "got 4 indices"),
            (lambda: x.split(1, 3), r"\('tokens', 4, 8\) has no such view: axis 1 .* into 3"),
            (lambda: x.split(1, 2**64 + 2), "count: got"),
            (lambda: x.swap(0, 2**32 + 1), "axis: got"),
            (lambda: x[..., :2].join(1), "axis 1 cannot be joined"),
        ]:
            with pytest.raises(decoded.BadArgument, match=cause):
                view()


def test_a_builder_takes_anothers_weights_but_not_its_temporaries_or_pools(local):
    sizes = {"vocabulary": 16, "context": 16}
    with local.build_model("a", **sizes) as a, local.build_model("b", **sizes) as b:
        table, x = a.weight(np.zeros((16, 16)), "bf16"), b.temporary(["tokens", 16])
        b.call("embed", table=table, ids=b.token_ids, out=x)
        for foreign in a.temporary(["tokens", 32])[:, :16], a.pool(["slots", 16]):
            with pytest.raises(decoded.BadArgument, match="src: belongs to another builder"):
                b.call("copy", src=foreign, dst=x)
        with pytest.raises(decoded.BadArgument, match="logits: belongs to another builder"):
            b.publish(a.temporary(["sequences", 16], "f32"))
        with pytest.raises(decoded.BadArgument, match="logits: got NoneType"):
            b.publish(None)


def test_the_manuals_code_runs(start_small, monkeypatch, capsys):
    start_small()
    monkeypatch.setenv("DECODED_URL", start_small.kept[0].url)
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S))
    exec(code.replace('"chat"', '"mine"'), names := {})
    names["client"].close()
    assert capsys.readouterr().out.splitlines()[-1] == "[7, 7, 7]"
