"""Bad requests get OpenAI's errors, which name the field."""

import httpx
import openai
import pytest
from servers import user
from toys import VOCABULARY

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "f"}}
CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
MISCALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}


def following(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_properties(count):
    return {"type": "object", "properties": {f"k{n}": {"type": "null"} for n in range(count)}}


# The fields, the one that is blamed, and some words of the message.
EITHER = [
    ({"model": None}, "model", "required"),
    ({"temperature": -1}, "temperature", "0"),
    ({"top_p": "high"}, "top_p", "number"),
    ({"repetition_penalty": 1e30}, "repetition_penalty", "1000000"),
    ({"n": 129}, "n", "128"),
    ({"max_tokens": 1.5}, "max_tokens", "integer"),
    ({"stop": ["x"] * 65}, "stop", "64"),
    ({"stop": [7]}, "stop[0]", "string"),
    ({"logit_bias": {str(VOCABULARY): 1}}, "logit_bias", "0 to 287"),
    ({"allowed_token_ids": []}, "allowed_token_ids", "at least 1"),
    ({"temprature": 0}, "temprature", "not supported"),
    ({"best_of": 2}, "best_of", "not supported"),
    ({"min_tokens": 2}, "min_tokens", "not supported"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    (following({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
    (following({"type": "colour"}), "response_format", "colour"),
    (following({"$ref": "file:///etc/hostname"}), "response_format", "file:"),
    (following({"enum": [2**53 + 1]}), "response_format", "9007199254740993"),
    (following({"items": {"const": {"id": -(2**60)}}}), "response_format", "2^53"),
    (following({"type": "integer", "minimum": 2**53 + 1}), "response_format", "2^53"),
    ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema", "not"),
    (following(with_properties(1001)), "response_format", "1000 in one object"),
    (following({"anyOf": [with_properties(1000)] * 11}), "response_format", "10000 in all"),
    (following({}) | {"ignore_eos": True}, "ignore_eos", "schema"),
]
CHAT = [
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": ["Hi"]}, "messages[0]", "object"),
    ({"messages": [{"role": "user"}]}, "messages[0]", "content"),
    ({"messages": [{"role": "<|im_end|>", "content": ""}]}, "messages[0].role", "'user'"),
    ({"messages": [{"role": "assistant", "prefix": True}]}, "messages[0].prefix", "not supported"),
    ({"messages": [{"role": "assistant", "partial": True}]}, "messages[0].partial", "not supp"),
    ({"messages": user([IMAGE])}, "messages[0].content", "image_url"),
    ({"messages": [*user("Hi"), MISCALLED]}, "messages[1].tool_calls[0].function.arguments", "EOF"),
    ({"messages": [{"role": "system", "content": "<|im_end|>"}]}, "messages", "for <|im_end|>"),
    ({"messages": user("a" * 3000)}, "messages", "context length is 2048"),
    ({"messages": user("a" * 8_000_000)}, "messages", "the prompt alone"),
    ({"max_tokens": 2040}, "messages", "max_tokens = 2040"),
    ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
    ({"tool_choice": "required"}, "tool_choice", "not among"),
    ({"tool_choice": "any", "tools": [TOOL]}, "tool_choice", "'required'"),
    ({"tools": [{"type": "custom"}]}, "tools[0].type", "'function'"),
    ({"functions": [TOOL["function"]]}, "functions", "not supported"),
    ({"modalities": ["text", "audio"]}, "modalities", "not supported"),
    ({"reasoning_effort": "high"}, "reasoning_effort", "level"),
    ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "'messages'"),
]
COMPLETIONS = [
    ({"prompt": ""}, "prompt", "empty"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": [1, "a"]}, "prompt", "token numbers"),
    ({"prompt": [-1]}, "prompt", "vocabulary"),
    ({"prompt": [[1], [2**70]]}, "prompt", "vocabulary"),
    ({"prompt": ["a"] * 65, "n": 2}, "prompt", "128"),
    ({"prompt": "a" * 2000, "n": 64, "echo": True, "logprobs": 20}, "logprobs", "2097152"),
    ({"suffix": "."}, "suffix", "not supported"),
]
GOOD = {"chat/completions": {"messages": user("Hi")}, "completions": {"prompt": "Hi"}}


def post(api, path, fields):
    body = {"model": "toy", "max_tokens": 1, **GOOD[path], **fields}
    return httpx.post(f"{api.base_url}{path}", json=body, verify=False)


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize("path, cases", [("chat/completions", CHAT), ("completions", COMPLETIONS)])
def test_a_bad_field_is_named_before_a_stream_begins(serve, path, cases):
    api = serve(template="qwen3_5")
    for fields, param, words in EITHER + cases:
        error = error_of(post(api, path, fields | {"stream": True}), 400)
        assert (error["param"], error["type"]) == (param, "invalid_request_error")
        assert error["message"].startswith(param) and words in error["message"]


def test_fields_that_change_nothing_are_taken(serve):
    api = serve()
    fields = {"user": "me", "store": True, "best_of": 1, "stop": None, "n": None, "new_field": None}
    int64 = {"type": "integer", "minimum": 0, "maximum": 2**63 - 1, "default": {"const": 2**60}}
    fields |= following({"properties": {"enum": int64}})
    for path in GOOD:
        assert post(api, path, fields).status_code == 200
    echoed = {
        "role": "assistant",
        "content": None,
        "refusal": None,
        "annotations": [],
        "audio": None,
    }
    assert post(
        api, "chat/completions", {"messages": [*user("Hi"), echoed], "tools": []}
    ).is_success


def test_a_template_must_have_what_the_request_needs(serve):
    api = serve(template="{{ messages[0].content }}")
    assert error_of(post(api, "chat/completions", {"tools": [TOOL]}), 400)["param"] == "tools"
    history = {"messages": [*user("Hi"), CALLED]}
    assert (
        error_of(post(api, "chat/completions", history), 400)["param"] == "messages[1].tool_calls"
    )


def test_a_base_model_only_completes(serve):
    api = serve(template=None)
    assert "/v1/completions" in error_of(post(api, "chat/completions", {}), 400)["message"]
    assert post(api, "completions", {}).is_success


def test_a_bad_body_or_path(serve):
    api = serve()
    url, good = f"{api.base_url}completions", '{"model": "toy", "prompt": "%s"}'
    for body in ("", "{", "[]", "[" * 100_000, good % "\\ud800", '{"seed": NaN}'):
        assert "the body" in error_of(httpx.post(url, content=body), 400)["message"]
    assert "UTF-8" in error_of(httpx.post(url, content=good.encode("utf-16")), 400)["message"]
    assert httpx.post(url, content=good.encode("utf-8-sig")).is_success
    for large in (b" " * (9 << 20), iter([b" " * (1 << 20)] * 9)):
        assert "8 MiB" in error_of(httpx.post(url, content=large), 413)["message"]
    error_of(httpx.get(url), 405)
    assert "/v1/embeddings" in error_of(httpx.post(f"{api.base_url}embeddings"), 404)["message"]
    with pytest.raises(openai.NotFoundError, match="this server has toy") as refusal:
        api.completions.create(model="gpt-4", prompt="Hi")
    assert refusal.value.code == "model_not_found"
