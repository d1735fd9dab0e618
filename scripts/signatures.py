"""Writes the Python ops' signatures from the catalogue of a build. tests/python checks them.

DECODED_BUILD=$PWD/build .venv/bin/python scripts/signatures.py
"""

import runpy
import sys
import textwrap
import types
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1] / "client/python/decoded"
MARK = "# Written by scripts/signatures.py from here on.\n"
CLASS = '''# fmt: off
class Ops(Caller):
    """An output that is left out is allocated. Either way it is returned."""
'''


def load_catalogue() -> Any:
    """Without the package's __init__, which needs the files that this script writes."""
    package = sys.modules["bare"] = types.ModuleType("bare")
    package.__path__ = [str(PACKAGE)]
    return types.SimpleNamespace(**runpy.run_module("bare._catalogue"))


def wrapped(items: list[str], indent: int) -> str:
    text, margin = " ".join(f"{each},".replace(" ", "\0") for each in items), " " * indent
    lines = textwrap.wrap(text, 100, initial_indent=margin, subsequent_indent=margin)
    return "\n".join(lines).replace("\0", " ")


def tensor_parameter(tensor: Any) -> str:
    kind = "Array | float" if tensor.is_scalar else "Array"
    return f"{tensor.name}: {kind}" + (" | None = None" if tensor.may_be_left_out else "")


def option_parameter(option: Any) -> str:
    kind = "Dtype" if option.is_dtype else option.type
    if option.choices and not option.is_dtype:
        kind = f"Literal{list(option.choices)}"
    if not option.required:
        kind += " | None = None" if option.default is None else f" = {option.default!r}"
    return f"{option.name}: {kind}".replace("'", '"')


def method(op: Any) -> str:
    tensors = sorted(op.tensors.values(), key=lambda each: each.name != op.leader)
    outputs = [each for each in op.tensors.values() if each.is_output]
    flags = [f"return_{each.name}: bool = False" for each in outputs if each.optional]
    parameters = [*map(tensor_parameter, tensors), *map(option_parameter, op.options.values())]
    names = [*(each.name for each in tensors), *op.options]
    wanted = [f"{each.name}={f'return_{each.name}' if each.optional else True}" for each in outputs]
    several = f"tuple[{', '.join(['Array'] * len(outputs))}]"
    result = "Array" if flags or len(outputs) == 1 else several if outputs else "None"
    call = f'self._run("{op.name}", dict(\n{wrapped([f"{n}={n}" for n in names], 12)}\n        )'
    if len(ending := ", ".join(["", *wanted])) > 88:
        ending = f",\n{wrapped(wanted, 12)}\n        "
    call += f"{ending})"
    if result == several:
        call = f'cast("{several}", {call})'
    listed = wrapped(["self", "*", *parameters, *flags], 8)
    return (
        f"\n    def {op.name}(\n{listed}\n    ) -> {result}:\n"
        f'        """{op.help[0].upper()}{op.help[1:]}."""\n'
        f"        {'return ' if outputs else ''}{call}\n"
    )


def files() -> dict[Path, str]:
    """What each file must hold."""
    ops = load_catalogue().OPS
    parts = {
        "_signatures.py": CLASS + "".join(method(ops[name]) for name in sorted(ops)),
        "ops.py": "".join(f"{name} = _ops.{name}\n" for name in sorted(ops)),
    }
    return {
        PACKAGE / name: (PACKAGE / name).read_text().partition(MARK)[0] + MARK + part
        for name, part in parts.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
