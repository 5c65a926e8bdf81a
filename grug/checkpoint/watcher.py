"""The checkpoints of someone else's trainer, known by their commit markers. grug only ever looks at them."""

import glob
import os
import re
import threading
from collections.abc import Callable

from grug.config.env import placeholders
from grug.config.resolved import Resolved
from grug.errors import StorageError

_WILDCARD = re.compile(r"(\*\*/?|\*|\?|\[[^]]+\])")
_LOCAL_SECONDS, _REMOTE_SECONDS = 0.5, 10.0

Report = Callable[[dict[int, str]], None]


class CheckpointWatcher:
    """Keeps looking for the markers that `watch.checkpoints` names, and reports them whenever they change."""

    def __init__(self, resolved: Resolved, report: Report, warn: Callable[[str], None]) -> None:
        run, pattern = resolved.config.run, resolved.config.watch.checkpoints
        known = placeholders.config_values(resolved.plain_config()) | {"run_name": run.name, "run_dir": str(run.dir)}
        literal = {name: glob.escape(text) for name, text in known.items()}
        self._pattern = placeholders.expand(pattern, literal) if pattern and run.command else None
        self._report = report
        self._warn = warn
        self._looking = threading.Lock()
        self._closed = threading.Event()
        self.markers: dict[int, str] = {}
        if self._pattern is not None:
            self._look_for_changes()
            threading.Thread(target=self._keep_looking, name="grug-watcher", daemon=True).start()

    def look(self, report: Report) -> None:
        """Look now. The report is made under the lock, so that an older listing never follows a newer one."""
        with self._looking:
            self.markers = {} if self._pattern is None else find_markers(self._pattern)
            report(self.markers)

    def close(self) -> None:
        self._closed.set()

    def _keep_looking(self) -> None:
        while not self._closed.wait(_REMOTE_SECONDS if "://" in str(self._pattern) else _LOCAL_SECONDS):
            self._look_for_changes()

    def _look_for_changes(self) -> None:
        before = self.markers
        try:
            self.look(lambda markers: None if markers == before else self._report(markers))
        except StorageError as error:
            self._warn(f"watch.checkpoints: {error}")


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
