"""The checkpoints of someone else's trainer, known by their commit markers. grug only ever looks at them."""

import glob
import threading
from collections.abc import Callable
from contextlib import suppress

from grug.checkpoint.markers import MarkerGlob
from grug.config.env import placeholders
from grug.config.resolved import Resolved
from grug.errors import StorageError
from grug.rundir.stored_config import storage_env
from grug.storage.retry import PATIENCE_SECONDS, Policy

_LOCAL_SECONDS, _REMOTE_SECONDS = 0.5, 10.0

Report = Callable[[dict[int, str]], None]


class CheckpointWatcher:
    """Keeps looking for the markers that `watch.checkpoints` names, and reports them whenever they change.

    A look that fails reports nothing, so through an outage the markers stay as they were last seen.
    """

    def __init__(self, resolved: Resolved, report: Report, warn: Callable[[str], None]) -> None:
        run, pattern = resolved.config.run, resolved.config.watch.checkpoints
        known = placeholders.config_values(resolved.plain_config()) | {"run_name": run.name, "run_dir": str(run.dir)}
        literal = {name: glob.escape(text) for name, text in known.items()}
        self._glob = None
        self._patience = resolved.config.faults.start_timeout
        self._report = report
        self._warn = warn
        self._has_warned = False
        self._looking = threading.Lock()
        self._closed = threading.Event()
        self.markers: dict[int, str] = {}
        if pattern and run.command:
            self._glob = MarkerGlob(placeholders.expand(pattern, literal), storage_env(resolved))
            # Without this first listing, a trainer that starts over would not be caught.
            self._look_for_changes(self._patience)
            pause = _REMOTE_SECONDS if self._glob.is_remote else _LOCAL_SECONDS
            threading.Thread(target=self._keep_looking, args=(pause,), name="grug-watcher", daemon=True).start()

    def look(self, report: Report) -> None:
        """Look now, and wait out an outage for as long as `faults.start_timeout`."""
        self._look(report, self._patience)

    def close(self) -> None:
        self._closed.set()

    def _look(self, report: Report, seconds: float) -> None:
        def once(_: object) -> None:
            # The report is made under the lock, so that an older listing never follows a newer one.
            with self._looking:
                markers = self._glob.find() if self._glob else {}
                self.markers, self._has_warned = markers, False
                report(markers)

        Policy(seconds, self._retrying).run(once)

    def _retrying(self, error: StorageError) -> None:
        if self._closed.is_set():
            raise error
        self._warn_once(f"waiting for the storage of watch.checkpoints: {error}")

    def _warn_once(self, message: str) -> None:
        """Once for each outage."""
        if not (self._has_warned or self._closed.is_set()):
            self._has_warned = True
            self._warn(message)

    def _keep_looking(self, pause: float) -> None:
        while not self._closed.wait(pause):
            # A look needs threads, which Python refuses while it exits or has too many.
            with suppress(RuntimeError):
                self._look_for_changes(PATIENCE_SECONDS)

    def _look_for_changes(self, seconds: float) -> None:
        before = self.markers
        try:
            self._look(lambda markers: None if markers == before else self._report(markers), seconds)
        except StorageError as error:
            self._warn_once(f"watch.checkpoints: {error}")
