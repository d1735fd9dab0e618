"""/v1/chat/completions: messages go through the model's template."""

import bisect
import contextlib
import functools
import itertools
import secrets
from typing import Any

import numpy as np

from ..sequence import Token
from . import logprobs
from .answers import Job
from .bodies import ChatBody, Message, Tool
from .failures import ApiError
from .grammar import Rules
from .reading import THINK, THINK_END, Piece, Reasoning, Sorter
from .served import Prompt, ServedModel
from .template import Template
from .tool_formats import CALL, CALL_END, Call, arguments_text

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_SPACE = r"/\n{1,2}/?"


def _for_template(message: Message) -> dict[str, Any]:
    fields = message.model_dump(
        exclude_none=True, exclude=None if message.tool_calls else {"tool_calls"}
    )
    role = "system" if message.role == "developer" else message.role
    return fields | {"role": role, "content": message.content or ""}


def _common_length(a: str, b: str) -> int:
    return bisect.bisect(range(len(b)), False, key=lambda last: not a.startswith(b[: last + 1]))


def _describe_call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments_text(call)}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


class ChatJob(Job):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, served: ServedModel, body: ChatBody) -> None:
        super().__init__(served, body)
        if not served.template:
            raise ApiError(f"'{served.name}' has no chat template: use /v1/completions", "model")
        if body.top_logprobs and not body.logprobs:
            raise ApiError("needs logprobs to be true", "top_logprobs")
        self.settings["logprobs"] = body.top_logprobs if body.logprobs else False
        self._template: Template = served.template
        self._tools = self._callable_tools()
        self._reasoning: Reasoning = "none"
        self._add_prompt()
        self._add_grammar()
        marks = (served.vocabulary.added.get(tag) for tag in (THINK, THINK_END, CALL, CALL_END))
        self.hidden -= set(marks) - set(self.settings["stop_tokens"])

    # ---- The prompt ----

    def _callable_tools(self) -> list[Tool]:
        tools, choice = self.body.tools, self.body.tool_choice
        if choice == "none" or (choice == "auto" and not tools):
            return []
        if isinstance(choice, Tool):
            tools = [each for each in tools if each.function.name == choice.function.name]
        if not tools:
            raise ApiError("asks for a function that is not among the tools", "tool_choice")
        if not self._template.tool_format:
            raise ApiError("the model's chat template has no tool calls that we can read", "tools")
        return tools

    def _variables(self) -> dict[str, Any]:
        body, template = self.body, self._template
        for name in _OWN_VARIABLES:
            if name in body.chat_template_kwargs:
                raise ApiError(f"'{name}' is a field of the request", "chat_template_kwargs")
        variables: dict[str, Any] = {"tools": body.written_tools if self._tools else None}
        if body.reasoning_effort == "none" and template.mentions("enable_thinking"):
            variables["enable_thinking"] = False
        elif body.reasoning_effort and template.mentions("reasoning_effort"):
            variables["reasoning_effort"] = body.reasoning_effort
        elif body.reasoning_effort and (body.reasoning_effort != "none" or template.reasons):
            raise ApiError("the model's chat template has no such level", "reasoning_effort")
        defused: dict[str, Any] = template.defuse(variables | body.chat_template_kwargs)
        return defused | {"add_generation_prompt": body.add_generation_prompt}

    def _add_prompt(self) -> None:
        template, variables = self._template, self._variables()
        for index, message in enumerate(self.body.messages):
            if message.tool_calls and not template.mentions("tool_calls"):
                param = f"messages[{index}].tool_calls"
                raise ApiError("the model's chat template has no tool calls", param)
        messages = [template.defuse_message(_for_template(each)) for each in self.body.messages]
        text = template.render(messages, variables)
        encoding = self.encode("messages", text)
        self.check_tokens("messages", tokens := encoding.ids)
        landmarks = []
        if self.served.is_recurrent:
            ends = [end for _, end in encoding.offsets]
            landmarks = [
                bisect.bisect(ends, _common_length(text, other))
                for other in self._likely_branches(messages, variables)
            ]
        self.prompts.append(Prompt(np.array(tokens, np.int32), tuple(landmarks)))
        if template.reasons and not text.rstrip().endswith(THINK_END):
            self._reasoning = "open" if text.rstrip().endswith(THINK) else "possible"

    def _likely_branches(
        self, messages: list[dict[str, Any]], variables: dict[str, Any]
    ) -> list[str]:
        """This conversation's next turn, and another one with the same instructions."""
        variables, render = variables | {"add_generation_prompt": False}, self._template.render
        system = list(itertools.takewhile(lambda each: each["role"] == "system", messages))
        texts = []
        with contextlib.suppress(ApiError):
            texts.append(render(messages, variables))
            if system or variables["tools"]:
                texts.append(render([*system, {"role": "user", "content": ""}], variables))
        return texts

    # ---- What the answer may be ----

    def _add_grammar(self) -> None:
        body, rules = self.body, Rules(self.served.vocabulary)
        schema = body.response_format.definition
        if self._tools and body.tool_choice != "auto":
            answer, param = self._calls_rule(rules), "tools"
        elif schema is not None:
            answer, param = rules.json(schema), "response_format"
            if self._tools:
                answer, param = f"({answer} | {self._calls_rule(rules)})", f"{param} or tools"
        elif any(tool.function.strict for tool in self._tools):
            call = f"{rules.text_until(CALL)} {self._call_rule(rules)}"
            answer, param = f"({call})* {rules.text_without(CALL)}", "tools"
        else:
            return
        self.constrain(rules.compile(self._thought_rule(rules) + answer, param))

    def _thought_rule(self, rules: Rules) -> str:
        thought = f"{rules.text_until(THINK_END)} {_SPACE} "
        if self._reasoning == "possible":
            return f"({rules.literal(THINK)} {thought})? "
        return thought if self._reasoning == "open" else ""

    def _call_rule(self, rules: Rules) -> str:
        """From after the opening tag."""
        form = self._template.tool_format
        assert form
        each = (form.rule(rules, t.function.name, t.function.parameters) for t in self._tools)
        return f"({' | '.join(each)}) {rules.literal(CALL_END)}"

    def _calls_rule(self, rules: Rules) -> str:
        assert self._template.tool_format
        call = f"{rules.literal(CALL)} {self._call_rule(rules)}"
        return f"{call} ({rules.literal(self._template.tool_format.separator)} {call})*"

    # ---- The reply ----

    def sorter(self) -> Sorter:
        if not (self._tools and self._template.tool_format):
            return Sorter(self._reasoning)
        schemas = {tool.function.name: tool.function.parameters for tool in self._tools}
        read_call = functools.partial(self._template.tool_format.read, schemas=schemas)
        one_call = not self.body.parallel_tool_calls or isinstance(self.body.tool_choice, Tool)
        return Sorter(self._reasoning, read_call, one_call)

    def opening(self, index: int, scored_prompt: list[Token]) -> Piece:
        return Piece(index)

    def _choice(self, piece: Piece, **fields: Any) -> dict[str, Any]:
        scores = None
        if self.body.logprobs:
            scores = logprobs.for_chat(self.served.vocabulary, piece.tokens)
        return {"index": piece.index, **fields, "logprobs": scores, "finish_reason": piece.finish}

    def whole_choice(self, piece: Piece) -> dict[str, Any]:
        content = None if piece.calls and not piece.text else piece.text
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.calls:
            message["tool_calls"] = [_describe_call(call) for _, call in piece.calls]
        return self._choice(piece, message=message)

    def chunk_choices(self, piece: Piece) -> list[dict[str, Any]]:
        """As with OpenAI, the role comes first and the reason for finishing last, each alone."""
        if not piece:
            return [self._choice(piece, delta={"role": "assistant", "content": ""})]
        delta: dict[str, Any] = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.calls:
            delta["tool_calls"] = [{"index": i} | _describe_call(call) for i, call in piece.calls]
        choice = self._choice(piece, delta=delta)
        if not (delta and piece.finish):
            return [choice]
        last = self._choice(Piece(piece.index, finish=piece.finish), delta={})
        return [choice | {"finish_reason": None}, last]
