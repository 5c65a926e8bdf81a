"""All that a command prints goes through here, so that users' text stays text and no password is shown."""

import sys
from typing import Any

from grug.text import masked_json, printable


def show(text: str) -> None:
    print(printable(text))


def show_json(data: Any, indent: int | None = None) -> None:
    print(masked_json(data, indent=indent))


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def warn(text: str) -> None:
    say(f"warning: {text}")
