"""Owns a run from `grug run` to its verdict: takes the run directory, builds the runner, and releases everything."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from grug.backends.base import open_backend
from grug.backends.ray.packaging import git_state
from grug.backends.slurm.allocation import AllocationRay, on_allocation, wants_allocation
from grug.backends.slurm.records import refuse_if_queued
from grug.checkpoint import manager
from grug.checkpoint.catalog import Catalog
from grug.checkpoint.watcher import CheckpointWatcher
from grug.config.live import with_live
from grug.config.loading import load
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.controller.events import Event, MarkersFound
from grug.controller.state import InitSource, Launch, PlannedFault, State
from grug.errors import EXIT_FINISHED, EXIT_STOPPED, LaunchError, StorageError
from grug.hostmem.forecast import forecast
from grug.launcher import inheritance, lineage, preflight
from grug.launcher.alerting import Alerter
from grug.launcher.console import Console
from grug.launcher.init_source import find_source
from grug.launcher.metrics import MetricsExporter, require_packages
from grug.launcher.output import print_unless_stalled
from grug.launcher.prometheus import PrometheusServer
from grug.launcher.requests import request_event
from grug.launcher.runner import BackendThread, Inbox, Runner, route
from grug.launcher.settings import still_set
from grug.launcher.signals import signals_as_events
from grug.launcher.storage import StorageEffects
from grug.planning.plan import without_launching_shell
from grug.planning.sizes import usable_sizes
from grug.planning.unused import total_steps, unused_settings, unused_warning
from grug.rundir.directory import RunDirectory
from grug.rundir.forks import skipped_by_choice
from grug.rundir.lease import Lease
from grug.rundir.recorder import Recorder
from grug.rundir.requests import Mailbox
from grug.rundir.stored_config import open_directory
from grug.text import count

_LAST_WRITES_SECONDS = 30.0
# The run's last launcher may still wait for Prometheus, and needs a moment to see that it is replaced.
_PORT_HANDOVER_SECONDS = 3.0


@dataclass(frozen=True)
class RunResult:
    state: str
    """`finished` or `stopped`."""
    step: int
    run_dir: str

    @property
    def exit_code(self) -> int:
        return EXIT_FINISHED if self.state == "finished" else EXIT_STOPPED


def run(config: Resolved | LaunchConfig) -> RunResult:
    """Run here, or continue the run in `run.dir`. Raises ConfigError, LaunchError or RunFailed."""
    return _run_here(config if isinstance(config, Resolved) else load(config), (), is_trial=False)


def run_trial(resolved: Resolved, faults: Sequence[PlannedFault] = ()) -> RunResult:
    """One of a drill's or a soak's runs. It pages nobody, and leaves Prometheus's port to the real run."""
    return _run_here(load(resolved, ["export.prometheus_port=null"]), faults, is_trial=True)


def _run_here(resolved: Resolved, faults: Sequence[PlannedFault], *, is_trial: bool) -> RunResult:
    origin = {"cwd": os.getcwd(), "git": git_state()}
    in_allocation, resolved = wants_allocation(resolved.config.cluster), ready_to_run_here(resolved)
    with Alerter(resolved, is_muted=is_trial) as alerter:
        alerter.open(is_strict=True)
        with alerter.telling_of(Exception):
            if not in_allocation:
                return launch(resolved, origin, alerter, faults)
            with AllocationRay(resolved, partial(print_unless_stalled, stream=sys.stderr)) as ray:
                ray.start()
                return launch(resolved, origin, alerter, faults, driver_env=ray.driver_env)


def ready_to_run_here(resolved: Resolved) -> Resolved:
    return preflight.ready_to_run(on_allocation(resolved) if wants_allocation(resolved.config.cluster) else resolved)


def launch(
    resolved: Resolved,
    origin: dict[str, Any],
    alerter: Alerter,
    faults: Sequence[PlannedFault] = (),
    *,
    is_attended: bool = True,
    earlier_seconds: float = 0.0,
    driver_env: Mapping[str, str] | None = None,
) -> RunResult:
    """`origin` says where the run was typed, and is stored with the launch. `faults` are a drill's.

    `earlier_seconds` of run.time_limit have passed already, under launchers that died. `driver_env` leads to a Ray
    that was started for this launch. Unless it `is_attended`, nobody would see an error about Prometheus's port.
    """
    require_packages(resolved)
    launched_at, directory = time.monotonic(), open_directory(resolved)
    with ExitStack() as signals, ExitStack() as stack:
        console = Console(total_steps(resolved))
        stack.callback(console.close)
        stack.enter_context(alerter.warning_through(console.warn))
        lease: Lease
        prometheus = PrometheusServer(resolved)
        stack.callback(prometheus.close)
        # That comes after the nodes and the lease are given back.
        stack.callback(prometheus.await_last_scrapes, console.say, lambda: directory.newest_owner() > lease.number)
        last_writes, last_resort = ExitStack(), stack.enter_context(ExitStack())
        stack.callback(_wait_for_last_writes, last_writes.close, console)
        try:
            if directory.identity() is None:
                # A run.init_from that names nothing, or a taken port, leaves no directory behind.
                find_source(resolved)
                if is_attended:
                    with alerter.refusing():
                        prometheus.listen()
            elif "job" not in origin:
                with alerter.refusing():
                    refuse_if_queued(directory)
            # Storage has answered, so from here on a failed request is an outage and not a wrong address.
            patient = directory.patient(resolved.config.faults.start_timeout, console.warn)
            run_id = patient.establish(resolved.config.run.name)
            with alerter.refusing():
                lease = Lease(directory, console.say, patient)
                last_writes.callback(lease.release)
                if is_attended:
                    prometheus.listen(_PORT_HANDOVER_SECONDS)
                else:
                    prometheus.listen_when_possible(console.warn)
            state = _begin_launch(resolved, origin, patient, run_id, lease, console, launched_at)
        except StorageError as error:
            raise LaunchError(f"run.dir cannot be used: {error}") from None
        state.planned_faults.extend(faults)
        state.launched_at -= earlier_seconds
        state.alerts.is_on = alerter.is_on
        resolved, cluster, inbox = state.resolved, state.config.cluster, Inbox()
        watcher = CheckpointWatcher(resolved, lambda markers: inbox.put(MarkersFound(markers)), console.warn)
        stack.callback(watcher.close)
        state.set_markers(watcher.markers)
        signals.enter_context(signals_as_events(partial(_signalled, inbox, prometheus)))
        recorder = Recorder(directory, lease, console.warn)
        last_writes.callback(recorder.close)
        last_resort.callback(recorder.rescue_output)
        metrics = MetricsExporter(resolved, run_id, console.warn)
        stack.callback(metrics.close)
        console.say(
            f"{state.config.run.name}: {count(cluster.world_size, 'worker')} on "
            f"{count(cluster.nodes, f'{cluster.accelerator} node')} ({cluster.backend}), in {directory.url}"
        )
        backend = BackendThread(open_backend(resolved, partial(route, inbox, recorder), driver_env or {}), inbox)
        stack.callback(backend.close)
        mailbox = Mailbox(directory, lease.number, lambda request: inbox.put(request_event(request)))
        last_writes.callback(mailbox.close)
        storage = StorageEffects(directory, run_id, lease, recorder, watcher)

        finish = Runner(
            state, inbox, backend, storage, lease, recorder, metrics, mailbox, console, alerter, prometheus
        ).run()

        console.end_progress()
        if not isinstance(finish.result, str):
            raise finish.result
        console.say(finish.result)
        return RunResult(finish.state, finish.step, directory.url)


def _signalled(inbox: Inbox, prometheus: PrometheusServer, event: Event) -> None:
    inbox.put(event)
    prometheus.hurry()


def _begin_launch(
    resolved: Resolved,
    origin: dict[str, Any],
    directory: RunDirectory,
    run_id: str,
    lease: Lease,
    console: Console,
    now: float,
) -> State:
    """Read what earlier launches have left, store this one, and give the controller's first state."""
    status = directory.status() or {}
    catalog = Catalog(manager.list_checkpoints(directory, run_id, status.get("committed", [])))
    manager.copy_records(directory, catalog)
    if kept := still_set(directory, resolved):
        resolved = with_live(resolved, kept, is_inherited=True)
        console.say(f"kept from `grug set`: {' '.join(f'{key}={text}' for key, text in kept.items())}")
    source = _check_lineage(resolved, directory, catalog, console)
    record = {"resolved": resolved.to_json(), "host_memory": forecast(resolved.config, resolved.mesh).to_json()}
    lines = directory.lines()
    budget = inheritance.lost_budget(directory, status, lines)
    evidence = lines.rollbacks[-1].evidence if lines.rollbacks else None
    is_replay = evidence is not None and lineage.repeats_last_launch(directory, status, resolved)
    directory.write_launch(lease.number, {**record, "started": time.time(), "restart_budget": budget, **origin})
    unused = unused_settings(resolved)
    facts = Launch(
        run_id,
        directory.url,
        number=lease.number,
        earlier_attempts=max(directory.attempts(), default=0),
        total_steps=total_steps(resolved),
        source=source,
        node_env=without_launching_shell(os.environ, resolved) if resolved.config.cluster.on_this_machine else None,
        unused_warning=unused_warning(unused) if unused else None,
        epoch=time.time() - time.monotonic(),
        smaller_sizes=tuple(usable_sizes(resolved)[1:]),
        line=lines.current,
        evidence=evidence,
        is_replay=is_replay,
        data=lineage.data_digest(resolved),
        skipped_by_choice=frozenset(skipped_by_choice(directory, lines)),
    )
    return State(
        facts,
        resolved,
        now,
        checkpoints=catalog,
        skipped=directory.skips(),
        bad_nodes=inheritance.bad_nodes(directory, console.warn),
        lost_budget=budget,
        ledger=inheritance.ledger(directory, status, resolved, lines),
    )


def _check_lineage(
    resolved: Resolved, directory: RunDirectory, catalog: Catalog, console: Console
) -> InitSource | None:
    """Check this launch against the weights that it will start from, and say what it changes."""
    if catalog.newest is not None:
        lineage.require_same_model(directory, catalog.newest, resolved, "Undo them, or choose another run.dir.")
    if changes := lineage.changes_since_last_launch(directory, resolved):
        console.say("\n  ".join(["changed since the last launch:", *map(str, changes)]))
    return None if catalog.has_any else find_source(resolved, console.warn)


def _wait_for_last_writes(write: Callable[[], None], console: Console) -> None:
    """The last answers, records and status, and the release of the lease. A dead mount must not keep the process."""
    thread = threading.Thread(target=write, name="grug-last-writes", daemon=True)
    thread.start()
    thread.join(_LAST_WRITES_SECONDS)
    if thread.is_alive():
        console.warn(
            f"storage did not take the run's last status in {_LAST_WRITES_SECONDS:g} s, so it may show as lost."
        )
