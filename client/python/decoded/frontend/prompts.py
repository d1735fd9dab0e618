"""From a chat's fields to the text of its prompt."""

import bisect
import contextlib
import itertools
from typing import Any

from .bodies import ChatBody, Message
from .failures import ApiError
from .reading import THINK, THINK_END, Reasoning
from .template import Template

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


def _message(template: Template, index: int, message: Message) -> dict[str, Any]:
    if message.tool_calls and not template.mentions("tool_calls"):
        raise ApiError(
            "the model's chat template has no tool calls", f"messages[{index}].tool_calls"
        )
    unused = None if message.tool_calls else {"tool_calls"}
    fields = message.model_dump(exclude_none=True, exclude=unused)
    role = "system" if message.role == "developer" else message.role
    return template.defuse_message(fields | {"role": role, "content": message.content or ""})


def _effort(template: Template, effort: str | None) -> dict[str, Any]:
    if effort == "none" and template.mentions("enable_thinking"):
        return {"enable_thinking": False}
    if effort and template.mentions("reasoning_effort"):
        return {"reasoning_effort": effort}
    if effort and (effort != "none" or template.reasons):
        raise ApiError("the model's chat template has no such level", "reasoning_effort")
    return {}


def _common_length(a: str, b: str) -> int:
    return bisect.bisect(range(len(b)), False, key=lambda last: not a.startswith(b[: last + 1]))


class Conversation:
    def __init__(self, template: Template, body: ChatBody, shows_tools: bool) -> None:
        for name in _OWN_VARIABLES:
            if name in body.chat_template_kwargs:
                raise ApiError(f"'{name}' is a field of the request", "chat_template_kwargs")
        variables = _effort(template, body.reasoning_effort) | body.chat_template_kwargs
        variables["tools"] = body.written_tools if shows_tools else None
        self._template, self._variables = template, template.defuse(variables)
        self._messages = [_message(template, *each) for each in enumerate(body.messages)]
        self.text = self._render(self._messages, body.add_generation_prompt)

    def _render(self, messages: list[dict[str, Any]], then_answer: bool) -> str:
        variables = self._variables | {"add_generation_prompt": then_answer}
        return self._template.render(messages, variables)

    @property
    def reasoning(self) -> Reasoning:
        text = self.text.rstrip()
        if not self._template.reasons or text.endswith(THINK_END):
            return "none"
        return "open" if text.endswith(THINK) else "possible"

    def branch_points(self) -> list[int]:
        """How much of the text its next turn will share, and another with the same instructions."""
        system = list(itertools.takewhile(lambda each: each["role"] == "system", self._messages))
        others = []
        with contextlib.suppress(ApiError):
            others.append(self._render(self._messages, False))
            if system or self._variables["tools"]:
                others.append(self._render([*system, {"role": "user", "content": ""}], False))
        return [_common_length(self.text, other) for other in others]
