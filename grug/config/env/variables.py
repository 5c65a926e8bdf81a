"""The variables that merge piece by piece, and how each splits and joins."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_SEPARATORS = {"MALLOC_CONF": ",", "XLA_FLAGS": " ", "LIBTPU_INIT_ARGS": " ", "LD_PRELOAD": ":"}
# A quote that is never closed is an ordinary character, so nothing is lost from a node's own value.
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\S)+""", re.DOTALL)
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'""", re.DOTALL)


class Piece(NamedTuple):
    """One flag, option or library in a variable."""

    key: str
    """Pieces with one key replace each other. It is empty for a variable that is replaced whole."""
    value: str
    text: str
    """As it stands in the variable."""


def is_merged(name: str) -> bool:
    return name in _SEPARATORS


def split(name: str, text: str) -> list[Piece]:
    if not is_merged(name):
        return [Piece("", text, text)]
    text = re.sub(r"\\\r?\n", " ", text)
    if name == "LD_PRELOAD":
        return [Piece(path, path, path) for path in re.findall(r"[^\s:]+", text)]
    if name == "MALLOC_CONF":
        options = [[side.strip() for side in option.split(":", 1)] for option in re.split(r"[,\n]", text)]
        return [Piece(option[0], "".join(option[1:]), ":".join(option)) for option in options if any(option)]
    flags: list[str] = []
    for word in _WORD.findall(text):
        if word == "\\":  # What is left of a line continuation once a paste or YAML's `>` has joined the lines.
            continue
        # libtpu reads `--flag value` too, and XLA does not.
        if name == "LIBTPU_INIT_ARGS" and flags and not word.startswith("--") and re.fullmatch(r"--\w+", flags[-1]):
            flags[-1] += f"={word}"
        else:
            flags.append(word)
    return [_flag(flag) for flag in flags]


def _flag(text: str) -> Piece:
    key, equals, value = text.partition("=")
    if equals:
        return Piece(key, value, text)
    if key.startswith("--noxla_"):
        return Piece(f"--{key.removeprefix('--no')}", "false", text)
    return Piece(key, "true", text)


def join(name: str, texts: Iterable[str]) -> str:
    return _SEPARATORS.get(name, "").join(texts)


def flag_problems(name: str, text: str) -> list[str]:
    """What XLA, libtpu or the loader would misread in a variable."""
    if name == "LD_PRELOAD" and re.search(r"\$\{?LD_PRELOAD", text):
        return ["LD_PRELOAD holds $LD_PRELOAD. Leave that out: libraries merge across layers, and $ is not expanded"]
    if name not in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"):
        return []
    if re.search("[\"']", _QUOTED.sub("", text)):
        return [f"{name} has a quote that is never closed"]
    if joined := re.search(r"(?<=[^\s=])--xla_\w+", _QUOTED.sub("", text)):
        return [f"{name} has no space before {joined[0]}, so it is part of the flag before it. Add one"]
    return [
        f"{name} holds {piece.key}, which is not a flag. Write each as --name=value"
        + (". Flags merge across layers, and $ is not expanded" if "$" in piece.key else "")
        for piece in split(name, text)
        if not re.fullmatch(r"--[\w-]+", piece.key)
    ]
