"""The fields of requests. One that is not declared here is refused, since it may matter."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from .._native_models import MAX_STOP_TOKENS, MAX_TOP_LOGPROBS
from .failures import ApiError

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_MESSAGES, MAX_TOOLS = 16384, 512

# Bookkeeping and hints, which leave the answer as it is.
_HARMLESS = frozenset(
    "user metadata store service_tier safety_identifier prediction prompt_cache_key "
    "prompt_cache_options prompt_cache_retention cache_prompt keep_alive request_id".split()
)
# Fields that we lack, with the value that asks for nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "continue_final_message": False,
    "echo": False,
    "functions": [],
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "modalities": ["text"],
    "skip_special_tokens": True,
    "suffix": "",
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
}

T = TypeVar("T")
# Stopping at the first bad item keeps a long list of them cheap to refuse.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
BiasedToken = Annotated[int, Field(ge=0, lt=2**31)]  # a key, and so written as text
Bias = Annotated[float, Field(ge=-100, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class Fields(BaseModel):
    """Null is the same as leaving a field out."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("needs a JSON object")
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(Fields):
    include_usage: bool = False


class JsonSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    strict: bool = True  # it always is

    @model_validator(mode="after")
    def _has_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Sampling(Fields):
    """What Sequence.generate takes under the same names."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=1e-6, le=1e6)

    def sampling(self) -> dict[str, Any]:
        given = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if self.top_k == -1:
            given["top_k"] = 0
        if self.top_p is not None:  # at 0, the likeliest token remains
            given["top_p"] = max(self.top_p, 1e-9)
        return given


class Body(Sampling):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_construct()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[
        Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], BeforeValidator(_listed)
    ] = Field([], max_length=MAX_STOPS)
    stop_token_ids: Items[TokenId] = Field([], max_length=MAX_STOP_TOKENS // 2)
    ignore_eos: bool = False
    logit_bias: dict[BiasedToken, Bias] = Field({}, fail_fast=True)
    allowed_token_ids: Items[TokenId] | None = Field(None, min_length=1)
    response_format: ResponseFormat = ResponseFormat.model_construct(type="text")

    @model_validator(mode="before")
    @classmethod
    def _nothing_unknown(cls, given: object) -> object:
        for name, value in given.items() if isinstance(given, dict) else ():
            if name not in cls.model_fields and name not in _HARMLESS:
                if value is not None and value != _NEUTRAL.get(name):
                    raise ApiError("is not supported", name[:100], code="unsupported_parameter")
        return given


class CompletionBody(Body):
    prompt: list[str] | list[list[int]]
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_prompts(cls, given: object) -> object:
        is_one = not (isinstance(given, list) and given and isinstance(given[0], str | list))
        prompts: Any = [given] if is_one else given
        if not all(isinstance(each, str) for each in prompts) and not all(
            isinstance(each, list) and all(type(token) is int for token in each) for each in prompts
        ):
            raise ValueError("needs a text or a list of token numbers, or a list of either")
        return prompts


class Function(Fields):
    name: str = Field(pattern=r"^[\w.:/-]+$")
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class CalledFunction(Fields):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, given: object) -> object:
        """OpenAI has them as text, and templates as an object."""
        return pydantic_core.from_json(given.strip() or "{}") if isinstance(given, str) else given


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=pydantic.AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None
    images: None = None
    prefix: None = None  # this and the next ask the model to continue the message
    partial: None = None

    @field_validator("audio", "function_call", "images", "prefix", "partial", mode="before")
    @classmethod
    def _lacking(cls, given: object) -> None:
        if given:
            raise ValueError("is not supported")

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, given: object) -> object:
        if not isinstance(given, list):
            return given
        texts = []
        for part in given:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind not in (None, "text", "refusal"):
                raise ValueError(f"a part of type {kind!r:.40} is not supported, only text")
            if kind is None or not isinstance(part.get(kind), str):
                raise ValueError('each part needs the form {"type": "text", "text": "..."}')
            texts.append(part[kind])
        return "\n".join(texts)

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a message of the role '{self.role}' needs content")
        return self


class ChatBody(Body):
    max_tokens: int | None = Field(None, ge=1)
    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    # The template shows the tools to the model as they were written, in their own order.
    written_tools: list[Any] = Field([], validation_alias="tools")

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _as_choice(cls, given: object) -> object:
        if given in ("none", "auto", "required"):
            return given
        if not isinstance(given, dict):
            raise ValueError("needs 'none', 'auto', 'required' or a function")
        return Tool.model_validate(given)


B = TypeVar("B", bound=Fields)


def _path(location: tuple[int | str, ...]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    return "".join(steps).lstrip(".")[:200]


def check(kind: type[B], given: Mapping[str, Any]) -> B:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as failure:
        first = failure.errors(include_url=False, include_input=False)[0]
        message = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise ApiError(f"the body {message}") from None
        raise ApiError(message, _path(first["loc"])) from None


def parse(kind: type[B], body: bytes) -> B:
    try:
        given = pydantic_core.from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as cause:
        raise ApiError(f"the body is not JSON in UTF-8: {cause}") from None
    return check(kind, given)
