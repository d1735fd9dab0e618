"""Prompts, sampling settings and choices, against what the daemon gives directly."""

import json

import httpx
import pytest
from servers import streamed, user
from toys import END, TOKENIZER, VOCABULARY

PROMPT = TOKENIZER.encode("Once upon a time").ids
LETTERS = TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz").ids


def directly(client, **settings):
    with client.model("toy").sequence() as sequence:
        return TOKENIZER.decode(list(sequence.generate(PROMPT, max_tokens=16, **settings)))


def through(api, **fields):
    body = {"allowed_token_ids": LETTERS, **fields}
    return api.completions.create(model="toy", prompt=PROMPT, extra_body=body).choices[0].text


def test_every_setting_reaches_the_daemon(serve, client):
    api, seen = serve(), set()
    for settings in (
        {},
        {"temperature": 0},
        {"temperature": 0.3},
        {"top_k": 3},
        {"top_p": 0.5},
        {"min_p": 0.5},
        {"presence_penalty": 2},
        {"frequency_penalty": -0.5},
        {"repetition_penalty": 50},
        {"logit_bias": {LETTERS[0]: 5}},
        {"seed": -7},
    ):
        settings = {"seed": 1} | settings
        seen.add(text := through(api, **settings))
        assert text == directly(client, **{"temperature": 1, "allowed_tokens": LETTERS} | settings)
    assert len(seen) == 11
    assert through(api, top_p=0) == through(api, temperature=0)


@pytest.mark.parametrize(
    "stated, meant",
    [
        ({"do_sample": True, "temperature": 0.4, "top_k": 4}, {"temperature": 0.4, "top_k": 4}),
        ({"temperature": 0.4, "top_k": 4}, {"temperature": 0.4, "top_k": 4}),
        ({"do_sample": False, "temperature": 0.4}, {"temperature": 0}),
    ],
)
def test_the_checkpoint_has_the_defaults_and_a_request_the_last_word(serve, client, stated, meant):
    api, common = serve(**stated), {"seed": 1, "allowed_tokens": LETTERS}
    assert through(api, seed=1, temperature=None) == directly(client, **meant, **common)
    assert through(api, seed=1, temperature=1, top_k=-1) == directly(
        client, temperature=1, **common
    )


def test_each_prompt_gets_n_answers_which_a_seed_repeats(serve):
    api = serve()
    request = dict(model="toy", n=3, seed=5, echo=True, extra_body={"allowed_token_ids": LETTERS})
    whole = api.completions.create(prompt=["One:", "Two:"], **request)
    texts = [choice.text for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == list(range(6)) and len(set(texts)) == 6
    assert [text[:4] for text in texts] == ["One:"] * 3 + ["Two:"] * 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, 6 * 16)

    again, numbers = [""] * 6, [TOKENIZER.encode(each).ids for each in ("One:", "Two:")]
    for chunk in api.completions.create(prompt=numbers, stream=True, **request):
        again[chunk.choices[0].index] += chunk.choices[0].text
    assert again == texts


def test_random_bytes_come_out_as_the_tokenizer_decodes_them(serve, client):
    api, allowed = serve(), [*range(256), *range(TOKENIZER.get_vocab_size(), VOCABULARY)]
    for seed in range(8):
        text = through(api, seed=seed, allowed_token_ids=allowed)
        assert text == directly(client, seed=seed, temperature=1, allowed_tokens=allowed)


def test_end_tokens_can_be_ignored_or_added(serve):
    api = serve()

    def run(token, **fields):
        body = {"logit_bias": {token: 100}, **fields}
        reply = api.chat.completions.create(
            model="toy", messages=user("Hi"), max_completion_tokens=3, extra_body=body
        )
        choice = reply.choices[0]
        return choice.message.content, choice.finish_reason, reply.usage.completion_tokens

    assert run(END) == ("", "stop", 1)
    assert run(END, ignore_eos=True) == ("", "length", 3)
    assert run(LETTERS[0]) == ("aaa", "length", 3)
    assert run(LETTERS[0], stop_token_ids=[LETTERS[0]]) == ("", "stop", 1)


def test_a_completion_scores_its_end_token_too(serve):
    """lm-eval asks for one more token, and drops the last score."""
    request = dict(prompt=PROMPT, max_tokens=1, echo=True, logprobs=1, logit_bias={END: 100})
    choice = serve().completions.create(model="toy", **request).choices[0]
    assert choice.text == "Once upon a time"
    assert choice.logprobs.tokens == [*choice.text, "<|im_end|>"]


def test_a_stop_string_may_spell_a_special_token(serve):
    api, bias = serve(), {TOKENIZER.token_to_id("<|im_start|>"): 100}
    for stop, finish, count in [
        ("<|im_start|>", "stop", 1),
        ("<|im_start|><|im_start|>", "stop", 2),
        ("im_start", "length", 3),
    ]:
        reply = api.completions.create(
            model="toy", prompt=PROMPT, max_tokens=3, logit_bias=bias, stop=stop
        )
        choice = reply.choices[0]
        assert (choice.text, choice.finish_reason) == ("", finish)
        assert reply.usage.completion_tokens == count


@pytest.mark.parametrize("text", ["<|im_end|>", "a<|im_start|>b", "<think>"])
def test_a_tokens_spelling_in_a_schema_is_text(serve, text):
    api, exactly = serve(), "^" + text.replace("|", "[|]") + "$"
    for schema in {"const": text}, {"type": "string", "pattern": exactly}:
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        body = {"response_format": form}
        reply = api.completions.create(model="toy", prompt=PROMPT, max_tokens=40, extra_body=body)
        assert json.loads(reply.choices[0].text) == text


def test_defaults_that_are_not_applied_are_named(serve):
    with pytest.warns(UserWarning, match="not applied: no_repeat_ngram_size, suppress_tokens$"):
        serve(suppress_tokens=[7], no_repeat_ngram_size=2, num_beams=1, pad_token_id=3)


def test_an_answer_may_fill_the_context(serve):
    reply = streamed(
        serve(), model="toy", messages=user("a" * 2000), n=2, extra_body={"ignore_eos": True}
    )
    assert [choice.finish_reason for choice in reply.choices] == ["length"] * 2
    assert reply.usage.prompt_tokens + reply.usage.completion_tokens / 2 == 2048


def test_a_stream_has_openais_events(serve):
    body = {"model": "toy", "messages": user("Hi"), "max_tokens": 2, "stream": True}
    body |= {"logit_bias": {LETTERS[0]: 100}, "stream_options": {"include_usage": True}}
    response = httpx.post(f"{serve().base_url}chat/completions", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert [(c["choices"][0]["delta"], c["choices"][0]["finish_reason"]) for c in chunks] == [
        ({"role": "assistant", "content": ""}, None),
        ({"content": "a"}, None),
        ({"content": "a"}, None),
        ({}, "length"),
    ]
    assert {(c["id"], c["object"], c["usage"]) for c in chunks} == {
        (last["id"], "chat.completion.chunk", None)
    }
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 2
