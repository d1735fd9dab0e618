"""A checkpoint's small files."""

import json
from pathlib import Path
from typing import Any

from .failures import SetupError


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as cause:
        raise SetupError(f"cannot read {path} as UTF-8 text: {cause}") from None


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        found = json.loads(read_text(path)) if path.exists() else {}
    except ValueError as cause:
        raise SetupError(f"{path} is not JSON: {cause}") from None
    if not isinstance(found, dict):
        raise SetupError(f"{path} needs to hold a JSON object")
    return found
