"""Hands a run's events to the process that sends them to TensorBoard and Weights & Biases.

That process may be slow, stuck or dead without any effect on the run.
"""

import importlib.util
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

from grug.config.env.passwords import mask_passwords
from grug.config.resolved import Resolved
from grug.errors import ConfigError
from grug.process.scratch import make_scratch
from grug.process.sidecar import Sidecar
from grug.rundir.stored_config import storage_env

_MOST_UNSENT = 100_000
_LAST_FLUSH_SECONDS = 60


def require_packages(resolved: Resolved) -> None:
    export = resolved.config.export
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(export, key) and importlib.util.find_spec(package) is None:
            raise ConfigError(
                f"export.{key} needs {package} where the launcher runs: pip install 'grug-launch[{package}]'"
            )


class MetricsExporter:
    """Does nothing unless the config names somewhere to export to."""

    def __init__(self, resolved: Resolved, run_id: str, warn: Callable[[str], None]) -> None:
        config = resolved.config
        self._sidecar: Sidecar | None = None
        self._warn = warn
        self._events: queue.Queue[dict[str, Any] | None] = queue.Queue()
        if not (config.export.tensorboard or config.export.wandb_project):
            return
        # The rest of the workers' environment, such as a preload, is not meant for this node.
        given = {**config.env, **resolved.secrets}
        env = {name: text for name, text in given.items() if text and name.startswith("WANDB_")}
        self._sidecar = Sidecar("grug.report.export", storage_env(resolved) | env, make_scratch())
        self._channel = self._sidecar.channel
        self._events.put({"config": mask_passwords(resolved.plain_config()), "run_id": run_id})
        self._listener = threading.Thread(target=self._listen, name="grug-export", daemon=True)
        self._listener.start()
        threading.Thread(target=self._keep_sending, name="grug-export", daemon=True).start()

    def record(self, kind: str, fields: Mapping[str, Any]) -> None:
        if self._sidecar is not None and self._events.qsize() < _MOST_UNSENT:
            self._events.put({"event": kind, **fields})

    def close(self) -> None:
        if self._sidecar is None:
            return
        self._events.put(None)
        try:
            self._listener.join(_LAST_FLUSH_SECONDS)
            if self._listener.is_alive():
                self._warn(f"the export of metrics did not end in {_LAST_FLUSH_SECONDS} s. `grug report` has them all.")
        finally:
            self._sidecar.kill()
            self._listener.join()
            self._channel.close()

    def _keep_sending(self) -> None:
        while (event := self._events.get()) is not None:
            self._channel.send(event)
        self._channel.send(None)

    def _listen(self) -> None:
        for warning in self._channel:
            if warning is None:
                return
            self._warn(warning)
        self._warn("the process that exports metrics has ended. The run goes on, and `grug report` has them all.")
