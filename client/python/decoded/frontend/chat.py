"""/v1/chat/completions: messages go through the model's template."""

import bisect
import functools
import json
import re
import secrets
from typing import Any

import numpy as np

from ..sequence import Token
from . import logprobs
from .answers import Job
from .bodies import ChatBody, Function, Tool
from .constraints import grammar_of
from .failures import ApiError
from .grammar import Rules
from .prompts import Conversation
from .reading import THINK, THINK_END, Piece, Sorter
from .served import Prompt, ServedModel
from .tool_formats import CALL, CALL_END, Call

_STRING_OR_INFINITY = re.compile(r'("(?:[^"\\]|\\.)*")|Infinity')


def _callable_functions(body: ChatBody) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise ApiError("asks for a function that is not among the tools", "tool_choice")
    return [] if choice == "none" else functions


def _describe_call(call: Call) -> dict[str, Any]:
    text = json.dumps(call.arguments, ensure_ascii=False)
    text = _STRING_OR_INFINITY.sub(lambda found: found[1] or "1e999", text)  # as JSON spells it
    function = {"name": call.name, "arguments": text}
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
        tags = {served.vocabulary.added.get(tag) for tag in (THINK, THINK_END, CALL, CALL_END)}
        self.hidden -= tags - set(self.settings["stop_tokens"])  # the sorter looks for them

        self._functions = _callable_functions(body)
        self._form = served.template.tool_format if self._functions else None
        if self._functions and not self._form:
            raise ApiError("the model's chat template has no tool calls that we can read", "tools")
        conversation = Conversation(served.template, body, bool(self._functions))
        self.prompts.append(self._prompt(conversation))
        self._reasoning = conversation.reasoning
        rules = Rules(served.vocabulary)
        if grammar := grammar_of(rules, body, self._reasoning, self._form, self._functions):
            self.constrain(grammar)

    def _prompt(self, conversation: Conversation) -> Prompt:
        encoding = self.encode("messages", conversation.text)
        self.check_tokens("messages", tokens := encoding.ids)
        landmarks = []
        if self.served.is_recurrent:
            ends = [end for _, end in encoding.offsets]
            landmarks = [bisect.bisect(ends, point) for point in conversation.branch_points()]
        return Prompt(np.array(tokens, np.int32), tuple(landmarks))

    def sorter(self) -> Sorter:
        if not self._form:
            return Sorter(self._reasoning)
        parameters = {function.name: function.parameters for function in self._functions}
        read_call = functools.partial(self._form.read, parameters, self.grammar is not None)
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
