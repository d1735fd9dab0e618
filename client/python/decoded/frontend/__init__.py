"""OpenAI's HTTP API over a daemon's models. It needs the extra `serve`. See docs/openai.md.

A request passes through these modules:

    guard, app, replies             who may ask, and HTTP
    bodies                          its fields
    chat, completions, logprobs     from fields to a job, and from its answers to OpenAI's shapes
    prompts, template, vocabulary   from messages to tokens
    constraints, grammar            what an answer may be
    answers, served, kept           running the job, on sequences that earlier requests have left
    reading, tool_formats           from tokens to text, reasoning and tool calls
"""

from .app import create_app
from .loading import open_models
from .served import ServedModel

__all__ = ["ServedModel", "create_app", "open_models"]
