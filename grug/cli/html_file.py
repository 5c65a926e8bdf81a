"""Checks and writes the file that `--html` names, for `grug report`, `grug soak` and `grug drill`."""

import os
from collections.abc import Iterable
from pathlib import Path

from grug.cli.printing import say
from grug.errors import ConfigError
from grug.report.html.markup import Markup, page


def checked_path(name: str | None) -> Path | None:
    """Refuses a file that cannot be written. Call it before the work, which can take hours."""
    if name is None:
        return None
    file = Path(os.path.expanduser(name))
    if "://" in name or os.path.isdir(file):
        raise ConfigError(f"--html {name}: give a local file to write, such as report.html.")
    if not os.path.isdir(file.parent) or not os.access(file if os.path.exists(file) else file.parent, os.W_OK):
        raise ConfigError(f"--html {name}: cannot write in {file.parent}. Create that folder, or choose another.")
    return file


def write(file: Path, title: str, articles: Iterable[Markup]) -> None:
    try:
        file.write_text(page(title, articles), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ConfigError(f"--html {file}: {error.strerror}. Choose another file.") from None
    say(f"wrote {file}")
