"""`grug set` of the deadlines and the fault policies.

These are changed when something is already slow. So such a change is taken in any phase, needs no step, and overtakes
a change that waits for one. Its request stays among the held ones until it is answered.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from grug.config.parsing.encoding import plain
from grug.config.sections.faults import FaultsConfig
from grug.controller import spikes
from grug.controller.effects import Answer, StoreChange
from grug.controller.events import ChangeStored, SetRequest
from grug.controller.inspection import FaultsChange
from grug.controller.state import RUNNING, Kind, Phase, State
from grug.controller.topology import Rank
from grug.protocol import FaultsSet, SetFaults
from grug.text import ranks_text

# A rank confirms at once, unless it is still joining the gang, is frozen, or is inside a call that keeps the GIL.
_CONFIRM_SECONDS = 3.0
_DEADLINES = ("start_timeout", "step_timeout", "save_timeout")
# The phases whose deadline counts from their beginning, and not in the watchdog.
_DEADLINE_OF_PHASE = {
    **dict.fromkeys((Phase.OPENING, Phase.PLACING, Phase.SETTLING, Phase.ROLLING_BACK), "start_timeout"),
    **dict.fromkeys((Phase.STORING, Phase.CLOSING), "save_timeout"),
}


def among(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.startswith("faults.")]


def being_stored(state: State) -> FaultsChange | None:
    change = state.inspections.faults_change
    return change if change is not None and change.stored is None and not change.is_answered else None


def take(state: State, request: SetRequest) -> bool:
    """Returns False until the request is answered."""
    change = state.inspections.faults_change
    if change is None:
        # Each change is made to the result of the one before.
        if state.phase is not Phase.CLOSING and (state.change is None or state.change.stored is not None):
            state.inspections.faults_change = FaultsChange(request)
            state.emit(StoreChange(state.resolved, request.overrides))
        return False
    if change.request is not request:
        return False
    if not change.is_answered:
        if change.stored is None or (_silent(state, change) and state.now - change.sent_at < _CONFIRM_SECONDS):
            return False
        conclude(state, change)
    state.inspections.faults_change = None
    return True


def _silent(state: State, change: FaultsChange) -> set[int]:
    is_live = change.attempt == state.attempt.number and state.phase in RUNNING
    return change.owing if is_live else set()


def stored(state: State, change: FaultsChange, event: ChangeStored) -> None:
    attempt = state.attempt
    change.stored, change.attempt, change.sent_at = event, attempt.number, state.now
    change.owing = {rank.rank for rank in attempt.running_ranks() if rank.joined} - attempt.left


def adopt(state: State, key: str, before: FaultsConfig) -> None:
    """`state.config` has new `faults`. Take them to all that has a copy."""
    attempt, faults = state.attempt, state.config.faults
    lowered = [name for name in _DEADLINES if getattr(faults, name) < getattr(before, name)]
    raised = [name for name in _DEADLINES if getattr(faults, name) > getattr(before, name)]
    # The time so far was within the old deadline, so a lower one counts from now.
    attempt.watchdog.change_faults(faults, lowered, state.now)
    if _DEADLINE_OF_PHASE.get(state.phase) in lowered:
        state.phase_began = state.now
    if "save_timeout" in lowered and attempt.terminated_at is not None:
        attempt.terminated_at = state.now
    if "start_timeout" in lowered:
        attempt.compiling_since = None
    if state.phase is Phase.DIAGNOSING and attempt.overdue and attempt.overdue.setting in raised and not attempt.cause:
        attempt.overdue = None
    if faults.on_spike != before.on_spike:
        spikes.show(state)
    state.send(
        SetFaults(key, {each.name: plain(getattr(faults, each.name)) for each in dataclasses.fields(FaultsConfig)})
    )


def confirmed(state: State, rank: Rank, message: FaultsSet) -> None:
    change = state.inspections.faults_change
    if change is not None and change.request.key == message.key and rank.rank in change.owing:
        change.owing.discard(rank.rank)
        change.confirmed.append(rank.rank)


def conclude(state: State, change: FaultsChange) -> None:
    """Answer with what is known by now."""
    if change.stored is None:
        answer(state, change, error="the run ended before storage confirmed the change. Give it to `grug resume`.")
        return
    attempt, notes = state.attempt, []
    if silent := _silent(state, change) - attempt.gone - attempt.left:
        notes.append(
            f"no word yet from {ranks_text(silent)}. A rank that is starting, frozen or in a call that keeps the GIL "
            "takes it afterwards. The launcher's deadlines do not wait for that."
        )
    if change.stored.unused and attempt.kind is Kind.COMMAND and state.phase is Phase.TRAINING:
        notes.append(
            f"no effect on this command, which has not started a grug.Worker: {', '.join(change.stored.unused)}"
        )
    note = {"note": "\n".join(notes)} if notes else {}
    answer(state, change, changes=change.stored.changes, read_back=sorted(change.confirmed), **note)


def answer(state: State, change: FaultsChange, **fields: Any) -> None:
    change.is_answered = True
    state.emit(Answer(change.request.key, fields))
