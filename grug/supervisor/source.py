"""Reads a command's own source, to tell before it runs whether it starts a `grug.Worker`.

A script may take minutes to get that far, and meanwhile looks like any other command. Nothing is imported or run here.
"""

import ast
import os
import re
import shutil
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_MOST_FILES = 300
_LARGEST_FILE = 1 << 20
_GRUG = Path(__file__).parents[1]
_WORD = re.compile(r"[\w./~+-]+")


def starts_worker(command: Sequence[str], env: Mapping[str, str]) -> bool:
    """Follows shell scripts, and imports of the user's own modules. False also means that nothing could be told."""
    roots = [Path.cwd(), *(Path(folder) for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder)]
    program = shutil.which(command[0], path=env.get("PATH")) or command[0]
    words = [program, *command[1:], *_WORD.findall(" ".join(command))]
    if any(_calls_start(tree) for word in command[1:] if "Worker" in word and (tree := _parse(word))):
        return True
    pending, seen = deque(_named_files(words, roots)), set[Path]()
    while pending and len(seen) < _MOST_FILES:
        path = pending.popleft()
        if path in seen or path.is_relative_to(_GRUG):
            continue
        seen.add(path)
        text = _read(path)
        if (tree := _parse(text)) is not None and (path.suffix == ".py" or "python" in text.partition("\n")[0]):
            if _calls_start(tree):
                return True
            pending += _imported_files(tree, path, roots)
        elif path.suffix == ".sh" or text.startswith("#!"):
            pending += _named_files(_WORD.findall(text), [path.parent, *roots])
    return False


def _named_files(words: Sequence[str], roots: Sequence[Path]) -> Iterator[Path]:
    for before, word in zip(["", *words], words, strict=False):
        if before == "-m":
            yield from _module_files(word, [*roots, *map(Path, sys.path)], "__main__")
        else:
            yield from (path for root in roots if os.path.isfile(path := root / word))


def _imported_files(tree: ast.AST, path: Path, roots: Sequence[Path]) -> Iterator[Path]:
    packages = [folder for folder in path.parents if os.path.isfile(folder / "__init__.py")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, level = [alias.name for alias in node.names], 0
        elif isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
            level = node.level
        else:
            continue
        for name in names:
            # Of the installed packages, only the one that this file is part of counts as the user's.
            own = [package.parent for package in packages if package.name == name.partition(".")[0]]
            folders = path.parents[level - 1 : level] if level else [*own, *roots, *([] if packages else [path.parent])]
            yield from _module_files(name, folders, "__init__")


def _module_files(name: str, folders: Sequence[Path], inside: str) -> Iterator[Path]:
    for folder in folders:
        stem = folder.joinpath(*name.split("."))
        yield from (path for path in (Path(f"{stem}.py"), stem / f"{inside}.py") if os.path.isfile(path))


def _read(path: Path) -> str:
    with suppress(OSError):
        if path.stat().st_size <= _LARGEST_FILE:
            return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def _parse(text: str) -> ast.AST | None:
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return None


def _calls_start(tree: ast.AST) -> bool:
    nodes = list(ast.walk(tree))
    imported = [
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "grug"
        for alias in node.names
        if alias.name == "Worker"
    ]
    calls = {f"{name}.start" for name in ("grug.Worker", *imported)}
    return any(
        isinstance(node, ast.Attribute) and node.attr == "start" and ast.unparse(node) in calls for node in nodes
    )
