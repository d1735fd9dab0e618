"""Only new tokens are fed, by the daemon's own count."""

import concurrent.futures

import pytest
import toys
from servers import figures, user, wait_until

from decoded.frontend import kept

SYSTEM = [{"role": "system", "content": "Be brief. " * 50}]
LETTERS = toys.TOKENIZER.encode("abcdefgh").ids
each_mixer = pytest.mark.parametrize("config", [toys.LLAMA, toys.RECURRENT], ids=["gqa", "gdn"])


@pytest.fixture
def ask(client):
    def ask(api, messages, **fields):
        """The reply, and how many tokens of the prompt the model read for it."""
        before = figures(client, "toy")["tokens_read"]
        reply = api.chat.completions.create(
            model="toy",
            messages=messages,
            max_tokens=8,
            temperature=0,
            logprobs=True,
            reasoning_effort="none",
            extra_body={"allowed_token_ids": LETTERS},
            **fields,
        )
        return reply, figures(client, "toy")["tokens_read"] - before - reply.usage.completion_tokens

    return ask


def scores(reply):
    return [each.logprob for each in reply.choices[0].logprobs.content]


@each_mixer
def test_the_next_turn_and_the_same_instructions(serve, ask, config):
    """As with Qwen3.5, the template writes a turn differently once it is past."""
    keys = ["ours", "one", "two", "three", "four"]
    api = serve(config=config, template="qwen3_5", app={"api_keys": keys})
    ours, *strangers = (api.with_options(api_key=key) for key in keys)
    first = SYSTEM + user("A question. " * 20)
    reply, read = ask(ours, first)
    assert read > 700 and reply.usage.prompt_tokens_details.cached_tokens == 0

    second = [*first, reply.choices[0].message, *user("And?")]
    for messages in (second, SYSTEM + user("Else?"), first, second):
        reply, read = ask(ours, messages)
        usage = reply.usage
        assert read < 60
        assert usage.prompt_tokens_details.cached_tokens == pytest.approx(
            usage.prompt_tokens - read, abs=3
        )
        fresh, read = ask(strangers.pop(), messages)
        assert read >= usage.prompt_tokens - 1
        assert fresh.usage.prompt_tokens_details.cached_tokens == 0
        assert scores(reply) == pytest.approx(scores(fresh), abs=0.05)


@each_mixer
def test_many_answers_read_their_prompt_once(serve, ask, client, config):
    api = serve(config=config)
    assert ask(api, user("Why? " * 100), n=4)[1] < 600
    before = figures(client, "toy")["tokens_read"]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda text: ask(api, SYSTEM + user(text)), "abcd"))
    assert figures(client, "toy")["tokens_read"] - before < 750


def test_a_recurrent_model_learns_where_prompts_part(serve, ask):
    api = serve(config=toys.RECURRENT)
    reads = [ask(api, user("A document. " * 40 + question))[1] for question in "abc"]
    assert reads[0] > 480 > 30 > reads[2]


@each_mixer
def test_kept_sequences_give_way(serve, ask, client, config, monkeypatch):
    monkeypatch.setattr(kept, "MAX_SEQUENCES", 6)
    api = serve(config=config, pool={"pool_tokens": 1024, "pool_sequences": 2})
    first, _ = ask(api, user("a" * 900))
    for letter in "bcdefgh":
        ask(api, user(letter * 900))
    assert scores(ask(api, user("a" * 900))[0]) == pytest.approx(scores(first), abs=0.05)
    wait_until(lambda: figures(client, "toy")["sequences"] == 6)
