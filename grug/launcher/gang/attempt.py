"""One attempt: place the ranks, prove their environments, start them, and follow them until all are gone."""

import os
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from grug.errors import StorageError
from grug.launcher.gang import blame
from grug.launcher.gang.context import Context
from grug.launcher.gang.gang import Gang
from grug.launcher.gang.orders import Orders
from grug.launcher.gang.verdict import Failure, first_cause, with_memory_advice
from grug.launcher.gang.watchdog import Overdue
from grug.planning.plan import RankInfo, without_launching_shell
from grug.protocol import DumpStacks, Kill, Place, Prepare, ReservePort, Start, StoredConfig, WorkerSpec
from grug.text import ranks_text

_TICK_SECONDS = 0.25
# A gap this long between ticks means that the launcher was suspended.
_ASLEEP_SECONDS = 10.0
_CAUSE_SECONDS = 3.0
_STACKS_SECONDS = 10.0
_LAST_SAVE_SECONDS = 30.0
_KILL_SECONDS = 90.0


@dataclass(frozen=True)
class Outcome:
    state: str
    """`finished`, `stopped`, `preempted` or `failed`."""
    failure: Failure | None = None


class Attempt:
    def __init__(self, context: Context, on_tick: Callable[["Attempt"], object]) -> None:
        self.context = context
        self.gang = Gang(context)
        self._orders = Orders(context, self.gang)
        self._on_tick = on_tick
        self._last_tick = time.monotonic()
        self._overdue: Overdue | None = None
        self._compiling_since: tuple[int | None, float] = -1, 0.0
        self._ending = False

    def run(self, *, afresh: bool) -> Outcome:
        """With `afresh`, the supervisors of the attempt before are not used again."""
        gang = self.gang
        try:
            if self._launch(afresh):
                while not self._until(lambda: gang.all_gone) and self._is_only_compiling():
                    self._overdue = None
        except StorageError as error:
            gang.failures.append(Failure("error", str(error)))
        finally:
            self._end()
        outcome = self._outcome()
        self._orders.close(outcome.failure.describe() if outcome.failure else None)
        return outcome

    def _launch(self, afresh: bool) -> bool:
        context, gang = self.context, self.gang
        if (highest := context.lookout.highest) is not None and (gang.marked_step or -1) < (highest or -1):
            gone = (
                f"the checkpoint of step {highest} is gone from watch.checkpoints, so a restart would begin below it."
            )
            gang.failures.append(
                Failure("error", f"{gone} Put it back, or use `grug resume` to go on without it.", final=True)
            )
            return False
        context.send(Place(afresh))
        if not self._until(lambda: bool(gang.ranks)):
            return False
        gang.watchdog.wake(time.monotonic())
        context.send(ReservePort(), 0)
        if not self._until(lambda: bool(gang.port)):
            return False
        self._prepare()
        if not self._until(lambda: len(gang.prepared) == len(gang.ranks)):
            return False
        for warning in dict.fromkeys(warning for each in gang.prepared.values() for warning in each.warnings):
            context.display.warn(warning)
        environments = [gang.prepared[rank.rank].environment | {"host": rank.host} for rank in gang.ranks]
        context.directory.write_environments(context.attempt, environments)
        context.send(Start())
        gang.started = True
        return True

    def _prepare(self) -> None:
        context, ranks, cluster = self.context, self.gang.ranks, self.context.config.cluster
        node_env = without_launching_shell(os.environ, context.resolved) if cluster.on_this_machine else None
        briefing = WorkerSpec(
            resolved=cast(StoredConfig, context.resolved.to_json()),
            run_dir=context.directory.url,
            run_id=context.run_id,
            attempt=context.attempt,
            has_checkpoint=context.shelf.has_any or context.source is not None,
            skipped=sorted(context.skipped),
            marked_step=self.gang.marked_step,
        )
        coordinator = f"{ranks[0].address}:{self.gang.port}"
        for rank in ranks:
            seat = RankInfo(
                rank.rank, len(ranks), rank.rank % cluster.ranks_per_node, rank.node, coordinator, rank.gpus
            )
            order = Prepare(seat, rank.address, briefing, dict(context.resolved.secrets), node_env)
            context.send(order, rank.rank)

    def _is_only_compiling(self) -> bool:
        """A watched command does not say when it compiles, but its stacks do."""
        gang, now = self.gang, time.monotonic()
        if self._overdue is None or gang.uses_worker or gang.failures:
            return False
        if self._compiling_since[0] != gang.seen_step:
            self._compiling_since = gang.seen_step, now
        self._collect_stacks()
        if (
            not blame.is_compiling(gang.stacks)
            or now - self._compiling_since[1] > self.context.config.faults.start_timeout
        ):
            return False
        gang.stacks.clear()
        gang.watchdog.wake(time.monotonic())
        return True

    def _collect_stacks(self) -> None:
        if not self.gang.stacks:
            self.context.send(DumpStacks())
            self._pump(lambda: len(self.gang.stacks) >= len(self.gang.running), _STACKS_SECONDS)

    def _end(self) -> None:
        gang, stop = self.gang, self.context.stop
        self._ending = True
        if self._overdue is not None and not (gang.failures or gang.all_gone):
            self._diagnose_hang(self._overdue)
        elif gang.failures:
            # News of the rank that really failed can be slower than its peers' complaints.
            self._pump(lambda: gang.all_gone or not first_cause(gang.failures).is_symptom, _CAUSE_SECONDS)
            failed = {failure.rank for failure in gang.failures}
            self._pump(lambda: stop.at_once or not gang.saves.can_still_commit(gang.gone, failed), _LAST_SAVE_SECONDS)
        known = len(gang.failures)
        if gang.ranks:
            self.context.send(Kill())
            self._pump(lambda: gang.all_gone, _KILL_SECONDS)
        if not known:
            # These ranks only saw their peers being killed.
            gang.failures.clear()
        gang.saves.settle()
        self.context.lookout.look()
        while not self.context.inbox.empty():
            gang.hear(self.context.inbox.get())

    def _diagnose_hang(self, overdue: Overdue) -> None:
        context, gang = self.context, self.gang
        running = gang.running
        self._collect_stacks()
        owing = gang.saves.owing() if gang.restores.done else gang.restores.owing()
        if not gang.started:
            owing = {rank.rank for rank in running if rank.rank not in gang.prepared}
        overdue_ranks = set(overdue.ranks)
        suspects, evidence = blame.blame(
            [rank for rank in running if rank.rank in overdue_ranks] or running, gang.stacks, owing
        )
        culprit = gang.ranks[suspects[0]]
        lines = [f"{overdue.what}."]
        if gang.started and not gang.uses_worker and gang.seen_step is None:
            lines[0] += " No line of output has matched watch.step_pattern."
        if len(suspects) > 1:
            lines[0] += f" Nothing tells {ranks_text(suspects)} apart, so it may be any of them."
        elif evidence:
            lines[0] += f" It holds the gang up: {evidence}."
        if stacks := gang.stacks.get(culprit.rank):
            lines += [f"  {file}:{line} in {name}" for file, line, name in blame.main_thread(stacks.text)[:6]]
        try:
            path = context.directory.write_stacks(context.attempt, blame.grouped(gang.stacks))
            lines.append(f"Every rank's stack is in {path}")
        except StorageError as error:
            context.display.warn(f"the ranks' stacks are not stored: {error}")
        gang.fail(culprit, Failure("hang", "\n".join(lines)))

    def _outcome(self) -> Outcome:
        context, gang = self.context, self.gang
        failure = first_cause(gang.failures) if gang.failures else None
        if failure is None and gang.saves.last_error is not None and all(rank.left for rank in gang.ranks):
            unsaved = f"the last save failed: {gang.saves.last_error}"
            failure = Failure("error", unsaved, step=gang.step, final=gang.preemption is None)
        if failure is not None:
            last_lines = gang.ranks[failure.rank].last_lines if failure.rank is not None else []
            failure = with_memory_advice(replace(failure, last_lines=tuple(last_lines)), context.config)
        if self._is_complete(failure):
            return Outcome("finished", failure)
        if failure is not None and failure.final:
            return Outcome("failed", failure)
        if context.stop.reason is not None:
            # Workers that are sent SIGTERM along with their launcher may die of it.
            return Outcome("stopped" if failure is None or gang.preemption else "failed", failure)
        return Outcome("preempted" if gang.preemption else "failed" if failure else "finished", failure)

    def _is_complete(self, failure: Failure | None) -> bool:
        """Whether all the training is done and saved, whatever happened afterwards."""
        gang, newest = self.gang, self.context.shelf.newest
        if not gang.uses_worker:
            return (
                gang.started
                and gang.all_gone
                and not (failure or gang.terminated or gang.preemption or self._orders.cut_short)
            )
        if not gang.restores.done or newest is None:
            return failure is None and gang.started and all(rank.left for rank in gang.ranks)
        left_by_choice = gang.scheduler.stop_step is None and all(rank.left for rank in gang.ranks)
        return self.context.step_after(newest.step) is None or (left_by_choice and gang.saves.last_error is None)

    def _until(self, done: Callable[[], bool]) -> bool:
        """Follow the gang until `done`. Returns False if the attempt must end first."""

        def must_end() -> bool:
            return bool(self.gang.failures or self._overdue or self._orders.cut_short)

        self._pump(lambda: must_end() or done())
        return not must_end()

    def _pump(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (now := time.monotonic()) < deadline:
            if now >= self._last_tick + _TICK_SECONDS:
                self._tick(now)
                continue
            try:
                self.gang.hear(self.context.inbox.get(timeout=self._last_tick + _TICK_SECONDS - now))
            except queue.Empty:
                continue

    def _tick(self, now: float) -> None:
        gang, deposed = self.gang, self.context.ownership.deposed
        if now - self._last_tick > _ASLEEP_SECONDS:
            gang.watchdog.wake(now)
        if not self._ending:
            if deposed is not None:
                gang.failures.append(Failure("error", str(deposed), final=True))
            self._orders.tick(now)
            gang.gauge.tick(gang.ranks, now)
            # Without a pattern nothing is known of another command's progress, so it has no deadline.
            watched = self.context.config.watch.step_pattern is not None and not gang.terminated
            if self._overdue is None and (gang.uses_worker or watched or not gang.started):
                self._overdue = gang.watchdog.overdue(gang.running, gang.saves.under_way, now)
        self._on_tick(self)
        self._last_tick = now
