"""The ways in which models write a call between <tool_call> and </tool_call>.

Each format can read a call, and can give the rule of a grammar that allows only correct ones.
"""

import abc
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic_core

from .grammar import Rules, quoted

CALL, CALL_END = "<tool_call>", "</tool_call>"
Schema = Mapping[str, Any]

_NAME = r"([\w.:/-]+)"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_ANNOTATIONS = {"title", "description", "default", "examples"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


class ToolFormat(abc.ABC):
    separator = "\n"  # between two calls

    @abc.abstractmethod
    def read(self, text: str, schemas: Mapping[str, Schema]) -> Call:
        """Raises ValueError if it is no call."""

    @abc.abstractmethod
    def rule(self, rules: Rules, name: str, schema: Schema) -> str: ...


class JsonCalls(ToolFormat):
    """Qwen2.5, Qwen3 and Qwen3-Next: {"name": "f", "arguments": {"key": "value"}}"""

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Call:
        match pydantic_core.from_json(text, allow_inf_nan=False):
            case {"name": str(name), **rest}:
                arguments = rest.get("arguments") or {}
                if isinstance(arguments, str):
                    arguments = pydantic_core.from_json(arguments, allow_inf_nan=False)
                if isinstance(arguments, dict):
                    return Call(name, arguments)
        raise ValueError(text)

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        head = f'\n{{"name": {quoted(name)}, "arguments": '
        return " ".join([quoted(head), rules.json({"type": "object", **schema}), quoted("}\n")])


def _properties(schema: Schema) -> dict[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def _type_of(value: object) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def _allowed_types(schema: Any, root: Schema) -> set[str]:
    """Empty if the schema does not say."""
    found: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        for key, value in each.items():
            values = value if isinstance(value, list) else [value]
            if key == "type":
                found.update(map(str, values))
            elif key in ("enum", "const"):
                found.update(map(_type_of, values))
            elif key in ("anyOf", "oneOf", "allOf"):
                waiting += values
            elif key == "$ref":
                target: Any = root
                for step in str(value).split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                waiting.append(target)
    return found | {"integer"} if "number" in found else found


def _is_any_string(schema: Any) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type") == "string"
        and set(schema) <= {"type", *_ANNOTATIONS}
    )


def _value(text: str, schema: Any, root: Schema) -> Any:
    """A string is written bare, so only the schema can tell "7" from 7."""
    if _is_any_string(schema):
        return text
    try:
        value = pydantic_core.from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
    except ValueError:
        return text
    allowed = _allowed_types(schema, root)
    return text if "string" in allowed and _type_of(value) not in allowed else value


class TaggedCalls(ToolFormat):
    """The name, and then each argument between tags."""

    name_start: str
    name_end: str
    key_start: str
    value_start: str
    value_end: str
    after_value: str
    end: str
    head: re.Pattern[str]  # of the name, and of the arguments together
    argument: re.Pattern[str]  # of a key and its value

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Call:
        if not (whole := self.head.fullmatch(text.strip())):
            raise ValueError(text)
        name, rest = whole[1], whole[2].strip()
        schema, arguments, at = schemas.get(name, {}), {}, 0
        while at < len(rest):
            if not (found := self.argument.match(rest, at)):
                raise ValueError(text)
            key, at = found[1].strip(), found.end()
            arguments[key] = _value(found[2], _properties(schema).get(key), schema)
        return Call(name, arguments)

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        parts = [rules.literal(self.name_start + name + self.name_end)]
        required = schema.get("required")
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        for key, inner in _properties(schema).items():
            start = rules.literal(self.key_start + key + self.value_start)
            value = self._value_rule(rules, inner if isinstance(inner, dict) else {}, definitions)
            repeat = "" if isinstance(required, list) and key in required else "?"
            parts.append(f"({start} {value} {rules.literal(self.after_value)}){repeat}")
        return " ".join([*parts, rules.literal(self.end)])

    def _value_rule(self, rules: Rules, schema: Schema, definitions: Schema) -> str:
        if _is_any_string(schema):
            return rules.text_until(self.value_end.strip(), but=CALL_END)
        choices = schema.get("enum")
        if isinstance(choices, list) and choices and all(isinstance(x, str) for x in choices):
            value = f"({' | '.join(map(quoted, choices))})"
        else:
            value = rules.json({**definitions, **schema})
        return f"{value} {rules.literal(self.value_end)}"


class QwenCalls(TaggedCalls):
    """Qwen3.5 and later: <function=f> <parameter=key> value </parameter> </function>, in lines"""

    name_start, name_end, end = "\n<function=", ">\n", "</function>\n"
    key_start, value_start, value_end, after_value = "<parameter=", ">\n", "\n</parameter>", "\n"
    head = re.compile(rf"<function={_NAME}>(.*)</function>", re.S)
    argument = re.compile(
        r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|$))", re.S
    )


class GlmCalls(TaggedCalls):
    """GLM-4.5 and later: f<arg_key>key</arg_key><arg_value>value</arg_value>"""

    separator = name_start = name_end = after_value = end = ""
    key_start, value_start, value_end = "<arg_key>", "</arg_key><arg_value>", "</arg_value>"
    head = re.compile(rf"{_NAME}(.*)", re.S)
    argument = re.compile(
        r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|$))", re.S
    )


def recognise(template: str) -> ToolFormat | None:
    if CALL not in template:
        return None
    if "<arg_key>" in template:
        return GlmCalls()
    return QwenCalls() if "<function=" in template else JsonCalls()


def arguments_text(call: Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
