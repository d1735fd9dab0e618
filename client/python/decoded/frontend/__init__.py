"""OpenAI's HTTP API over a daemon's models. It needs the extra `serve`. See docs/openai.md.

A request passes through these modules:

    guard, app                  who may ask, and HTTP
    bodies                      its fields
    chat, completions           from fields to jobs, and from pieces to OpenAI's replies
    template, vocabulary        from messages to tokens
    grammar, tool_formats       what an answer may be
    answers, served, kept       running the jobs, on sequences that earlier requests have left
    reading                     from tokens to text, reasoning and tool calls
"""

from .app import create_app
from .loading import open_models
from .served import ServedModel

__all__ = ["ServedModel", "create_app", "open_models"]
