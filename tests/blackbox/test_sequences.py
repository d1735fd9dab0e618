"""Sequences: feeding, generating, sampling, forking and sharing passes."""

import numpy as np
import pytest
from harness import Client, Refused, eventually
from small_model import (
    PAGE,
    TOLERANCE,
    VOCABULARY,
    Talker,
    add_model,
    figures,
    is_empty,
    log_softmax,
    prompt_of,
    words,
)
from workloads import Counter

WARM = {"temperature": 1}
both_kinds = pytest.mark.parametrize("recurrent", [True, False])


@pytest.fixture
def talker(client):
    add_model(client)
    return Talker(client)


def mask_of(*allowed):
    return np.packbits(np.isin(np.arange(128), allowed), bitorder="little").tobytes()


def test_the_check_notices_an_early_wrong_token(talker):
    made = talker.open().start(prompt_of(30), sampling=WARM).check()
    made.tokens[10] = (made.tokens[10] + 1) % VOCABULARY
    with pytest.raises(AssertionError):
        made.check()


@pytest.mark.threads
@both_kinds
def test_logits_are_the_same_however_the_tokens_are_cut(client, recurrent):
    add_model(client, recurrent=recurrent)
    talker, prompt = Talker(client), prompt_of(300)
    whole, cut = talker.open().feed(prompt, 300), talker.open()
    talker.open().start([1], 900, sampling=WARM)
    for start, end, rows in [(0, 1, 1), (1, 17, 16), (17, 280, 0), (280, 281, 1), (281, 300, 2)]:
        if rows:
            found = log_softmax(cut.feed(prompt[start:end], rows))
            np.testing.assert_allclose(
                found, log_softmax(whole[end - rows : end]), atol=2 * TOLERANCE
            )
        else:
            cut.feed(prompt[start:end])


def test_a_generation_tells_why_it_ended(client):
    add_model(client, context=40, end_tokens=[5])
    talker, to_five = Talker(client), {"bias_tokens": words([5]), "biases": words([100], "f4")}
    assert talker.open().start([1], **to_five).wait().end == "stop_token"
    made = talker.open().start([1], 3, stop_tokens=[], **to_five).wait()
    assert (made.results, made.end) == ([5, 5, 5], "max_tokens")
    assert (made.start([], None, stop_tokens=[]).check().end, len(made.tokens)) == ("context", 40)


def test_the_usual_ends_cost_no_recomputation(daemon, talker):
    made = talker.open()
    for turn in range(3):
        made.start(prompt_of(50, turn), 200, sampling=WARM, stop_tokens=list(range(20))).wait()
        assert made.end == "stop_token"
        made.start([1], 5, sampling=WARM).wait()
    assert figures(daemon)["tokens_read"] == len(made.tokens) - 1
    made.check()


@both_kinds
def test_a_sequence_goes_on_from_where_it_is_cut(daemon, client, recurrent):
    add_model(client, recurrent=recurrent)
    made = Talker(client).open().start(prompt_of(200), 30, sampling=WARM).wait()
    before = figures(daemon)["tokens_read"]
    del made.tokens[205:]
    made.start([], 4, sampling=WARM).wait()
    assert figures(daemon)["tokens_read"] - before == (8 if recurrent else 4)
    made.check().start([], 700, sampling=WARM).wait(3)
    del made.tokens[100:]
    made.start([7], sampling=WARM).check()


def test_a_generation_runs_on_without_its_client(daemon, talker):
    made = talker.open().start([1], 200, sampling=WARM)
    eventually(lambda: figures(daemon)["tokens_generated"] == 200)
    made.check()


@pytest.mark.threads
def test_clients_share_passes_and_each_gets_its_own_tokens(daemon, talker):
    with Client(daemon.url) as other:
        talkers = [talker, Talker(other)]
        made = [talkers[i % 2].open() for i in range(8)]
        for i, each in enumerate(made):
            each.start(prompt_of(1 + 20 * i, i), 100, sampling=WARM, top_logprobs=i)
        for each in made:
            each.wait()
        now = figures(daemon)
        assert now["tokens_generated"] == 8 * 100 and now["batched"] > now["passes"]
        for each in made:
            each.check()


def test_one_client_can_have_hundreds_of_generations(client):
    add_model(client, recurrent=False, pool_sequences=8)
    talker, penalised = Talker(client), {"presence_penalty": 100, **WARM}
    made = [talker.open().start([i % VOCABULARY], 6, sampling=penalised) for i in range(300)]
    assert all(len(set(each.wait().results)) == 6 for each in made)
    for each in made[::30]:
        each.check()


@both_kinds
def test_forks_share_pages_and_go_their_own_ways(daemon, client, recurrent):
    add_model(client, recurrent=recurrent)
    parent = Talker(client).open().feed(prompt_of(20 * PAGE + 5))
    forks = [parent.fork().start([], 6, sampling=WARM, seed=i) for i in range(4)]
    parent.start([3], 6, sampling=WARM)
    assert len({tuple(each.wait().results) for each in [parent, *forks]}) == 5
    now = figures(daemon)
    assert now["pages_used"] == 20 + 5 and now["tokens_read"] == 20 * PAGE + 5 + 5 * 6
    for each in [parent, *forks, parent.fork(100).start([], sampling=WARM)]:
        each.check()


@both_kinds
def test_a_full_pool_fails_nobody(daemon, client, recurrent):
    add_model(client, recurrent=recurrent, pool_tokens=8 * PAGE, pool_sequences=3)
    talker = Talker(client)
    kept = talker.open().start(prompt_of(60), sampling=WARM).wait()
    made = [talker.open().start(prompt_of(10, i), 100, sampling=WARM) for i in range(6)]
    for each in [*made, kept.start([1], sampling=WARM)]:
        each.wait()
    assert figures(daemon)["set_aside"] > 0
    for each in [*made, kept]:
        each.check().close()
    assert is_empty(daemon)


def test_priorities_share_out_the_rows_of_a_pass(daemon, client):
    add_model(client, recurrent=False, pool_sequences=4, context=8192, pool_tokens=1 << 17)
    with Client(daemon.url, priority="low") as low, Client(daemon.url, priority="normal") as normal:
        talkers = [Talker(low), Talker(normal)]
        slow, fast = ([each.open() for _ in range(4)] for each in talkers)
        for one, other in zip(fast, slow, strict=True):
            one.start([1], 8000, logprobs=False)
            other.start([1], 8000, logprobs=False)
        fast[0].wait(20)
        before = [(each.receive(), count_of(each))[1] for each in talkers]
        fast[0].wait(len(fast[0].results) + 200)
        after = [(each.receive(), count_of(each))[1] for each in talkers]
    assert 2.5 < (after[1] - before[1]) / (after[0] - before[0]) < 6


def count_of(talker):
    return sum(len(each.results) for each in talker.sequences.values())


def test_plain_calls_get_their_turn_beside_generations(daemon, client):
    add_model(client, context=1 << 16, pool_tokens=1 << 18)
    talker = Talker(client)
    for _ in range(3):
        talker.open().start([1], None, logprobs=False)
    with Client(daemon.url) as other:
        counter = Counter(other)
        for _ in range(20):
            other.ask("calls", calls=counter.calls)
        assert counter.read() == 20
    assert figures(daemon)["running"] == 3


def test_closing_and_leaving_free_at_once(daemon, talker):
    made = talker.open().start(prompt_of(100), 900).wait(1)
    made.close()
    assert is_empty(daemon)
    with Client(daemon.url) as other:
        Talker(other).open().start(prompt_of(100), 900).wait(1)
        other.ask("bye")
    assert is_empty(daemon)


def test_a_sequence_is_its_clients_alone(daemon, talker):
    mine = talker.open().start(prompt_of(20), 100, sampling=WARM)
    with Client(daemon.url) as other:
        for kind in ["feed", "generate", "close"]:
            assert other.submit(kind, sequence=mine.id)()["code"] == "bad_handle"
        assert other.submit("fork", sequence=9, parent=mine.id)()["code"] == "bad_handle"
        same_number = Talker(other).open()
        assert same_number.id == mine.id
        assert len(same_number.start([1], sampling=WARM).check().tokens) == 21
    mine.check()


# ---- Sampling ----


@pytest.mark.parametrize(
    "sampling",
    [WARM, {"temperature": 0.6, "top_k": 8}, {"temperature": 1.4, "top_p": 0.7, "min_p": 0.1}],
)
def test_sampled_frequencies_match_the_distribution(talker, sampling):
    parent, draws = talker.open(), 1000
    chances = np.exp(log_softmax(parent.feed([1, 2, 3], 1)[0] / sampling["temperature"]))
    order = np.argsort(-chances)
    chances[order[sampling.get("top_k", VOCABULARY) :]] = 0
    before = np.cumsum(chances[order]) - chances[order]
    chances[order[before >= sampling.get("top_p", 2)]] = 0
    chances[chances < sampling.get("min_p", 0) * chances.max()] = 0
    forks, counts = [parent.fork() for _ in range(8)], np.zeros(VOCABULARY)
    for first in range(0, draws, len(forks)):
        for seed, each in enumerate(forks, first):
            del each.tokens[3:]
            each.start([], 1, sampling=sampling, seed=seed)
        np.add.at(counts, [each.wait().results[0] for each in forks], 1)
    expected = draws * chances / chances.sum()
    assert counts[expected == 0].sum() == 0
    likely = expected >= 5
    chi_square = ((counts - expected)[likely] ** 2 / expected[likely]).sum()
    assert likely.sum() >= 5 and chi_square < likely.sum() + 5 * np.sqrt(2 * likely.sum())


def test_a_draw_depends_on_the_seed_and_the_position_alone(talker):
    flat = {"sampling": {"temperature": 1e6}, "seed": 3}
    whole, parts = talker.open().generate([1], 20, **flat), talker.open()
    assert parts.generate([2], 7, **flat) + parts.generate([], 13, **flat) == whole
    assert talker.open().generate([1], 20, **{**flat, "seed": 4}) != whole
    assert len({tuple(talker.open().generate([1], sampling=WARM)) for _ in range(2)}) == 2


def test_penalties_and_biases_choose_as_they_are_defined(talker):
    settings = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.5}
    bias, prompt = np.random.default_rng(1).normal(0, 1, VOCABULARY).astype("f4"), prompt_of(30)
    biases = {"bias_tokens": words(range(VOCABULARY)), "biases": bias.tobytes()}
    made = talker.open().start(prompt, 150, sampling=settings, **biases).check()
    for step, logits in enumerate(talker.open().feed(made.tokens[:-1], 150) + bias):
        seen = np.isin(np.arange(VOCABULARY), made.tokens[: 30 + step])
        counts = np.bincount(made.results[:step], minlength=VOCABULARY)
        logits = np.where(seen, np.where(logits > 0, logits / 1.5, logits * 1.5), logits)
        logits = logits - 0.7 * (counts > 0) - 0.4 * counts
        assert logits[made.results[step]] > logits.max() - TOLERANCE


def test_a_mask_holds_for_all_tokens_or_for_each(talker):
    made = talker.open()
    assert set(made.generate([1], 40, sampling=WARM, mask=mask_of(3, 99))) == {3, 99}
    made.start([], 10, mask=mask_of(10), mask_each=True)
    for count in range(1, 10):
        assert made.wait(count).results == list(range(10, 10 + count))
        talker.client.ask("allow", sequence=made.id, mask=mask_of(10 + count))
    made.check()


def test_a_generation_with_nothing_allowed_fails_alone(talker):
    other, made = talker.open().start([1], 100, sampling=WARM), talker.open()
    with pytest.raises(Refused, match="allow no token"):
        made.generate([1], mask=mask_of(3), bias_tokens=words([3]), biases=words([-np.inf], "f4"))
    made.start([2], sampling=WARM).check()
    other.check()


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_a_prompt_gets_log_probabilities_and_the_top_ones(talker, max_tokens):
    made = talker.open().start(prompt_of(90), max_tokens, prompt_logprobs=True, top_logprobs=20)
    assert made.check().results[:90] == prompt_of(90) and np.isnan(made.logprobs[0])
    for (tokens, logprobs), expected in zip(made.tops[1:], made.expected(), strict=True):
        np.testing.assert_allclose(logprobs, expected[tokens], atol=TOLERANCE)
        np.testing.assert_allclose(logprobs, np.sort(expected)[:-21:-1], atol=TOLERANCE)


REFUSALS = [
    ({"tokens": words([1] * 1024)}, "limit", "would have 1025 tokens, and the context .* is 1024"),
    ({"tokens": words([1] * 1023)}, "limit", "no token can follow"),
    ({"tokens": words([1, 100])}, "bad_argument", r"tokens\[1\] = 100 is outside the vocabulary"),
    ({"tokens": words([-1])}, "bad_argument", r"tokens\[0\] = -1"),
    ({"tokens": b"abc"}, "bad_message", "tokens"),
    ({"at": 0}, "bad_argument", "is empty"),
    ({"at": 2}, "bad_argument", "at: got 2, needs 0 to 1"),
    ({"max_tokens": -1}, "bad_argument", "max_tokens"),
    ({"max_tokens": 0}, "bad_argument", "max_tokens"),
    ({"sampling": {"temperature": -1}}, "bad_argument", "temperature: got -1"),
    ({"sampling": {"temperature": np.nan}}, "bad_argument", "temperature"),
    ({"sampling": {"top_p": 1.5}}, "bad_argument", "top_p: got 1.5, needs 0 to 1"),
    ({"sampling": {"top_k": -2}}, "bad_argument", "top_k"),
    ({"sampling": {"repetition_penalty": -1}}, "bad_argument", "repetition_penalty"),
    ({"sampling": {"typical_p": 1}}, "bad_message", "typical_p"),
    ({"stop_tokens": [100]}, "bad_argument", "stop_tokens: got 100"),
    ({"stop_tokens": [1] * 65}, "bad_argument", "stop_tokens: got 65"),
    ({"top_logprobs": 21}, "bad_argument", "top_logprobs: got 21, needs 0 to 20"),
    ({"bias_tokens": words([100]), "biases": words([0], "f4")}, "bad_argument", "bias_tokens"),
    ({"bias_tokens": words([1]), "biases": words([np.nan], "f4")}, "bad_argument", "biases"),
    ({"bias_tokens": words([1])}, "bad_argument", "biases"),
    ({"mask": bytes(4)}, "bad_argument", "mask: got 4 bytes, needs 16"),
    ({"mask": mask_of(100)}, "bad_argument", "allows no token"),
]


def test_a_bad_request_is_refused_by_name_and_changes_nothing(talker):
    made = talker.open().feed([1])
    for fields, code, cause in REFUSALS:
        with pytest.raises(Refused, match=f"^{code}: .*{cause}"):
            talker.client.ask("generate", sequence=made.id, **fields)
    made.start([], sampling=WARM).check()
