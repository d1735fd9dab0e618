"""Checks that includes point one way, and names each circle that it finds.

A folder's entries are its subfolders and its modules. A module is a header and the source file of
that name that includes it, or any other file. In every folder, the entries must not include each
other in a circle. Python's imports count too, even inside a function or for type checking alone.
"""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

C_FAMILY = {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh", ".hip", ".def"}
INCLUDE = re.compile(r'^\s*#\s*include\s+["<]([^">]+)[">]', re.MULTILINE)

# Portable kernels are compiled once for each vendor, whose language this header switches in.
SWITCH = Path("kernels/gpu/platform.cuh")

Entry = tuple[str, ...]


def included(file: Path, files: set[Path], public: dict[str, Path]) -> Iterator[Path]:
    for name in INCLUDE.findall(file.read_text()):
        candidates = (file.parent / name, Path(name), public.get(name))
        if found := next((each for each in candidates if each in files), None):
            yield found


def imported(file: Path, files: set[Path]) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            folder, names = file.parent, [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[max(node.level - 1, 0)]
            names = [node.module] if node.module else [each.name for each in node.names]
        else:
            continue
        modules = (folder / f"{name.replace('.', '/')}.py" for name in names)
        yield from (module for module in modules if module in files)


def entry_of(file: Path, uses: list[Path]) -> Entry:
    header = next((each for each in uses if each.with_suffix(file.suffix) == file), file)
    return (*(f"{folder}/" for folder in file.parent.parts), header.name)


def circles(files: set[Path]) -> Iterator[str]:
    public = {str(f).split("/include/")[1]: f for f in files if "/include/" in str(f)}
    uses = {
        file: list(imported(file, files) if file.suffix == ".py" else included(file, files, public))
        for file in sorted(files)
    }
    entries = {file: entry_of(file, used) for file, used in uses.items()}
    needs: dict[Entry, dict[Entry, str]] = defaultdict(dict)
    for file, a in entries.items():
        for used in (each for each in uses[file] if file != SWITCH or each.parent == file.parent):
            if a != (b := entries[used]):
                depth = 1 + next(i for i, name in enumerate(a) if name != b[i])
                needs[a[:depth]].setdefault(b[:depth], f"{file} includes {used}")
    while True:
        try:
            graphlib.TopologicalSorter(needs).prepare()
            return
        except graphlib.CycleError as found:
            circle = found.args[1][::-1]
        links = [needs[a].pop(b) for a, b in zip(circle, circle[1:], strict=False)]
        yield "\n    ".join([" -> ".join("".join(entry) for entry in circle), *links])


def main() -> int:
    """Standard input has the project's files, one a line."""
    paths = map(Path, sys.stdin.read().splitlines())
    found = list(circles({path for path in paths if path.suffix in {*C_FAMILY, ".py"}}))
    for circle in found:
        print(f"a circle of includes: {circle}")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
