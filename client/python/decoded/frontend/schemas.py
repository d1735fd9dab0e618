"""What grammars and tool calls need to know of a JSON schema. It may be malformed in any way."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

MAX_PROPERTIES, MAX_ALL_PROPERTIES = 1000, 10000

_REFERENCE = '"$ref": "#'  # to a part of the same schema, as json.dumps writes it
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_DATA = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
# A huge number matters if an answer has to equal or pass it: with this sign, or for 0 with either.
_LIMITING = dict(const=0, enum=0, minimum=1, exclusiveMinimum=1, maximum=-1, exclusiveMaximum=-1)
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
    """Without those that are forbidden."""
    listed = _as_schema(schema.get("properties"))
    found = {key: _as_schema(each) for key, each in listed.items() if each is not False}
    return found | {key: {} for key in required(schema) if key not in found}


def beyond_properties(schema: Schema) -> list[str]:
    """The keywords of an object that cannot be met one property at a time."""
    return sorted(set(schema) - _OF_FLAT_OBJECT - _ANNOTATIONS)


def with_more_arguments(schema: Schema, listed: Schema) -> Iterator[str]:
    """The keywords of an object that describe arguments which are not among those `listed`."""
    for key, value in schema.items():
        if key in ("anyOf", "oneOf", "allOf", "then", "else"):
            for part in map(_as_schema, value if isinstance(value, list) else [value]):
                if properties(part).keys() - listed or any(with_more_arguments(part, listed)):
                    yield key
        elif key in ("additionalProperties", "patternProperties"):
            if _as_schema(value) and not listed:
                yield key
        elif key in ("$ref", "const", "enum"):
            yield key


def _parts(given: object) -> Iterator[Schema]:
    """A schema, and all those within it."""
    if isinstance(given, list):
        for each in given:
            yield from _parts(each)
    elif isinstance(given, dict):
        yield given
        for key, value in given.items():
            if key not in _DATA:
                yield from _parts([*_as_schema(value).values()] if key in _BY_NAME else value)


def _huge_integers(value: object) -> Iterator[int]:
    """Those that a float64 cannot tell from their neighbours."""
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _huge_integers(each)
    elif isinstance(value, int) and abs(value) > 2**53:
        yield value


def past_limits(given: list[Schema]) -> str | None:
    """Why llguidance would round these schemas' numbers, or take long over them."""
    total = 0
    for part in _parts(given):
        total += (count := len(properties(part)))
        if count > MAX_PROPERTIES or total > MAX_ALL_PROPERTIES:
            return (
                f"it has too many properties. The limits are {MAX_PROPERTIES} in one object "
                f"and {MAX_ALL_PROPERTIES} in all"
            )
        for key, sign in _LIMITING.items():
            for huge in _huge_integers(part.get(key)):
                if sign * huge >= 0:
                    return f"{huge!s:.40} is past 2^53"
    return None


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
    is_string = schema.get("type", "string") in ("string", ["string", "null"])
    return given if is_string and all(type(each) is str for each in given) else []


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
