"""Keeps looking for the commit markers that `watch.checkpoints` names."""

import glob
import threading
from collections.abc import Callable

from grug.checkpoint.watcher import find_markers
from grug.config.env import placeholders
from grug.config.resolved import Resolved
from grug.errors import StorageError

_LOCAL_SECONDS, _REMOTE_SECONDS = 0.5, 10.0


class Lookout:
    def __init__(self, resolved: Resolved, warn: Callable[[str], None]) -> None:
        run, pattern = resolved.config.run, resolved.config.watch.checkpoints
        known = placeholders.config_values(resolved.plain_config()) | {"run_name": run.name, "run_dir": str(run.dir)}
        literal = {name: glob.escape(text) for name, text in known.items()}
        self._pattern = placeholders.expand(pattern, literal) if pattern and run.command else None
        self._warn = warn
        self._looking = threading.Lock()
        self._closed = threading.Event()
        self.markers: dict[int, str] = {}
        self.highest: int | None = None
        """The highest step that this launch has ever seen a marker of."""
        if self._pattern is not None:
            self.look()
            threading.Thread(target=self._keep_looking, name="grug-lookout", daemon=True).start()

    @property
    def newest(self) -> int | None:
        return max(self.markers, default=None)

    def look(self) -> None:
        if self._pattern is None:
            return
        with self._looking:
            try:
                self.markers = find_markers(self._pattern)
            except StorageError as error:
                self._warn(f"watch.checkpoints: {error}")
            if self.newest is not None:
                self.highest = max(self.newest, self.highest or 0)

    def close(self) -> None:
        self._closed.set()

    def _keep_looking(self) -> None:
        while not self._closed.wait(_REMOTE_SECONDS if "://" in str(self._pattern) else _LOCAL_SECONDS):
            self.look()
