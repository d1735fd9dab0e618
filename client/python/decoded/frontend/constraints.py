"""The grammar of a chat's answer, where `response_format` or the tools ask for one."""

from .bodies import ChatBody, Function
from .grammar import Grammar, Rules
from .reading import THINK, THINK_END, Reasoning
from .tool_formats import CALL, CALL_END, ToolFormat


def _thought(rules: Rules, reasoning: Reasoning) -> str:
    if reasoning == "none":
        return ""
    rest = rf"{rules.text_until(THINK_END)} /\n{{1,2}}/?"
    return rest if reasoning == "open" else f"({rules.literal(THINK)} {rest})?"


def _rest_of_call(rules: Rules, form: ToolFormat, functions: list[Function]) -> str:
    choices = " | ".join(form.rule(rules, function) for function in functions)
    return rules.named(f"({choices}) {rules.literal(CALL_END)}")


def _only_calls(rules: Rules, form: ToolFormat, functions: list[Function]) -> str:
    call = f"{rules.literal(CALL)} {_rest_of_call(rules, form, functions)}"
    return f"{call} ({rules.literal(form.separator)} {call})*"


def _text_and_calls(rules: Rules, form: ToolFormat, functions: list[Function]) -> str:
    call = f"{rules.text_until(CALL)} {_rest_of_call(rules, form, functions)}"
    return f"({call})* {rules.text_without(CALL)}"


def grammar_of(
    rules: Rules,
    body: ChatBody,
    reasoning: Reasoning,
    form: ToolFormat | None,
    functions: list[Function],
) -> Grammar | None:
    """`functions` are those that the model may call, and `form` is None if there are none."""
    schema, param = body.response_format.definition, "tools"
    given = [function.parameters for function in functions]
    if form and body.tool_choice != "auto":
        answer = _only_calls(rules, form, functions)
    elif form and schema is not None:
        answer = f"({rules.json(schema)} | {_only_calls(rules, form, functions)})"
        given, param = [schema, *given], "response_format or tools"
    elif schema is not None:
        answer, given, param = rules.json(schema), [schema], "response_format"
    elif form and any(function.strict for function in functions):
        answer = _text_and_calls(rules, form, functions)
    else:
        return None
    return rules.compile(f"{_thought(rules, reasoning)} {answer}", given, param)
