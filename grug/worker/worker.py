"""`grug.Worker`: the gang, the mesh, the steps and the checkpoints, for any training loop."""

import gc
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Literal, NoReturn, Self, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh

from grug.checkpoint.arrays.manifest import ResumeInfo
from grug.checkpoint.cadence import is_due, passes_multiple, steps_until_due
from grug.config.parsing.encoding import plain
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig, recovery_of
from grug.config.serialization import with_section
from grug.config.units import Duration
from grug.errors import EXIT_STOPPED, ConfigError, NonFinite, RunFailed
from grug.protocol import Cadence, CadenceSettings, FaultsSet, Leaving, Notice, Ready, SetFaults, StepDone
from grug.worker import restoring, runtime
from grug.worker.abort import abort
from grug.worker.activity import Activity
from grug.worker.config import worker_config
from grug.worker.initial_state import InitialState
from grug.worker.link import Link
from grug.worker.profiling import Profiler
from grug.worker.saving import Saver
from grug.worker.snapshots import Snapshotter
from grug.worker.step_barrier import StepBarrier
from grug.worker.tracks import Track, Tracks
from grug.worker.waits import Waits
from grug.worker.weak_state import WeakState

State = TypeVar("State")


class Worker:
    """One rank of a run. Get it from `Worker.start()`, and use it in a `with` block."""

    rank: int
    world_size: int
    mesh: Mesh
    config: LaunchConfig
    last_step: int
    """`run.steps`, or the step before any skipped ones at the end."""

    def __init__(self, link: Link, mesh: Mesh | Callable[[], Mesh] | None, schema: type[LaunchConfig] | None) -> None:
        self._link = link
        self.config = worker_config(link.spec.resolved, schema)
        self.rank = int(os.environ["GRUG_RANK"])
        self.world_size = self.config.cluster.world_size
        self._activity = Activity(link)
        link.survive_sigterm()
        runtime.join_gang(self.config.cluster, self.rank)
        if mesh is None:
            mesh = runtime.build_mesh(
                Resolved.from_json(link.spec.resolved).mesh, jax.devices(), self.config.cluster.slices
            )
        self.mesh = mesh if isinstance(mesh, Mesh) else mesh()
        self._snapshotter = Snapshotter(link, self.rank, self.world_size)
        self._snapshot_every = recovery_of(self.config).snapshot_every_steps
        self._saver = Saver(link, self.config, self.rank, self._snapshotter)
        self._changing_config = threading.Lock()
        link.on(SetFaults, self._change_faults)
        self._barrier = StepBarrier(link)
        self._profiler = Profiler(link, self.rank, self._activity)
        self._tracks = Tracks(link)
        self._waits = Waits(self.world_size)
        self._initial: InitialState | None = None
        self._weak_state: WeakState | None = None
        self._collector_was_on = gc.isenabled()
        if self.config.run.gc_every_steps is not None:
            # Imported modules are most of the heap and never garbage. Leaving them out makes a collection short.
            gc.freeze()
            os.register_at_fork(after_in_child=self._collect_in_child)
        self._skipped = frozenset(link.spec.skipped)
        self.last_step = next((s for s in range(self.config.run.steps, 0, -1) if s not in self._skipped), 0)
        self._restored = self._is_resumed = self._stopped = False
        self._finished_step = 0
        self._current_step: int | None = None
        self._step_began = 0.0
        self._step_ended: float | None = None

    @classmethod
    def start(cls, *, mesh: Mesh | Callable[[], Mesh] | None = None, schema: type[LaunchConfig] | None = None) -> Self:
        """Join the gang. Call it before anything that uses a device. With `recovery.standby`, it may wait for hours.

        `mesh` replaces the config's. It may be a function, which is called once the gang's devices are known.
        `schema` is the class of `worker.config`, by default the one that the run was launched with.
        """
        link = Link(runtime.has_started())
        try:
            return cls(link, mesh, schema)
        except BaseException as error:
            abort(link, error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._link.is_inherited:
            # A child that was forked inside the block is not this rank.
            return
        if error is not None and not (isinstance(error, SystemExit) and (self._stopped or not error.code)):
            self._abort(error)
        self._profiler.end_loop(self._finished_step)
        try:
            self._save_if_left_early()
            self._saver.wait()
            self._snapshotter.wait_until_checked()
            self._profiler.wait()
        except BaseException as failure:
            self._abort(failure)
        self._waits.close()
        gc.unfreeze()
        if self._collector_was_on:
            gc.enable()
        self._link.send(Leaving(self._finished_step))
        self._link.stop_surviving_sigterm()
        runtime.leave_gang_at_exit()

    def _collect_in_child(self) -> None:
        """A forked child takes no steps, so nothing would ever collect its garbage."""
        if self._collector_was_on and not gc.isenabled():
            # The rank's own garbage may hold device buffers, which a child must not free.
            gc.freeze()
            gc.enable()

    def track(
        self,
        name: str,
        get_state: Callable[[], Any],
        set_state: Callable[[Any], object],
        *,
        skip: Callable[[], object] | None = None,
    ) -> None:
        """Save this rank's own `get_state()` with each checkpoint, and on a resume give it to `set_state`.

        `skip` is called in place of each step that `faults.on_oom=skip` leaves out, to pass over its batch.
        """
        self._tracks.add(str(name), Track(get_state, set_state, skip))

    def restore_or_init(
        self, init_state: Callable[[], State], like: Any = None, missing: Literal["error", "init"] = "error"
    ) -> State:
        """The state of the newest sound snapshot or checkpoint or, in a new run, `init_state()`.

        On a resume `init_state` is traced, for the shapes and shardings to restore into, or called if it cannot be.
        `like` gives those instead, as the same tree of `jax.ShapeDtypeStruct`.
        With `missing="init"`, leaves that the checkpoint lacks come from `init_state`, and those that only it has are
        dropped. Each is named.
        """
        if missing not in ("error", "init"):
            raise ConfigError(f'worker.restore_or_init(missing={missing!r}): use "error" or "init".')
        if self._restored:
            raise RunFailed("call worker.restore_or_init() once, before worker.steps(), with all state in one pytree.")
        self._restored = True
        restored = restoring.restore(self._link, init_state, like, missing == "init", self.mesh, self.config, self.rank)
        self._finished_step, self._initial = restored.step, restored.initial
        self._snapshotter.kept, self._is_resumed = restored.snapshot, restored.is_resumed
        self._barrier.start_from(restored.step)
        self._link.send(Ready())
        if restored.tracked is not None:
            self._tracks.restore(restored.tracked)
        return restored.state

    def steps(self) -> Iterator[int]:
        """The steps left, from the one after the restored step to `run.steps`."""
        if not self._restored:
            if self._link.spec.has_checkpoint:
                raise ConfigError(
                    f"this run has checkpoints, and would start again from step {self.config.run.init_step + 1}. "
                    "Call worker.restore_or_init() before worker.steps(), or choose another run.dir."
                )
            self.restore_or_init(lambda: None)
            self._initial = None
        if self.config.run.gc_every_steps is not None:
            gc.disable()
        for step in range(self._finished_step + 1, self.config.run.steps + 1):
            if step in self._skipped:
                self._tracks.skip()
                continue
            self._profiler.begin_step(step)
            self._current_step, self._step_began = step, time.monotonic()
            yield step
            if self._finished_step != step:
                raise RunFailed(
                    f"step {step} ended without worker.finish_step(). Every rank must finish every step: "
                    "let errors through, and use faults.on_oom=skip to drop a batch on all ranks."
                )
            self._profiler.end_step(step)
        self._profiler.end_loop(self._finished_step)

    def finish_step(self, state: Any, **metrics: Any) -> None:
        """Wait for the step's metrics, report them, and save `state` if a save is due.

        A metric is a number or a short vector. The console knows `loss`, `eval_loss`, `tokens`, `mfu` and `dropped`.
        When the gang is to stop, this saves and raises SystemExit.
        """
        if self._link.is_inherited:
            raise RunFailed("call worker.finish_step() in the process that called Worker.start(), not in a fork of it.")
        if self._current_step is None:
            raise RunFailed("call worker.finish_step() once in each step of `for step in worker.steps()`.")
        try:
            stop = self._finish(self._current_step, state, metrics)
        except Exception as error:
            # The step's own errors surface here. A caller that caught one would leave the other ranks waiting.
            self._abort(error)
        if stop:
            self._stopped = True
            raise SystemExit(EXIT_STOPPED)

    def _finish(self, step: int, state: Any, metrics: dict[str, Any]) -> bool:
        """Returns whether the gang stops here."""
        entered, waited = time.monotonic(), self._waits.seconds
        values = {name: _to_plain(name, value) for name, value in metrics.items() if value is not None}
        if not any(isinstance(value, jax.Array) for value in metrics.values()):
            jax.block_until_ready(state)
        if self.config.faults.on_non_finite != "continue" and not _is_finite(values.get("loss", 0)):
            raise NonFinite(f"the loss is {values['loss']}.")
        began, now = self._step_began, time.monotonic()
        self._tracks.check()
        if self._weak_state is None:
            self._check_first_step(state)
        previous, self._finished_step, self._current_step = self._finished_step, step, None
        gap, self._step_ended = began - (self._step_ended or began), now
        self._link.send(StepDone(step, now - began, values if self.rank == 0 else {}, gap, waited + now - entered))
        self._waits.step_ended(now)
        requests = self._barrier.pass_step(step)
        for request in requests:
            if request.cadence is not None:
                self._change_cadence(request.cadence)
        policy = self.config.checkpoint
        at_end = step == self.last_step and policy.at_end
        if any(request.save for request in requests) or at_end or is_due(previous, step, policy):
            self._save(step, state)
        elif self._snapshot_every and step < self.last_step:
            self._snapshot_if_due(previous, step, state)
        # A save that is made from a snapshot needs no buffers.
        until_save = math.inf if self._snapshot_every else self._seconds_until_save(step, now - began)
        self._saver.expect(until_save, now - began)
        self._weak_state = WeakState(state)
        if (every := self.config.run.gc_every_steps) and step % every == 0:
            gc.collect()
        return step < self.last_step and any(request.then_stop for request in requests)

    def _change_config(self, section: str, settings: Mapping[str, Any]) -> None:
        with self._changing_config:
            self.config = with_section(self.config, section, settings)

    def _change_faults(self, change: SetFaults) -> None:
        """In the link's thread, so that it needs no step."""
        self._change_config("faults", change.faults)
        self._link.deadlines.change(change.faults)
        self._link.send(FaultsSet(change.key))

    def _change_cadence(self, cadence: CadenceSettings) -> None:
        self._change_config("checkpoint", cadence)
        in_effect = {key: plain(value) for key, value in vars(self.config.checkpoint).items() if key in cadence}
        if "snapshot_every_steps" in cadence:
            self._change_config("recovery", cadence)
            in_effect["snapshot_every_steps"] = self._snapshot_every = cadence["snapshot_every_steps"]
            if self._snapshot_every is None:
                self._snapshotter.release()
        self._link.send(Cadence(cast(CadenceSettings, in_effect)))

    def _snapshot_if_due(self, previous: int, step: int, state: Any) -> None:
        due, is_first = passes_multiple(previous, step, self._snapshot_every), self._weak_state is None
        # A loop that restores nothing has no use for a snapshot.
        if (due or is_first) and (resume := self._resume_info(state)):
            if due:
                self._snapshotter.take(step, state, self._tracks.encode(), resume)
            else:
                self._snapshotter.prepare(state, resume)

    def _check_first_step(self, state: Any) -> None:
        """Find what could not be saved or restored now, and not hours later at the first save or restart."""
        self._saver.check(state, self._resume_info(state))
        if self._initial is not None:
            self._initial.require_fit(state)
            # A resumed state has been through this search, and a restart should not wait for another.
            if not self._is_resumed:
                self._initial.require_finite(state)
        elif jax.tree.leaves(state):
            self._warn("this loop cannot be resumed or restarted. Get its state from worker.restore_or_init().")

    def _resume_info(self, state: Any) -> ResumeInfo | None:
        return self._initial.resume_info(state, self._warn) if self._initial else None

    def _warn(self, warning: str) -> None:
        if self.rank == 0:
            self._link.send(Notice(warning))

    def _seconds_until_save(self, step: int, step_seconds: float) -> float:
        """An estimate. It only decides when the save's buffers are prepared, so ranks may differ."""
        policy = self.config.checkpoint
        by_steps = (steps_until_due(step, policy, self.last_step) or math.inf) * step_seconds
        return min(by_steps, self._saver.last_began + (policy.every_time or math.inf) - time.monotonic())

    def phase(self, name: str, *, timeout: str | float) -> AbstractContextManager[None]:
        """A block, such as an evaluation, that has `timeout` (`1h`, or seconds) in place of the step deadline."""
        try:
            seconds = Duration.parse(timeout) if isinstance(timeout, str) else float(timeout)
            if not 0 < seconds < float("inf"):
                raise ValueError("must be above 0")
        except (ValueError, TypeError) as error:
            raise ConfigError(f"worker.phase({name!r}): timeout={timeout!r} {error}.") from None
        return self._activity.phase(str(name), seconds)

    def wait_for_save(self) -> None:
        """Return once the save under way has ended. From then on, it holds no buffer but those of snapshots."""
        self._saver.wait()

    def _save(self, step: int, state: Any) -> None:
        extra, resume = self._tracks.encode(), self._resume_info(state)
        self._saver.save(step, state, extra, resume, snapshot=self._snapshot_every is not None)

    def _abort(self, error: BaseException) -> NoReturn:
        abort(self._link, error, self._current_step, self._saver.wait_quietly)

    def _save_if_left_early(self) -> None:
        """Save the last finished step of a loop that ended with `break`, if its state is still intact."""
        if (
            self._weak_state is None
            or self._saver.last_step == self._finished_step
            or not self.config.checkpoint.at_end
        ):
            return
        intact, state = self._weak_state.state()
        # A loop left inside a later step may have moved its loaders on, or changed its arrays in place.
        if intact and self._current_step is None:
            self._save(self._finished_step, state)
        else:
            self._link.send(Notice(f"step {self._finished_step} is not saved: the loop went on to change its state."))


def _is_finite(value: Any) -> bool:
    return all(map(_is_finite, value)) if isinstance(value, list) else math.isfinite(value)


def _to_plain(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array) and not (value.is_fully_replicated or value.is_fully_addressable):
        raise RunFailed(f"worker.finish_step({name}=...) is sharded across processes. Reduce it inside the step.")
    array = np.asarray(value)
    if array.dtype.kind in "OUSc":
        raise RunFailed(f"worker.finish_step({name}=...) must be a number or a vector, not {type(value).__name__}.")
    return (array if array.dtype.kind in "biuf" else array.astype(float)).tolist()
