"""Arguments of the commands that act on a run directory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grug.errors import ConfigError
from grug.rundir.directory import RunDirectory

Flags = Mapping[str, Callable[[str], object] | None]
"""What reads each flag's value, or None for a flag that takes none."""


def parse(argv: Sequence[str], usage: str, flags: Flags) -> tuple[RunDirectory, dict[str, Any]]:
    [url], given = split(argv, usage, flags, several=False)
    return RunDirectory.existing(url), given


def split(argv: Sequence[str], usage: str, flags: Flags, *, several: bool) -> tuple[list[str], dict[str, Any]]:
    synopsis = usage.splitlines()[0]
    urls, given = [], dict[str, Any]()
    words = iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if not word.startswith("-"):
            urls.append(word)
        elif flag not in flags or (equals and not flags[flag]):
            raise ConfigError(f"unknown flag {word}\n{synopsis}")
        elif read := flags[flag]:
            value = value if equals else next(words, "")
            try:
                if not value or value.startswith("--"):
                    raise ValueError("is not a value")
                given[flag] = read(value)
            except ValueError as error:
                raise ConfigError(f"{flag}: {value!r} {error}\n{synopsis}") from None
        else:
            given[flag] = True
    if not urls or (len(urls) > 1 and not several):
        raise ConfigError(f"give {'a' if several else 'one'} run directory\n{synopsis}")
    return urls, given


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise ValueError("is not a whole number")
    return int(text)
