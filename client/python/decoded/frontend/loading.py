"""From what a user calls a model to a ServedModel: finding, downloading and adding it."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import tqdm

from .. import errors
from ..client import Client
from ..model import Model
from .failures import SetupError
from .served import ServedModel

_TEXT_FILES, _WEIGHTS = ["*.json", "*.jinja"], ["*.safetensors"]
_OTHER_FORMATS = ["*/*", "consolidated*"]
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _folder_of(source: str, files: list[str]) -> Path:
    if (path := Path(source).expanduser()).is_dir():
        return path.resolve()
    if not _HUB_NAME.fullmatch(source):
        raise SetupError(
            f"'{source}' is no folder, no model of the daemon, and no Hugging Face name such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    try:
        found = huggingface_hub.snapshot_download(
            source, allow_patterns=files, ignore_patterns=_OTHER_FORMATS
        )
    except Exception as cause:  # of the hub, of its HTTP library or of the disk
        raise SetupError(f"'{source}' is no folder, and downloading it failed: {cause}") from None
    return Path(found).resolve()


def _has_tokenizer(folder: Path) -> bool:
    return os.access(folder / "tokenizer.json", os.R_OK)


def _tokenizer_folder(source: str) -> Path:
    if not _has_tokenizer(folder := _folder_of(source, _TEXT_FILES)):
        raise SetupError(f"{folder} has no tokenizer.json: name one that has with --tokenizer")
    return folder


def _added_tokenizer_folder(model: Model) -> Path:
    if model.source and _has_tokenizer(Path(model.source)):
        return Path(model.source)
    if _HUB_NAME.fullmatch(model.name):  # another machine has downloaded it
        return _tokenizer_folder(model.name)
    raise SetupError(
        f"the model '{model.name}' was added from '{model.source}', where this machine has no "
        "tokenizer.json: name a folder that has with --tokenizer"
    )


def _find_or_add(name: str, folder: Path, options: dict[str, Any], client: Client) -> Model:
    for model in sorted(client.models(), key=lambda each: each.name != name):
        if model.source == str(folder):
            note = f"the daemon has this folder as '{model.name}', so it is not read again"
            print(f"decoded: {note}{' with these options' if options else ''}", file=sys.stderr)
            return model
        if model.name == name:
            raise SetupError(
                f"the daemon has another '{name}', from '{model.source}': serve that by its name "
                "alone, where no folder has that name, or choose a new name with NAME=MODEL"
            )
    with tqdm.tqdm(desc=f"Loading {name}", unit="B", unit_scale=True, disable=None) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        try:
            return client.add_model(folder, name, progress=advance, **options)
        except errors.Exists:  # another frontend was quicker
            return _find_or_add(name, folder, options, client)


def _open(
    given: str,
    connect: Callable[[], Client],
    added: dict[str, Model],
    tokenizer: str | None,
    options: dict[str, Any],
) -> ServedModel:
    name, _, source = given.partition("=")
    if not source or given in added or os.path.isdir(given):
        name, source = "", given
    if source in added and not os.path.isdir(source):
        text = _tokenizer_folder(tokenizer) if tokenizer else _added_tokenizer_folder(added[source])
        return ServedModel(name or source, text, connect, lambda client: client.model(source))
    text = _tokenizer_folder(tokenizer or source)  # before the long download
    folder = _folder_of(source, _TEXT_FILES + _WEIGHTS)
    name = name or (os.path.basename(os.path.abspath(source)) if os.path.isdir(source) else source)
    return ServedModel(name, text, connect, functools.partial(_find_or_add, name, folder, options))


def open_models(
    models: Iterable[str],
    connect: Callable[[], Client],
    *,
    tokenizer: str | None = None,
    **options: Any,
) -> list[ServedModel]:
    """Each is [NAME=]MODEL: a folder, a Hugging Face name, or a model that the daemon has.

    With none, it opens all of the daemon's. `options` are those of Client.add_model.
    """
    with connect() as client:
        added = {model.name: model for model in client.models()}
    if not (wanted := list(models) or list(added)):
        raise SetupError("the daemon has no models: give a folder or a Hugging Face name")
    opened = [_open(given, connect, added, tokenizer, options) for given in wanted]
    names = [model.name for model in opened]
    for name in names:
        if names.count(name) > 1:
            raise SetupError(f"two models are called '{name}': give each its own, with NAME=MODEL")
    return opened
