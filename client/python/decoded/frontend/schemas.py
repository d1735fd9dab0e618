"""What grammars and tool calls need to know of a JSON schema. It may be malformed in any way."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_REFERENCE = '"$ref": "#'  # to a part of the same schema, as json.dumps writes it
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_OF_FLAT_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


def _as_schema(given: object) -> Schema:
    return given if isinstance(given, dict) else {}


def _target(reference: object, root: Schema) -> Schema:
    target = root
    for step in str(reference).split("/")[1:]:
        target = _as_schema(target.get(step))
    return target


def of_arguments(root: Schema) -> Schema:
    """pydantic describes a recursive class by a reference to its own definition."""
    if set(root) - _ANNOTATIONS - {"type", "$defs", "definitions"} == {"$ref"}:
        return _target(root["$ref"], root) or root
    return root


def required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return list(map(str, names)) if isinstance(names, list) else []


def properties(schema: Schema) -> dict[str, Schema]:
    found = {key: _as_schema(each) for key, each in _as_schema(schema.get("properties")).items()}
    return found | {key: {} for key in required(schema) if key not in found}


def beyond_properties(schema: Schema) -> list[str]:
    """The keywords of an object that cannot be met one property at a time."""
    return sorted(set(schema) - _OF_FLAT_OBJECT - _ANNOTATIONS)


def with_more_arguments(schema: Schema) -> Iterator[str]:
    """The keywords of an object that describe arguments which are not among its properties."""
    listed = set(properties(schema))
    for key, value in schema.items():
        if key in ("anyOf", "oneOf", "allOf", "then", "else"):
            parts = map(_as_schema, value if isinstance(value, list) else [value])
            if any("$ref" in part or set(properties(part)) - listed for part in parts):
                yield key
        elif key in ("additionalProperties", "patternProperties"):
            if _as_schema(value) and not listed:
                yield key
        elif key == "$ref":
            yield key


def huge_integers(part: object, is_literal: bool = False) -> Iterator[int]:
    """Those that an answer would have to equal or pass, and that a float64 cannot tell apart."""
    if isinstance(part, list):
        for each in part:
            yield from huge_integers(each, is_literal)
    elif isinstance(part, dict):
        for key, each in part.items():
            sign = _BOUNDS.get(key, 0) if isinstance(each, int) else 0
            is_fixed = key in ("const", "enum") or (sign != 0 and sign * each > 0)
            yield from huge_integers(each, is_literal or is_fixed)
    elif is_literal and isinstance(part, int) and abs(part) > 2**53:
        yield part


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A property's schema, whose references still lead where they did."""
    if _REFERENCE not in json.dumps(schema):
        return schema
    text = json.dumps({"allOf": [schema], "$defs": {"root": root}})
    return _as_schema(json.loads(text.replace(_REFERENCE, f"{_REFERENCE}/$defs/root")))


def is_any_string(schema: Schema) -> bool:
    return schema.get("type") == "string" and set(schema) <= {"type", *_ANNOTATIONS}


def string_choices(schema: Schema) -> list[str]:
    """Empty unless the schema asks for one of some strings, and for nothing else."""
    given = schema.get("enum")
    if set(schema) - _ANNOTATIONS - {"type"} != {"enum"} or not isinstance(given, list):
        return []
    return given if all(type(each) is str for each in given) else []


def type_of(value: object) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def allowed_types(schema: Schema, root: Schema) -> set[str]:
    """Empty if the schema does not say."""
    found: set[str] = set()
    waiting: list[object] = [schema]
    seen = set()
    while waiting:
        if not isinstance(each := waiting.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        for key, value in each.items():
            values = value if isinstance(value, list) else [value]
            if key == "type":
                found.update(map(str, values))
            elif key == "enum":
                found.update(map(type_of, values))
            elif key == "const":
                found.add(type_of(value))
            elif key in ("anyOf", "oneOf", "allOf"):
                waiting += values
            elif key == "$ref":
                waiting.append(_target(value, root))
    return found | {"integer"} if "number" in found else found
