"""What a model's words become: text, reasoning and tool calls, in whole characters."""

import json

import jsonschema
import openai
import pytest
import toys
from servers import streamed, user

FORECAST = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["C", "1"]},
        "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{3}$"}, {"type": "null"}]},
        "where": {"$ref": "#/$defs/point"},
    },
    "required": ["days", "unit", "zip", "where"],
    "additionalProperties": False,
    "$defs": {"point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "parameters": FORECAST}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {"city": " 7 </tool_call>\né ", "days": 7, "unit": "1", "zip": "123", "where": [True]}
WRITTEN = ARGUMENTS | {"where": "[true]"}
THOUGHT = {
    "qwen3": "<think>\nHm.\n</think>\n\n",
    "qwen3_5": "Hm.\n</think>\n\n",
    "glm": "Hm.</think>",
}
CALLS = {
    "qwen3": [
        f'\n{{"name": "forecast", "arguments": {json.dumps(ARGUMENTS)}}}\n',
        '\n{"name": "now", "arguments": {}}\n',
    ],
    "qwen3_5": [
        "\n<function=forecast>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in WRITTEN.items())
        + "</function>\n",
        "\n<function=now>\n</function>\n",
    ],
    "glm": [
        "forecast"
        + "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in WRITTEN.items()),
        "now",
    ],
}
each_template = pytest.mark.parametrize("template", CALLS)
SPELLING = toys.make_tokenizer(markup=[])  # has no token for <think> and its like
each_tokenizer = pytest.mark.parametrize(
    "tokenizer", [toys.TOKENIZER, SPELLING], ids=["tags", "bytes"]
)


def summary(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    thought = getattr(message, "reasoning_content", "")
    return thought, message.content or "", calls, choice.finish_reason


@pytest.fixture
def parrot(serve, client):
    def parrot(template="qwen3", tokenizer=toys.TOKENIZER):
        api = serve(parrot=True, template=template, tokenizer=tokenizer)

        def say(words, **request):
            """What the words become, which must not depend on streaming."""
            request = {"model": "toy", "messages": user("Hi"), **request}
            start = api.chat.completions.create(**request | {"max_tokens": 1}).usage.prompt_tokens
            client.model("toy").remove()
            toys.add_parrot(client, "toy", start, tokenizer.encode(words).ids)
            say.choice = api.chat.completions.create(**request).choices[0]
            assert summary(streamed(api, **request).choices[0]) == summary(say.choice)
            return summary(say.choice)

        return say

    return parrot


def test_characters_stay_whole_and_stop_strings_are_cut(parrot):
    say, words = parrot(), " ñ🦀\u2028語 aaab <b"
    assert say(words) == ("", words, [], "stop")
    assert say(words, max_tokens=5) == ("", " ñ\ufffd", [], "length")
    assert say(words, stop="aab")[1] == " ñ🦀\u2028語 a"
    assert say(words, stop=["語 aaa", " a", ""])[1] == " ñ🦀\u2028語"
    assert say(words, stop=["<br>"])[1] == words
    assert say(words, stop="ab", logprobs=True)[1] == " ñ🦀\u2028語 aa"
    scored = bytes(byte for each in say.choice.logprobs.content for byte in each.bytes)
    assert scored.decode() == " ñ🦀\u2028語 aa"


@each_template
def test_reasoning_is_set_apart(parrot, template):
    say, thought = parrot(template), THOUGHT[template]
    assert say(thought + "A <think> tag.", stop="Hm") == ("Hm.", "A <think> tag.", [], "stop")
    assert say(thought.partition("</think>")[0] + "x" * 9, max_tokens=6)[1:] == ("", [], "length")
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert say("Yes.", extra_body=off) == ("", "Yes.", [], "stop")


@each_template
@each_tokenizer
def test_tool_calls_are_read_with_their_types(parrot, template, tokenizer):
    say = parrot(template, tokenizer)
    words = "".join(f"\n<tool_call>{each}</tool_call>" for each in CALLS[template])
    calls = [("forecast", ARGUMENTS), ("now", {})]
    assert say(THOUGHT[template] + "a < b" + words, tools=TOOLS) == (
        "Hm.",
        "a < b",
        calls,
        "tool_calls",
    )
    assert len({call.id for call in say.choice.message.tool_calls}) == 2
    one = say(THOUGHT[template] + words, tools=TOOLS, parallel_tool_calls=False)
    assert one == ("Hm.", "", calls[:1], "tool_calls") and say.choice.message.content is None
    assert say(THOUGHT[template] + words, tools=TOOLS, tool_choice="none")[1:3] == (words[1:], [])


@pytest.mark.parametrize("template", ["qwen3_5", "glm"])
def test_a_bare_string_keeps_its_quotes(parrot, template):
    call = CALLS[template][0].replace("123", '"123"').replace("[true]", "None")
    [(_, got)] = parrot(template)(f"</think><tool_call>{call}</tool_call>", tools=TOOLS)[2]
    assert got == ARGUMENTS | {"zip": '"123"', "where": None}


@each_template
def test_only_a_strict_tool_needs_every_keyword_enforced(serve, template):
    api = serve(template=template)
    tags = {"type": "array", "uniqueItems": True}
    tree = {"type": "object", "properties": {"tags": tags, "child": {"$ref": "#"}}}

    def require(strict):
        function = {"name": "f", "parameters": tree, "strict": strict}
        tools = [{"type": "function", "function": function}]
        return api.chat.completions.create(
            model="toy", messages=user("Hi"), tools=tools, tool_choice="required", max_tokens=1
        )

    assert require(False).choices
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        require(True)


@each_template
def test_what_is_no_call_stays_text(parrot, template):
    say = parrot(template)
    for words in (
        "So:\n<tool_call>no call {</tool_call> at all",
        "<tool_call>" + CALLS[template][0][:30],
    ):
        assert say(THOUGHT[template] + words, tools=TOOLS) == ("Hm.", words, [], "stop")


@each_template
def test_a_strict_tool_leaves_a_correct_answer_alone(parrot, template):
    say, tools = (
        parrot(template),
        [{"type": "function", "function": {"name": "now", "strict": True}}],
    )
    words = f"{THOUGHT[template]}Wait.\n<tool_call>{CALLS[template][1]}</tool_call>"
    assert say(words, tools=tools) == ("Hm.", "Wait.", [("now", {})], "tool_calls")
    assert say(THOUGHT[template] + "No.", tools=tools) == ("Hm.", "No.", [], "stop")
    wrong = words.replace("now", "rm")
    assert say(wrong, tools=tools, seed=1, parallel_tool_calls=False)[2] == [("now", {})]


@each_template
@each_tokenizer
def test_a_schema_begins_after_the_reasoning(parrot, template, tokenizer):
    words = THOUGHT[template] + '{"a": 1} and so on'
    got = parrot(template, tokenizer)(words, response_format={"type": "json_object"})
    assert got == ("Hm.", '{"a": 1}', [], "stop")


@each_template
@each_tokenizer
def test_even_a_random_model_makes_the_call_that_is_required(serve, template, tokenizer):
    api = serve(template=template, tokenizer=tokenizer)
    bounded = FORECAST | {"properties": FORECAST["properties"] | {"city": {"const": "Oslo"}}}
    tools = [
        {"type": "function", "function": {"name": "forecast", "parameters": bounded}},
        TOOLS[1],
    ]
    request = dict(model="toy", messages=user("Hi"), tools=tools, n=3, seed=0)
    request |= dict(reasoning_effort="none", parallel_tool_calls=False)
    named = {"type": "function", "function": {"name": "forecast"}}
    for choice in api.chat.completions.create(tool_choice=named, **request).choices:
        _, text, [(name, arguments)], finish = summary(choice)
        assert (text, name, finish) == ("", "forecast", "tool_calls")
        jsonschema.validate(arguments, bounded)
    choices = api.chat.completions.create(tool_choice="required", **request).choices
    assert {summary(choice)[2][0][0] for choice in choices} <= {"forecast", "now"}


def forced_arguments(api, parameters, strict):
    function = {"name": "f", "parameters": parameters, "strict": strict}
    request = dict(model="toy", messages=user("Hi"), reasoning_effort="none", n=4, seed=0)
    request |= dict(tools=[{"type": "function", "function": function}], parallel_tool_calls=False)
    choices = api.chat.completions.create(tool_choice="required", **request).choices
    return [summary(choice)[2][0][1] for choice in choices]


@each_template
@pytest.mark.parametrize("strict", [False, True])
def test_a_forced_call_follows_references_and_every_keyword_of_an_enum(serve, template, strict):
    properties = {
        "city": {"type": "string", "enum": ["Paris", "Oslo", "7"], "maxLength": 1},
        "mark": {"enum": ["<|im_end|>"]},
        "never": False,
    }
    listed = {"properties": properties, "required": ["city", "mark"], "additionalProperties": False}
    parameters = {"$ref": "#/$defs/A", "$defs": {"A": listed}}
    got = forced_arguments(serve(template=template), parameters, strict)
    assert got == [{"city": "7", "mark": "<|im_end|>"}] * 4


@pytest.mark.parametrize("template", ["qwen3_5", "glm"])
def test_arguments_that_tags_cannot_enforce_are_refused(serve, template):
    api, flag = serve(template=template), {"properties": {"a": {"type": "boolean"}}}
    for keyword, value in [
        ("anyOf", [flag]),
        ("allOf", [{"$ref": "#/$defs/A"}]),
        ("allOf", [{"anyOf": [flag]}]),
        ("const", {"a": True}),
        ("properties", {"a<b>": {}}),
        ("properties", {" c": {}}),
        ("additionalProperties", {"type": "string"}),
        ("$ref", "#"),
        ("$ref", "#/$defs/absent"),
    ]:
        with pytest.raises(openai.BadRequestError, match=keyword.lstrip("$")):
            forced_arguments(api, {keyword: value, "$defs": {"A": flag}}, strict=False)
    assert forced_arguments(api, flag | {"anyOf": [{"required": ["a"]}]}, strict=False)
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        forced_arguments(api, {"properties": {"a": {"type": "integer", "enum": ["1"]}}}, True)


def test_a_tools_properties_count_once_however_many_are_references(serve):
    properties = {f"k{n}": {"$ref": "#/$defs/A"} for n in range(110)}
    parameters = {"properties": properties, "$defs": {"A": {"type": "null"}}}
    api = serve(template="glm", config=toys.LLAMA | {"max_position_embeddings": 8192})
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert api.chat.completions.create(
        model="toy", messages=user("Hi"), tools=tools, tool_choice="required", max_tokens=1
    ).choices


def test_a_number_that_overflows_stays_json(parrot):
    say, arguments = parrot(), '{"a": -1e999, "b": "\\" Infinity"}'
    say(f'<tool_call>{{"name": "now", "arguments": {arguments}}}</tool_call>', tools=TOOLS)
    assert say.choice.message.tool_calls[0].function.arguments == arguments
