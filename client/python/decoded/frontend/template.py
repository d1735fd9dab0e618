"""A checkpoint's chat template, with the variables and functions that transformers gives it."""

import datetime
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from . import tool_formats
from .failures import ApiError, SetupError
from .files import read_object, read_text
from .reading import THINK, THINK_END
from .vocabulary import Defuser, Vocabulary, without_secret

_TAG = re.compile(r"</?\w+>")


class _GenerationBlock(jinja2.ext.Extension):
    """{% generation %} marks text for training, and leaves it as it is."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
)
_JINJA.filters["tojson"] = _to_json
_JINJA.globals["raise_exception"] = _refuse
_JINJA.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)


class Template:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self._source, self._template = source, _JINJA.from_string(source)
        self._variables = {"documents": None, **vocabulary.named}
        self.tool_format = tool_formats.recognise(source)
        self.reasons = THINK in source or THINK_END in source
        self.defuse = vocabulary.defuse
        # Instructions may name tags such as <think>, and earlier answers may hold them.
        tags = {
            each for each in vocabulary.markup - set(vocabulary.special) if _TAG.fullmatch(each)
        }
        self._defuse_but_tags = Defuser(vocabulary.markup - tags - {THINK, THINK_END})

    def mentions(self, word: str) -> bool:
        return word in self._source

    def defuse_message(self, message: dict[str, Any]) -> dict[str, Any]:
        defused: dict[str, Any] = self.defuse(message)
        if message["role"] in ("system", "assistant"):
            defused["content"] = self._defuse_but_tags(message["content"])
        return defused

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **variables, "messages": messages})
        except Exception as cause:  # a template is a program, and can raise anything
            problem = without_secret(str(cause))[:500]
            raise ApiError(
                f"the model's chat template refuses them: {problem}", "messages"
            ) from None


def load_template(folder: Path, vocabulary: Vocabulary) -> Template | None:
    """A base model has none."""
    if (path := folder / "chat_template.jinja").exists():
        source: Any = read_text(path)
    else:
        if not (path := folder / "chat_template.json").exists():
            path = folder / "tokenizer_config.json"
        source = read_object(path).get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}
    if isinstance(source, dict):
        source = source.get("default")
    try:
        return Template(source, vocabulary) if source else None
    except jinja2.TemplateSyntaxError as cause:
        raise SetupError(f"{path}: line {cause.lineno} of the chat template: {cause}") from None
