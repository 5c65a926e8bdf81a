"""Deadlines for a gang that reports its steps, on the launcher's clock.

Ranks wait for each other, so while one has a reason to be slow, none is held to the step deadline. The reason
has a deadline of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from grug.config.sections.faults import FaultsConfig
from grug.config.units import Duration
from grug.launcher.gang.rank import Rank
from grug.protocol import Busy


@dataclass(frozen=True)
class Overdue:
    what: str
    ranks: list[int]


class Watchdog:
    def __init__(self, faults: FaultsConfig, now: float) -> None:
        self._faults = faults
        self._excused_at = self._woke_at = now
        self._stepping = False
        self._progress_at: dict[int, float] = {}
        self._busy: dict[tuple[int, str], tuple[float, Busy]] = {}
        self._phases: dict[int, list[Busy]] = {}

    def progress(self, rank: int, now: float) -> None:
        self._progress_at[rank] = now

    def gang_progress(self, now: float) -> None:
        """A watched command has printed a step. Often only one rank prints, so it counts for all."""
        self._excused_at, self._stepping = now, True

    def busy(self, rank: int, activity: Busy, now: float) -> None:
        if activity.kind == "phase":
            phases = self._phases.get(rank, [])
            phases = self._phases[rank] = phases[:-1] if activity.ended else [*phases, activity]
            activity = phases[-1] if phases else activity
        if activity.ended:
            self._busy.pop((rank, activity.kind), None)
            self._excused_at = now
        else:
            self._busy[rank, activity.kind] = now, activity

    def forget(self, rank: int) -> None:
        self._busy = {key: entry for key, entry in self._busy.items() if key[0] != rank} if self._busy else {}

    def wake(self, now: float) -> None:
        """The launcher itself was suspended, so the silence says nothing about the ranks."""
        self._excused_at = self._woke_at = now

    def overdue(self, ranks: Sequence[Rank], save: tuple[int, float] | None, now: float) -> Overdue | None:
        """`ranks` are those still running, and `save` is the step and the start of the one under way."""
        faults = self._faults
        if save is not None and now - max(save[1], self._woke_at) > faults.save_timeout:
            what = f"the save of step {save[0]} did not end within faults.save_timeout={faults.save_timeout.text()}"
            return Overdue(what, [rank.rank for rank in ranks])
        if expired := self._expired_activity(now):
            return expired
        slowest = min((rank.step for rank in ranks), default=0)
        # Waiting for a save explains nothing about a rank that has not even reached that step.
        if any(kind != "save" or activity.step <= slowest for (_, kind), (_, activity) in self._busy.items()):
            self._excused_at = now
            return None
        waiting = {rank for rank, _ in self._busy}
        for stage, name in (("start", "start_timeout"), ("step", "step_timeout"), ("exit", "step_timeout")):
            limit: Duration = getattr(faults, name)
            if any(
                self._stage(rank) == stage and rank.rank not in waiting and now - self._quiet_since(rank) > limit
                for rank in ranks
            ):
                what = {"start": "starting and the first step", "step": "the step", "exit": "exiting"}[stage]
                return Overdue(f"{what} took longer than faults.{name}={limit.text()}", [rank.rank for rank in ranks])
        return None

    def _quiet_since(self, rank: Rank) -> float:
        return max(self._progress_at.get(rank.rank, 0), self._excused_at)

    def _expired_activity(self, now: float) -> Overdue | None:
        for (_, kind), (since, activity) in self._busy.items():
            limit = Duration(activity.seconds) if kind == "phase" else self._faults.start_timeout
            if kind != "save" and now - max(since, self._woke_at) > limit:
                what = f"the phase {activity.name!r} took longer than its timeout of "
                if kind == "compile":
                    what = "a compile took longer than faults.start_timeout="
                return Overdue(what + limit.text(), sorted(rank for rank, other in self._busy if other == kind))
        return None

    def _stage(self, rank: Rank) -> str:
        return "exit" if rank.left else "step" if rank.step or self._stepping else "start"
