"""What Python and the docs repeat of the C side agrees with it, and imports form no circle."""

import ast
import ctypes
import graphlib
import importlib
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from decoded import _native
from decoded._catalogue import OPS

ROOT = Path(__file__).resolve().parents[2]
MODULES = {path.stem: path for path in (ROOT / "client/python/decoded").glob("*.py")}
# Where a struct's C name is not its Python name in snake case.
C_NAMES = {
    "_native.Failure": "error",
    "_native_models.Argument": "model_argument",
    "_native_models.Entry": "model_entry",
    "_native_models.Spec": "model_spec",
}
C_FIELDS = {"rope_theta": "theta", "original_max_position_embeddings": "original_context"}


def test_the_signatures_are_the_catalogues():
    for path, text in runpy.run_path(ROOT / "scripts/signatures.py")["files"]().items():
        assert path.read_text() == text, "run scripts/signatures.py"


def imports_of(path):
    """Also those inside functions and for type checkers."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            names = [node.module] if node.module else [each.name for each in node.names]
            yield from (name if name in MODULES else "__init__" for name in names)


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imports_of(path)) for name, path in MODULES.items()}
    assert "_native" in graph["client"]
    graphlib.TopologicalSorter(graph).prepare()


def structs():
    for name, path in MODULES.items():
        if "Structure)" in path.read_text() and name != "_dlpack":  # which are DLPack's
            for key, each in vars(importlib.import_module(f"decoded.{name}")).items():
                if isinstance(each, type(ctypes.Structure)) and each.__module__.endswith(
                    f".{name}"
                ):
                    snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.lstrip("_")).lower()
                    yield "dcd_" + C_NAMES.get(f"{name}.{key}", snake), each


def test_every_ctypes_struct_is_laid_out_as_in_the_headers():
    headers = list(ROOT.glob("[ckp]*/include/decoded/*.h"))
    lines = [f"#include <decoded/{path.name}>" for path in headers]
    for name, struct in structs():
        facts = [f"sizeof({name}) == {ctypes.sizeof(struct)}"]
        for key, kind in struct._fields_:
            field = C_FIELDS.get(key, key)
            facts.append(f"offsetof({name}, {field}) == {getattr(struct, key).offset}")
            facts.append(f"sizeof((({name} *)0)->{field}) == {ctypes.sizeof(kind)}")
        lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    assert len(lines) > 200
    folders = [f"-I{folder}" for folder in {path.parents[1] for path in headers}]
    command = ["cc", "-fsyntax-only", "-xc", *folders, "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def documented(op):
    """The rows of its section's tables. "It is `gemv` with ..." takes over those of gemv."""
    pages = "".join(path.read_text() for path in sorted(ROOT.glob("docs/ops/*.md")))
    section = re.search(rf"^## {op}\n(.*?)(?=^##? |\Z)", pages, re.MULTILINE | re.DOTALL)
    assert section, f"docs/ops has no section for {op}"
    base = re.search(r"It is \[?`(\w+)`", section[1])
    rows, kind = documented(base[1]) if base else {}, None
    for line in section[1].splitlines():
        first, *rest = [cell.strip() for cell in line.strip("|").split("|")]
        kind = (kind or first) if line.startswith("|") else None
        if kind in ("tensor", "option", "way"):
            names = re.findall(r"`(\w+)`", rest[0] if kind == "way" else first)
            rows |= {name: (kind, rest) for name in names if kind != "way" or name not in rows}
    return rows


@pytest.mark.parametrize("name", OPS)
def test_an_ops_tables_are_its_declaration(name):
    op, rows = OPS[name], documented(name)
    assert f"#{name})" in (ROOT / "docs/ops.md").read_text()
    assert {key for key, (kind, _) in rows.items() if kind != "option"} == set(op.tensors)
    assert {key for key, (kind, _) in rows.items() if kind == "option"} == set(op.options)
    for option in op.options.values():
        default, meaning = rows[option.name][1]
        assert all(f"`{choice}`" in default + meaning for choice in option.choices), option.name
        if option.required:
            assert "required" in default + meaning, option.name
        elif option.type in ("str", "bool") and option.default is not None:
            assert default.strip("`") == str(option.default).lower(), option.name
        elif option.default is not None:
            base, _, power = default.partition("^")
            assert float(base) ** float(power or 1) == pytest.approx(option.default), option.name


def test_every_op_has_small_conformance_cases():
    program = _native.PREFIX / "bin/decoded-conformance"
    if not program.exists():
        pytest.skip("this installation has no tests")
    names = subprocess.run([program, "--list", "--small"], capture_output=True, text=True).stdout
    assert {line.split("/")[0] for line in names.splitlines()} >= set(OPS)
