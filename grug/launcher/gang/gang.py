"""What the launcher has heard from the ranks of one attempt, and its answers to them."""

import signal
import time
from dataclasses import replace
from typing import Any

from grug import protocol as said
from grug.errors import RunFailed, StorageError
from grug.launcher.gang import verdict
from grug.launcher.gang.context import Context
from grug.launcher.gang.gauge import Gauge
from grug.launcher.gang.rank import Rank, seat_ranks
from grug.launcher.gang.restores import Restores
from grug.launcher.gang.saves import Saves
from grug.launcher.gang.scheduler import Scheduler
from grug.launcher.gang.verdict import Failure
from grug.launcher.gang.watchdog import Watchdog

_DIED_OF_SIGTERM = (-signal.SIGTERM, 128 + signal.SIGTERM)


class Gang:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.ranks: list[Rank] = []
        self.restores = Restores(context)
        self.saves = Saves(context)
        self.scheduler = Scheduler(context, self.saves)
        self.watchdog = Watchdog(context.config.faults, time.monotonic())
        self.gauge = Gauge(context)
        self.marked_step = context.lookout.newest
        self.port = 0
        self.prepared: dict[int, said.Prepared] = {}
        self.started = False
        self.uses_worker = context.config.run.command is None
        self.ready: set[int] = set()
        self.gone: set[int] = set()
        self.stacks: dict[int, said.Stacks] = {}
        self.failures: list[Failure] = []
        self.preemption: str | None = None
        self.terminated = False
        """Its commands have been sent SIGTERM, so their exits are no failures."""
        self.backend_lost = False
        self.metrics: dict[str, Any] = {}
        self.step_seconds = 0.0
        self.seen_step: int | None = None
        self._failed: set[int] = set()
        self._proven: set[int] = set()

    @property
    def step(self) -> int | None:
        """The last step that rank 0 finished, once training has begun, or that any rank's output shows."""
        if self.seen_step is not None:
            return self.seen_step
        return self.ranks[0].step or self.restores.resumed_from or 0 if self.restores.done else None

    @property
    def all_gone(self) -> bool:
        return len(self.gone) == len(self.ranks)

    @property
    def running(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.rank not in self.gone]

    def hear(self, envelope: said.Envelope) -> None:
        if envelope.attempt not in (self._context.attempt, said.EVERY_ATTEMPT):
            return
        try:
            if envelope.rank == said.EVERY_RANK:
                self._hear_backend(envelope.message)
            elif self.ranks:
                self._hear_worker(self.ranks[envelope.rank], envelope.message)
        except (RunFailed, StorageError) as error:
            self.failures.append(Failure("error", str(error), final=isinstance(error, RunFailed)))

    def fail(self, rank: Rank, failure: Failure) -> None:
        # A rank's exit adds nothing to the error that it reported itself.
        if rank.rank not in self._failed:
            self._failed.add(rank.rank)
            step = failure.step
            if step is None and self.restores.done and not rank.left:
                step = self._context.step_after(max(rank.step, self.restores.resumed_from or 0))
            elif step is None and self.seen_step is not None:
                step = self.seen_step + 1
            self.failures.append(replace(failure, rank=rank.rank, host=rank.node_name, step=step))

    def _hear_backend(self, message: said.Message) -> None:
        match message:
            case said.Waiting(reason):
                self._context.display.say(reason)
            case said.Placed(nodes, warnings):
                self.ranks = seat_ranks(self._context.config.cluster, nodes)
                for warning in warnings:
                    self._context.display.warn(warning)
            case said.SaveEnded():
                self.saves.end(message)
                self.scheduler.save_ended(message)
            case said.Preempted(reason):
                self.preemption = self.preemption or reason
            case said.Failed(kind, text, final):
                self.failures.append(Failure(kind, text, final=final))
            case said.Lost(reason):
                self.backend_lost = True
                self.failures.append(Failure("killed" if self.ranks else "launch", reason))
                self.gone.update(range(len(self.ranks)))

    def _hear_worker(self, rank: Rank, message: said.Message) -> None:
        now = time.monotonic()
        match message:
            case said.StepDone(step, seconds, metrics, gap_seconds, waited_seconds):
                # The first step compiles.
                if rank.step:
                    rank.own_seconds.add(gap_seconds + seconds - waited_seconds)
                rank.step = step
                self.watchdog.progress(rank.rank, now)
                if rank.rank == 0:
                    self._record_step(step, seconds, metrics, gap_seconds)
            case said.StepSeen(step, seconds, metrics):
                rank.step = step
                if self.seen_step is None:
                    self.restores.resumed_from = self.marked_step
                    self._context.record("began", resumed_from=self.marked_step, first_step=step)
                if self.seen_step is None or step > self.seen_step:
                    self.seen_step = step
                    self.watchdog.gang_progress(now)
                    self._record_step(step, seconds, metrics)
            case said.Busy():
                self.watchdog.busy(rank.rank, message, now)
            case said.Join():
                rank.joined = self.uses_worker = True
            case said.WantCheckpoint():
                self.restores.hear(rank.rank, message)
            case said.Ready():
                self.ready.add(rank.rank)
            case said.Position(step):
                self.scheduler.hear(rank.rank, step)
            case said.SaveStarted(step):
                self.saves.start(rank.rank, step)
                self.scheduler.save_started(step)
            case said.Cadence(settings):
                rank.cadence |= settings
            case said.ShareSaved():
                rank.save_seconds.add(message.total_seconds - message.queued_seconds)
                self.saves.hear(rank.rank, message)
            case said.Leaving(step):
                rank.left = True
                self.ready.discard(rank.rank)
                self.watchdog.progress(rank.rank, now)
                self.scheduler.hear(rank.rank, step)
                self.saves.leave(rank.rank)
            case said.Notice(warning):
                self._context.display.warn(warning)
            case said.Preempted(reason):
                self.preemption = self.preemption or f"rank {rank.rank} on {rank.node_name} {reason}"
            case said.Failed(kind, text, final, step):
                self.fail(rank, Failure(kind, text, step=step, final=final, in_step=step is not None))
            case _:
                self._hear_supervisor(rank, message)

    def _record_step(self, step: int, seconds: float, metrics: dict[str, Any], gap_seconds: float = 0.0) -> None:
        self.metrics, self.step_seconds = metrics, seconds
        self._context.record("step", step=step, seconds=seconds, gap_seconds=round(gap_seconds, 6), metrics=metrics)
        self._context.display.step(step, seconds, metrics)

    def _hear_supervisor(self, rank: Rank, message: said.Message) -> None:
        match message:
            case said.Usage():
                rank.usage = message
                self.gauge.hear(rank.rank, message.rss_bytes)
            case said.Output(lines):
                self._context.display.output(rank.rank, lines)
            case said.PortReserved(port):
                self.port = port
            case said.Prepared():
                self.prepared[rank.rank] = message
            case said.Running(pid, allocator):
                rank.pid, rank.allocator = pid, allocator
                if allocator is not None and rank.rank not in self._proven:
                    self._proven.add(rank.rank)
                    if len(self._proven) == len(self.ranks):
                        self._context.display.allocators([each.allocator or {} for each in self.ranks])
            case said.Stacks():
                self.stacks[rank.rank] = message
            case said.Lost(reason) if rank.rank not in self.gone:
                self.gone.add(rank.rank)
                self.fail(rank, verdict.from_loss(reason))
            case said.Exited() if rank.rank not in self.gone:
                self.gone.add(rank.rank)
                self.watchdog.forget(rank.rank)
                rank.last_lines = message.last_lines
                self._judge_exit(rank, message)

    def _judge_exit(self, rank: Rank, exited: said.Exited) -> None:
        if exited.returncode is None or self.terminated or (rank.left and self.scheduler.stop_step is not None):
            return
        if exited.returncode in _DIED_OF_SIGTERM:
            self.preemption = self.preemption or f"rank {rank.rank} on {rank.node_name} was ended by SIGTERM"
        if exited.returncode:
            self.fail(rank, verdict.from_exit(exited))
        elif self.uses_worker and not rank.left:
            self.fail(rank, Failure("error", "exited with code 0 before the end of a `with grug.Worker.start()` block"))
