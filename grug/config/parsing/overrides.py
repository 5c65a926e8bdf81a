"""The three spellings of an override: `--a.b=v`, `--a.b v` and `a.b=v`."""

import re
from collections.abc import Sequence

_DOTTED_FLAG = re.compile(r"--[\w-]+\.[\w.-]+(=|$)")


def is_value(word: str) -> bool:
    """Whether the word after `--a.b` is its value. `-1` and `--xla_flag=1` are, and `--c.d` is not."""
    return word != "--" and not _DOTTED_FLAG.match(word)


def split_overrides(words: Sequence[str], problems: list[str]) -> list[tuple[str, str]]:
    """Each override as its key and its text, which is kept exactly as typed."""
    pairs = []
    rest = list(reversed(words))
    while rest:
        word = rest.pop()
        key, equals, text = word.removeprefix("--").partition("=")
        if key and equals:
            pairs.append((key, text))
        elif key and word.startswith("--") and rest and is_value(rest[-1]):
            pairs.append((key, rest.pop()))
        else:
            problems.append(f"command line: {key or word[:2]} is not an override. Write KEY=VALUE, as in run.steps=60.")
    return pairs
