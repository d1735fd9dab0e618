"""The command, with SmolLM2-135M-Instruct by its Hugging Face name."""

import functools
import json
import re
import subprocess
from pathlib import Path

import pydantic
import pytest
from servers import COMMAND, as_command, streamed, user

QUESTION = user("What is the capital of France?")
ANSWER = "The capital of France is Paris."


@pytest.fixture(scope="module")
def api(daemon, smol):
    with as_command(smol, "--url", daemon.url) as connected:
        yield connected


@pytest.fixture
def chat(api, smol):
    return functools.partial(api.chat.completions.create, model=smol, temperature=0)


@pytest.fixture
def complete(api, smol):
    return functools.partial(api.completions.create, model=smol, temperature=0)


def test_it_lists_the_model_under_its_name(api, smol):
    assert [model.id for model in api.models.list()] == [smol]
    assert api.models.retrieve(smol).max_model_len == 8192


def test_a_chat_is_the_same_streamed_or_not(api, smol, chat):
    whole = chat(messages=QUESTION, logprobs=True, top_logprobs=3)
    pieces = streamed(api, model=smol, messages=QUESTION, temperature=0, logprobs=True)
    for reply in (whole, pieces):
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
        assert "".join(each.token for each in choice.logprobs.content) == ANSWER
        usage = reply.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (37, 8, 45)
    for each in whole.choices[0].logprobs.content:
        best, second, _ = each.top_logprobs
        assert best.bytes == each.bytes and 0 >= best.logprob == each.logprob >= second.logprob


def test_a_stop_string_may_cross_tokens(api, smol, chat):
    request = {"messages": QUESTION, "stop": ["Berlin", "nce is P", "capitalism"]}
    for reply in (chat(**request), streamed(api, model=smol, temperature=0, **request)):
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == ("The capital of Fra", "stop")


def test_echo_scores_the_prompt_as_generating_did(complete):
    prompt = "Naïve 🦀 said: one, two,"
    made = complete(prompt=prompt, max_tokens=4, logprobs=0).choices[0]
    assert (made.text, made.finish_reason) == (" three, four,", "length")
    assert made.logprobs.text_offset[0] == len(prompt)

    reply = complete(prompt=prompt + made.text, max_tokens=0, echo=True, logprobs=2)
    text, scores = reply.choices[0].text, reply.choices[0].logprobs
    assert text == prompt + made.text and reply.usage.completion_tokens == 0
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[-4:] == pytest.approx(made.logprobs.token_logprobs, abs=0.1)
    assert any(token.startswith("bytes:\\x") for token in scores.tokens)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)


def test_a_reply_follows_its_schema(api, smol):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        is_in_europe: bool

    reply = api.chat.completions.parse(
        model=smol, messages=QUESTION, temperature=0, response_format=Capital
    )
    assert reply.choices[0].message.parsed.city == "Paris"
    assert list(json.loads(reply.choices[0].message.content)) == ["city", "is_in_europe"]


def test_the_manuals_code_runs(api, capsys):
    page = (Path(__file__).parents[2] / "docs/openai.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    exec(code.replace("http://127.0.0.1:8000/v1", str(api.base_url)), {})
    assert code.endswith(f"  # {capsys.readouterr().out}")


def test_the_terminal_shares_the_model_and_remembers(api, smol, daemon, client):
    done = subprocess.run(
        [*COMMAND, "chat", smol, "--url", daemon.url, "--temperature", "0", "--max-tokens", "8"],
        input="What is the capital of France?\n\nAnd of Italy?\n",
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout == f"{ANSWER}\nThe capital of Italy is Rome.\n"
    assert done.stderr.count(" tokens/s") == 2
    assert [model.name for model in client.models()] == [smol]
