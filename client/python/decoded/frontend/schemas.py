"""What the formats of tool calls need to know of a JSON schema. It may be malformed in any way."""

import json
from typing import Any

Schema = dict[str, Any]

_REFERENCE = '"$ref": "#'  # to a part of the same schema, as json.dumps writes it
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_OF_FLAT_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


def _as_schema(given: object) -> Schema:
    return given if isinstance(given, dict) else {}


def required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return list(map(str, names)) if isinstance(names, list) else []


def properties(schema: Schema) -> dict[str, Schema]:
    found = {key: _as_schema(each) for key, each in _as_schema(schema.get("properties")).items()}
    return found | {key: {} for key in required(schema) if key not in found}


def beyond_properties(schema: Schema) -> list[str]:
    """The keywords of an object that cannot be met one property at a time."""
    return sorted(set(schema) - _OF_FLAT_OBJECT - _ANNOTATIONS)


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A property's schema, whose references still lead where they did."""
    if _REFERENCE not in json.dumps(schema):
        return schema
    text = json.dumps({"allOf": [schema], "$defs": {"root": root}})
    return _as_schema(json.loads(text.replace(_REFERENCE, f"{_REFERENCE}/$defs/root")))


def is_any_string(schema: Schema) -> bool:
    return schema.get("type") == "string" and set(schema) <= {"type", *_ANNOTATIONS}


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
                target: object = root
                for step in str(value).split("/")[1:]:
                    target = _as_schema(target).get(step)
                waiting.append(target)
    return found | {"integer"} if "number" in found else found
