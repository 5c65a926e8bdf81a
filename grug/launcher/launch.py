"""Owns a run from `grug run` to its verdict."""

import os
import queue
import time
from contextlib import ExitStack
from typing import Any

from grug.backends.base import open_backend
from grug.backends.ray.packaging import git_state
from grug.config.live import with_live
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.errors import LaunchError, StorageError
from grug.hostmem.forecast import forecast
from grug.launcher import lineage, preflight
from grug.launcher.attempts import Attempts, RunResult
from grug.launcher.console import Display
from grug.launcher.gang.context import Context
from grug.launcher.lookout import Lookout
from grug.launcher.metrics import Export, require_packages
from grug.launcher.settings import Settings, still_set
from grug.launcher.shelf import Shelf
from grug.launcher.stop import Stop
from grug.planning.unused import total_steps
from grug.protocol import Envelope
from grug.rundir.directory import RunDirectory
from grug.rundir.lease import Lease
from grug.rundir.recorder import Recorder
from grug.rundir.requests import Mailbox, Request
from grug.rundir.stored_config import open_directory
from grug.text import count


def run(config: Resolved | LaunchConfig) -> RunResult:
    """Run here, or continue the run in `run.dir`. Raises ConfigError, LaunchError or RunFailed."""
    return launch(preflight.ready_to_run(config), {"cwd": os.getcwd(), "git": git_state()})


def launch(resolved: Resolved, origin: dict[str, Any]) -> RunResult:
    """`origin` says where the run was typed, and is stored with the launch."""
    require_packages(resolved)
    settings = resolved.config
    directory = open_directory(resolved)
    display = Display(total_steps(resolved))
    with ExitStack() as stack:
        stack.callback(display.close)
        stop = Stop(settings)
        try:
            if directory.identity() is None:
                # A run.init_from that names nothing leaves no directory behind.
                lineage.find_source(resolved)
            run_id = directory.establish(settings.run.name)
            ownership = Lease(directory, display.say)
            stack.callback(ownership.release)
            shelf = Shelf(directory, run_id, ownership, display.warn)
            skipped = set(directory.skips())
            if kept := still_set(directory, resolved):
                resolved = with_live(resolved, kept)
                display.say(f"kept from `grug set`: {' '.join(f'{key}={text}' for key, text in kept.items())}")
            source = _inherit(resolved, directory, shelf, display)
            record = {"resolved": resolved.to_json(), "host_memory": forecast(resolved.config, resolved.mesh).to_json()}
            directory.write_launch(ownership.number, {**record, "started": time.time(), **origin})
        except StorageError as error:
            raise LaunchError(f"run.dir cannot be used: {error}") from None
        lookout = Lookout(resolved, display.warn)
        stack.callback(lookout.close)
        stack.enter_context(stop.on_signals())
        recorder = Recorder(directory, ownership, display.warn)
        stack.callback(recorder.close)
        export = Export(resolved, run_id, display.warn)
        stack.callback(export.close)
        cluster = settings.cluster
        display.say(
            f"{settings.run.name}: {count(cluster.world_size, 'worker')} on "
            f"{count(cluster.nodes, f'{cluster.accelerator} node')} ({cluster.backend}), in {directory.url}"
        )
        inbox: queue.SimpleQueue[Envelope] = queue.SimpleQueue()
        backend = open_backend(resolved, inbox.put)
        stack.callback(backend.close)
        requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        mailbox = Mailbox(directory, ownership.number, requests.put)
        stack.callback(mailbox.close)
        live = Settings(resolved, directory, ownership)
        parts = (recorder, export, shelf, lookout, display, backend, mailbox, requests, source, stop, skipped, inbox)
        return Attempts(Context(live, run_id, directory, ownership, *parts)).run()


def _inherit(resolved: Resolved, directory: RunDirectory, shelf: Shelf, display: Display) -> lineage.Source | None:
    """Check this launch against the weights that it will start from, and say what it changes."""
    if shelf.newest is not None:
        lineage.require_same_model(directory, shelf.newest, resolved, "Undo them, or choose another run.dir.")
    if changes := lineage.changes_since_last_launch(directory, resolved):
        display.say("\n  ".join(["changed since the last launch:", *map(str, changes)]))
    return None if shelf.has_any else lineage.find_source(resolved)
