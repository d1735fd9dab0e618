"""The daemon's models. See docs/models.md."""

import functools
from typing import Any

from . import _native_models
from ._native import check, encode
from ._native_models import lib
from ._session import Link
from .sequence import Sequence


class Model:
    """From Client.model, Client.add_model or ModelBuilder.publish."""

    def __init__(self, link: Link, entry: _native_models.Entry) -> None:
        spec = entry.spec.contents
        self._link = link
        self.name: str = spec.name.decode()
        self.family: str = spec.family.decode()
        self.source: str = spec.source.decode()
        self.vocabulary: int = spec.vocabulary
        self.context: int = spec.context
        self.page_tokens: int = spec.page_tokens
        self.end_tokens: list[int] = spec.end_tokens[: spec.end_token_count]
        # What its makers recommend, as arguments for Sequence.generate.
        self.sampling: dict[str, Any] = {
            name: value if name == "top_k" else float(f"{value:.7g}")
            for name, *_ in spec.sampling._fields_
            if (value := getattr(spec.sampling, name))
        }
        self.pool_tokens: int = spec.pool_tokens
        self.pool_sequences: int = spec.pool_sequences
        self.is_recurrent = bool(entry.recurrent)  # its sequences' state cannot be rolled back
        self.weight_bytes: int = entry.weight_bytes
        self.pool_bytes: int = entry.pool_bytes

    def __repr__(self) -> str:
        return f"Model({self.name!r}, vocabulary={self.vocabulary}, context={self.context})"

    def sequence(self) -> Sequence:
        """A new, empty sequence."""
        client, name = self._link.session.handle, encode(self.name)
        return Sequence(
            self._link,
            functools.partial(check, lib.dcd_sequence_open, client, name),
        )

    def remove(self) -> None:
        """For every client. Sequences that are still open then raise NotFound."""
        self._link.session.ask(lib.dcd_model_remove, encode(self.name))


def find_models(link: Link, name: str | None) -> list[Model]:
    found: list[Model] = []

    def visit(entry: Any, _: object) -> int:
        found.append(Model(link, entry.contents))
        return 0

    wanted = None if name is None else encode(name)
    link.session.ask(lib.dcd_model_list, wanted, _native_models.Visitor(visit), None)
    return found
