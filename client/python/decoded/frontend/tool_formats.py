"""The ways in which models write a call between <tool_call> and </tool_call>.

Each format can read a call, and can give the rule of a grammar that allows only correct ones.
"""

import abc
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic_core

from . import schemas
from .bodies import Function
from .failures import ApiError
from .grammar import Rules, quoted
from .schemas import Schema

CALL, CALL_END = "<tool_call>", "</tool_call>"

_NAME = r"([\w.:/-]+)"
_KEY = re.compile(r"(?!\s)[^<>]+(?<!\s)")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


class ToolFormat(abc.ABC):
    separator = "\n"  # between two calls

    @abc.abstractmethod
    def read(self, parameters: Mapping[str, Schema], is_enforced: bool, text: str) -> Call:
        """Raises ValueError if it is no call. `is_enforced` says that `rule` has shaped it."""

    @abc.abstractmethod
    def rule(self, rules: Rules, function: Function) -> str: ...


def _parse(text: str) -> Any:
    return pydantic_core.from_json(text, allow_inf_nan=False)


class JsonCalls(ToolFormat):
    """Qwen2.5, Qwen3 and Qwen3-Next: {"name": "f", "arguments": {"key": "value"}}"""

    def read(self, parameters: Mapping[str, Schema], is_enforced: bool, text: str) -> Call:
        match _parse(text):
            case {"name": str(name), **rest}:
                arguments = rest.get("arguments") or {}
                if isinstance(arguments, str):
                    arguments = _parse(arguments)
                if isinstance(arguments, dict) and ("arguments" in rest or not rest):
                    return Call(name, arguments)
        raise ValueError(text)

    def rule(self, rules: Rules, function: Function) -> str:
        head = f'\n{{"name": {quoted(function.name)}, "arguments": '
        arguments = rules.json({"type": "object"} | function.parameters, function.strict)
        return " ".join([quoted(head), arguments, quoted("}\n")])


class TaggedCalls(ToolFormat):
    """The name, and then each argument between tags: a string bare, and anything else as JSON.

    A grammar can hold a string to a pattern or a length only as JSON, so it is then quoted.
    """

    name_start: str
    name_end: str
    key_start: str
    value_start: str
    value_end: str
    after_value: str
    end: str
    whole: re.Pattern[str]  # of the name, and of all the arguments
    argument: re.Pattern[str]  # of a key and its value

    def read(self, parameters: Mapping[str, Schema], is_enforced: bool, text: str) -> Call:
        if not (whole := self.whole.fullmatch(text.strip())):
            raise ValueError(text)
        name, rest = whole[1], whole[2].strip()
        root, arguments, at = parameters.get(name, {}), {}, 0
        while at < len(rest):
            if not (found := self.argument.match(rest, at)):
                raise ValueError(text)
            key, at = found[1].strip(), found.end()
            arguments[key] = self._value(found[2], root, key, is_enforced)
        return Call(name, arguments)

    def _value(self, text: str, root: Schema, key: str, is_enforced: bool) -> Any:
        """Only the schema can tell "7" from 7."""
        schema = schemas.properties(schemas.of_arguments(root)).get(key, {})
        try:
            value = _parse(_PYTHON_WORDS.get(text.strip(), text))
        except ValueError:
            return text
        if self._is_bare(schema) or (isinstance(value, str) and not is_enforced):
            return text
        allowed = schemas.allowed_types(schema, root)
        return text if "string" in allowed and schemas.type_of(value) not in allowed else value

    @staticmethod
    def _is_bare(schema: Schema) -> bool:
        return schemas.is_any_string(schema) or bool(schemas.string_choices(schema))

    def rule(self, rules: Rules, function: Function) -> str:
        root = function.parameters
        listed = schemas.of_arguments(root)
        arguments = schemas.properties(listed)
        if odd := [key for key in arguments if not _KEY.fullmatch(key)]:
            raise ApiError(f"{odd[0]!r:.80}, among the properties, cannot stand in a tag", "tools")
        beyond = list(schemas.with_more_arguments(listed, arguments))
        if function.strict:
            beyond += schemas.beyond_properties(listed)
        if beyond:
            raise ApiError(
                f"'{beyond[0]}' cannot be enforced across the arguments of '{function.name}': "
                "describe each of them under 'properties'",
                "tools",
            )
        parts = [rules.literal(self.name_start + function.name + self.name_end)]
        needed, value_end = set(schemas.required(listed)), rules.literal(self.value_end)
        for key, schema in arguments.items():
            if schemas.is_any_string(schema):
                value = rules.text_until(self.value_end.strip(), but=CALL_END)
            elif choices := schemas.string_choices(schema):
                value = f"({' | '.join(map(quoted, choices))}) {value_end}"
            else:
                alone = schemas.standing_alone(schema, root)
                value = f"{rules.json(alone, function.strict)} {value_end}"
            start = rules.literal(self.key_start + key + self.value_start)
            repeat = "" if key in needed else "?"
            parts.append(f"({start} {value} {rules.literal(self.after_value)}){repeat}")
        return " ".join([*parts, rules.literal(self.end)])


class QwenCalls(TaggedCalls):
    """Qwen3.5 and later: <function=f> <parameter=key> value </parameter> </function>, in lines"""

    name_start, name_end, end = "\n<function=", ">\n", "</function>\n"
    key_start, value_start, value_end, after_value = "<parameter=", ">\n", "\n</parameter>", "\n"
    whole = re.compile(rf"<function={_NAME}>(.*)</function>", re.S)
    argument = re.compile(
        r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|$))", re.S
    )


class GlmCalls(TaggedCalls):
    """GLM-4.5 and later: f<arg_key>key</arg_key><arg_value>value</arg_value>"""

    separator = name_start = name_end = after_value = end = ""
    key_start, value_start, value_end = "<arg_key>", "</arg_key><arg_value>", "</arg_value>"
    whole = re.compile(rf"{_NAME}(.*)", re.S)
    argument = re.compile(
        r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|$))", re.S
    )


def recognise(template: str) -> ToolFormat | None:
    if CALL not in template:
        return None
    if "<arg_key>" in template:
        return GlmCalls()
    return QwenCalls() if "<function=" in template else JsonCalls()
