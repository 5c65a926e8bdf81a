"""Takes a `grug set` to every rank, and answers once each has read the new values back."""

from dataclasses import dataclass
from typing import Any, cast

from grug.config.live import CADENCE_KEYS, DECAY_KEYS
from grug.errors import ConfigError, GrugError
from grug.launcher.gang.context import Context
from grug.launcher.gang.gang import Gang
from grug.launcher.gang.rank import Rank
from grug.protocol import SetDecay
from grug.rundir.requests import Request
from grug.text import change_text, ranks_text

# A process applies a decay within a second, unless it is frozen or never lets go of Python's lock.
_DECAY_SECONDS = 60.0


@dataclass(frozen=True)
class _Pending:
    request: Request
    changes: list[dict[str, Any]]
    decay: dict[str, int]
    cadence: dict[str, Any]
    began: float


class Tuning:
    def __init__(self, context: Context, gang: Gang) -> None:
        self._context = context
        self._gang = gang
        self._pending: _Pending | None = None

    def take(self, request: Request, now: float) -> bool:
        """Returns False while another is under way. Call it before the ranks are briefed, or once they train."""
        if self._pending is not None:
            return False
        context, gang, given = self._context, self._gang, request.details["overrides"]
        try:
            self._require_reach(given)
            changes = context.settings.change(given)
        except GrugError as error:
            context.mailbox.answer(request, error=str(error), refused=isinstance(error, ConfigError))
            return True
        context.record("set", step=gang.step or context.saved_step or 0, changes=changes)
        context.display.say(f"grug set: {', '.join(map(change_text, changes))}")
        decay = {c["key"].partition(".")[2]: c["after"] for c in changes if c["key"] in DECAY_KEYS}
        cadence = {c["key"].partition(".")[2]: c["after"] for c in changes if c["key"] in CADENCE_KEYS}
        self._pending = _Pending(request, changes, decay, cadence, now)
        if not gang.started:
            self.close()
            return True
        if decay:
            context.send(SetDecay(cast(Any, decay)))
        if cadence:
            gang.scheduler.change_cadence(cadence)
        return True

    def tick(self, now: float) -> None:
        if (pending := self._pending) is None:
            return
        ranks = [rank for rank in self._gang.running if not rank.left]
        deaf = [rank.rank for rank in ranks if not _has_decay(rank, pending.decay)]
        if deaf and now - pending.began > _DECAY_SECONDS:
            self._answer(
                error=f"{ranks_text(deaf)} did not read the new decay back in {_DECAY_SECONDS:g} s. It is stored, and "
                "applies from the next restart at the latest. `grug status` shows what each rank runs with."
            )
        elif ranks and not deaf and all(pending.cadence.items() <= rank.cadence.items() for rank in ranks):
            self._answer(changes=pending.changes, read_back=[rank.rank for rank in ranks])

    def close(self) -> None:
        if self._pending is not None:
            self._answer(changes=self._pending.changes, read_back=[])

    def _answer(self, **answer: Any) -> None:
        assert self._pending is not None
        self._context.mailbox.answer(self._pending.request, **answer)
        self._pending = None

    def _require_reach(self, given: dict[str, str]) -> None:
        gang, relaunch = self._gang, "Use `grug stop`, and then `grug resume` with the new value."
        if given.keys() & DECAY_KEYS:
            if self._context.config.allocator.kind == "system":
                raise ConfigError("this run has allocator.kind=system, which has no decay. Resume it with jemalloc.")
            if gang.started and any(rank.allocator is None for rank in gang.running):
                raise ConfigError(f"the decay changes live only inside Python, and none has reported. {relaunch}")
            if any(rank.allocator and rank.allocator["kind"] == "system" for rank in gang.running):
                raise ConfigError("these workers fell back to the system allocator, which has no decay.")
        if given.keys() & CADENCE_KEYS and gang.started and not gang.uses_worker:
            raise ConfigError(f"the cadence of a command that has not started a grug.Worker is its own. {relaunch}")


def _has_decay(rank: Rank, decay: dict[str, int]) -> bool:
    return decay.items() <= (rank.allocator or {}).items()
