"""What users ask of a live run: signals, the time limit, `grug save`, `grug stop` and `grug set`.

A request that cannot be judged yet is held, and offered again after every event. Each gets exactly one answer.
"""

from collections.abc import Mapping
from typing import Any, cast

from grug.config.schema import workers_of
from grug.config.sections.cluster import EXCLUDE_KEY
from grug.controller import checkpoints, fault_settings, inspecting, moves, retention
from grug.controller.effects import Answer, StoreChange
from grug.controller.events import (
    ChangeStored,
    ProfileRequest,
    Request,
    RetentionRequest,
    SaveRequest,
    SetRequest,
    StacksRequest,
    StopRequest,
    UnknownRequest,
)
from grug.controller.state import ENDING, RUNNING, SETTING_UP, LiveChange, Phase, State
from grug.controller.strategies import refuse_once_known, strategy
from grug.controller.topology import Rank
from grug.protocol import CadenceSettings, DecaySettings, SetDecay
from grug.text import change_text, ranks_text

# For the agreement on a step, the commit and the exit.
_CLOSING_SECONDS = 5.0
# A process applies a decay within a second, unless it is frozen or never releases the GIL.
_DECAY_SECONDS = 60.0
# No supervisor has been given the config yet, so the workers start with whatever it then says.
_BEFORE_WORKERS = (Phase.ROLLING_BACK, Phase.OPENING, Phase.PLACING, Phase.RESERVING)
_RELAUNCH = "Use `grug stop`, and then `grug resume` with the new value."


def signalled(state: State, name: str) -> None:
    stop = state.stop
    if name == "SIGINT":
        stop.at_once, stop.by_keyboard = stop.by_keyboard, True
    stop.reason = stop.reason or ("Ctrl-C" if name == "SIGINT" else name)


def check_time_limit(state: State) -> None:
    """Begin to stop early enough for two steps, the save under way and one more."""
    limit, attempt = state.config.run.time_limit, state.attempt
    if limit is None or state.stop.reason is not None or state.phase in ENDING:
        return
    if state.longest_save_seconds is None:
        save = min(limit / 10, state.config.faults.save_timeout)
    else:
        save = 2 * state.longest_save_seconds
    saves = 1 if attempt.save is None else 2
    reserve = saves * save + 2 * attempt.step_seconds + min(_CLOSING_SECONDS, limit / 4)
    if state.now - state.launched_at >= limit - reserve:
        state.stop.reason = f"run.time_limit={limit.text()} is near"


def take_held(state: State) -> None:
    state.held_requests = [request for request in state.held_requests if not _take(state, request)]


def answer_all(state: State, run_state: str) -> None:
    """The run has ended, so this is the last chance."""
    for request in [*state.stop.requests, *state.held_requests]:
        if isinstance(request, StopRequest):
            _answer(state, request, state=run_state, checkpoint=state.saved_step)
        elif isinstance(request, SaveRequest):
            checkpoints.answer_saves(state, [request], "the run has ended")
        elif isinstance(request, RetentionRequest):
            # Its sender takes the run over, and does it alone.
            _answer(state, request, ended=True)
        elif isinstance(request, StacksRequest | ProfileRequest):
            # With no workers and a verdict, each is answered at once.
            _take(state, request)
        elif (change := state.inspections.faults_change) is not None and change.request is request:
            fault_settings.conclude(state, change)
        else:
            _answer(state, request, error="nothing was changed: the run has ended. Give it to `grug resume`.")
    state.held_requests = []
    for key in [*state.delete_requests.values(), *(key for key, _ in state.retention_changes)]:
        state.emit(Answer(key, {"error": "the run ended before storage confirmed that. See `grug checkpoints`."}))
    if state.change is not None:
        _end_change(state, error="the run ended before storage confirmed the change. Give it to `grug resume`.")


def _take(state: State, request: Request) -> bool:
    """Returns False if the request must be held."""
    match request:
        case StopRequest():
            return _take_stop(state, request)
        case SetRequest():
            return _take_change(state, request)
        case RetentionRequest():
            return retention.take(state, request)
        case StacksRequest():
            return inspecting.take_stacks(state, request)
        case ProfileRequest():
            return inspecting.take_profile(state, request)
        case SaveRequest() if request.attempt < state.attempt.number:
            _answer(state, request, error="the gang restarted before it could save. Ask again.")
        case SaveRequest():
            live = state.phase in (Phase.PLACING, *SETTING_UP, *RUNNING)
            return live and strategy(state).request_save(state, request)
        case UnknownRequest():
            _answer(state, request, error=f"this run's launcher is too old for `{request.kind}`.", refused=True)
    return True


def _take_stop(state: State, request: StopRequest) -> bool:
    if not request.force:
        if state.phase in ENDING:
            # Whether the run stops or fails is for this attempt's own outcome to say.
            return False
        if state.phase in RUNNING and not strategy(state).can_stop(state):
            advice = "watch.checkpoints shows no checkpoint of it either. To stop it all the same, add --force."
            return refuse_once_known(state, request, advice)
    stop = state.stop
    stop.reason = stop.reason or "grug stop"
    stop.forced |= request.force
    stop.requests.append(request)
    return True


def _answer(state: State, request: Request, /, **fields: Any) -> None:
    state.emit(Answer(request.key, fields))


# `grug set`


def _take_change(state: State, request: SetRequest) -> bool:
    faults = fault_settings.among(request.overrides)
    if len(faults) == len(request.overrides):
        return fault_settings.take(state, request)
    if fault_settings.being_stored(state) or (state.change is not None and state.change.stored is None):
        return False
    if state.change is not None or state.phase not in (*_BEFORE_WORKERS, Phase.TRAINING):
        if faults:
            # Held with the rest, a raised deadline could come too late.
            error = (
                "nothing was changed: the other keys would have to wait until the workers train, or for an earlier "
                f"`grug set`. Set {', '.join(faults)} alone, which needs no wait, and then the others."
            )
            _answer(state, request, error=error, refused=True)
        return bool(faults)
    if (refusal := _out_of_reach(state, request)) is not None:
        _answer(state, request, error=refusal, refused=True)
    else:
        # It is stored before it is adopted, so that no restart loses it.
        state.change = LiveChange(request)
        state.emit(StoreChange(state.resolved, request.overrides))
    return True


def _out_of_reach(state: State, request: SetRequest) -> str | None:
    training = state.phase is Phase.TRAINING
    if _section("allocator", request.overrides):
        kinds = [state.config.allocator.kind, *(group.allocator.kind for group in workers_of(state.config).values())]
        if "jemalloc" not in kinds:
            return "this run has allocator.kind=system, which has no decay. Resume it with jemalloc."
        ranks = state.attempt.running_ranks() if training else []
        if any(rank.allocator is None for rank in ranks):
            return f"the decay changes live only inside Python, and none has reported. {_RELAUNCH}"
        if ranks and not any(map(_has_jemalloc, ranks)):
            return "these workers have the system allocator, which has no decay."
    if EXCLUDE_KEY in request.overrides:
        if state.config.cluster.on_this_machine:
            return "this run has only the launcher's machine, so it has no node to leave out."
        if training and not strategy(state).can_stop(state):
            return f"the command has no checkpoint that watch.checkpoints shows, so a move would lose all. {_RELAUNCH}"
    if _cadence(request.overrides) and training and not strategy(state).follows_cadence:
        return f"the cadence of a command that has not started a grug.Worker is its own. {_RELAUNCH}"
    return None


def change_stored(state: State, event: ChangeStored) -> None:
    before, state.resolved = state.config.faults, event.resolved
    state.record("set", step=state.attempt.step or state.stored_step, changes=list(event.changes))
    state.say(f"grug set: {', '.join(map(change_text, event.changes))}")
    # The spares are proven again, with the new config.
    state.pool.review_soon()
    if (faults_change := fault_settings.being_stored(state)) is not None:
        request = faults_change.request
        fault_settings.stored(state, faults_change, event)
    else:
        assert state.change is not None
        request, state.change.stored = state.change.request, list(event.changes)
        if EXCLUDE_KEY in request.overrides:
            state.change.note = moves.exclusions_changed(state)
    if fault_settings.among(request.overrides):
        fault_settings.adopt(state, request.key, before)


def change_failed(state: State, message: str, refused: bool) -> None:
    if (faults_change := fault_settings.being_stored(state)) is not None:
        fault_settings.answer(state, faults_change, error=message, refused=refused)
    else:
        _end_change(state, error=message, refused=refused)


def advance_change(state: State) -> None:
    """Take a stored change to the ranks, and answer once each has read it back."""
    change = state.change
    if change is None or change.stored is None:
        return
    overrides = change.request.overrides
    if state.phase in (*_BEFORE_WORKERS, Phase.CLOSING) or not (
        _section("allocator", overrides) or _cadence(overrides)
    ):
        _end_change(state, changes=change.stored, read_back=[])
        return
    if change.sent_at is None:
        if state.phase is not Phase.TRAINING:
            return
        _send_change(state, change)
    assert change.sent_at is not None
    if change.owing_decay and state.now - change.sent_at > _DECAY_SECONDS:
        _end_change(
            state,
            error=f"{ranks_text(sorted(change.owing_decay))} did not read the new decay back in {_DECAY_SECONDS:g} s. "
            "It is stored, and applies from the next restart at the latest. `grug status` shows what each rank runs "
            "with.",
        )
    elif not (change.owing_decay or change.owing_cadence):
        # A cadence that was stored while a command was starting cannot reach it.
        reached = not change.cadence or strategy(state).follows_cadence
        ranks = [rank.rank for rank in _training_ranks(state) if reached and (change.cadence or _has_jemalloc(rank))]
        if state.recovery.snapshot_every_steps is None and state.snapshots.use_memory:
            # Their memory is released after the next save.
            state.attempt.barrier.save_soon()
        _end_change(state, changes=change.stored, read_back=ranks)


def _send_change(state: State, change: LiveChange) -> None:
    values = {each["key"]: each["after"] for each in change.stored or ()}
    change.decay = _section("allocator", values)
    change.cadence = _cadence(values)
    change.sent_at, ranks = state.now, _training_ranks(state)
    if change.decay:
        change.owing_decay = {rank.rank for rank in ranks if _has_jemalloc(rank) and not _has_decay(rank, change)}
        state.send(SetDecay(cast(DecaySettings, change.decay)))
    if change.cadence and strategy(state).follows_cadence:
        change.owing_cadence = {rank.rank for rank in ranks}
        state.attempt.barrier.request_cadence(cast(CadenceSettings, change.cadence))


def allocator_read_back(state: State, rank: Rank) -> None:
    if state.change is not None and _has_decay(rank, state.change):
        state.change.owing_decay.discard(rank.rank)


def cadence_read_back(state: State, rank: Rank, settings: CadenceSettings) -> None:
    if state.change is not None and state.change.cadence.items() <= settings.items():
        state.change.owing_cadence.discard(rank.rank)


def rank_done(state: State, rank: Rank) -> None:
    """A rank that has left its loop, or is gone, reads nothing back."""
    if state.change is not None:
        state.change.owing_decay.discard(rank.rank)
        state.change.owing_cadence.discard(rank.rank)


def _section(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in values.items() if key.startswith(f"{name}.")}


def _cadence(values: Mapping[str, Any]) -> dict[str, Any]:
    return _section("checkpoint", values) | _section("recovery", values)


def _training_ranks(state: State) -> list[Rank]:
    return [rank for rank in state.attempt.running_ranks() if rank.rank not in state.attempt.left]


def _has_jemalloc(rank: Rank) -> bool:
    """Or may have. A group of workers can do without it, and then has no decay to change."""
    return rank.allocator is None or rank.allocator["kind"] == "jemalloc"


def _has_decay(rank: Rank, change: LiveChange) -> bool:
    return rank.allocator is not None and change.decay.items() <= rank.allocator.items()


def _end_change(state: State, **answer: Any) -> None:
    assert state.change is not None
    note = {} if state.change.note is None else {"note": state.change.note}
    _answer(state, state.change.request, **answer, **note)
    state.change = None
