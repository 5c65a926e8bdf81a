"""The checkpoints of someone else's trainer, known by their commit markers. grug only ever looks at them."""

import glob
import os
import re

from grug.errors import StorageError

_WILDCARD = re.compile(r"(\*\*/?|\*|\?|\[[^]]+\])")


def find_markers(pattern: str) -> dict[int, str]:
    """Each marker's path by its step."""
    scheme, remote, path = pattern.rpartition("://")
    if remote and scheme != "file":
        paths = _remote_glob(scheme, path)
    else:
        scheme, remote, path = "", "", os.path.abspath(os.path.expanduser(path))
        paths = glob.glob(path, recursive=True)
    return {step: scheme + remote + found for found in sorted(paths) if (step := step_of(path, found)) is not None}


def step_of(pattern: str, path: str) -> int | None:
    """The last number in what the wildcards matched, so that one in the run's name is not taken for it."""
    parts = _WILDCARD.split(pattern)
    regex = "".join(_as_group(part) if index % 2 else re.escape(part) for index, part in enumerate(parts))
    if (match := re.fullmatch(regex, path)) is None:
        return None
    wild = {at for group in range(1, len(match.groups()) + 1) for at in range(*match.span(group))}
    numbers = re.findall(r"[0-9]{1,18}", "".join(char if at in wild else " " for at, char in enumerate(path)))
    return int(numbers[-1]) if numbers else None


def _as_group(wildcard: str) -> str:
    return "(.*)" if wildcard.startswith("**") else "([^/]*)" if wildcard == "*" else "([^/])"


def _remote_glob(scheme: str, path: str) -> list[str]:
    import fsspec

    try:
        return list(fsspec.filesystem(scheme, use_listings_cache=False).glob(path))
    except Exception as error:  # Each filesystem has errors of its own.
        raise StorageError(f"cannot list {scheme}://{path}: {error}") from None
