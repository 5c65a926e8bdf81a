"""The phases of one attempt, from placing its ranks until all of them are gone.

Each function that is named for a phase is called after every event in that phase, and moves on when it can.
"""

import math
from dataclasses import replace

from grug.controller import blame, checkpoints, groups, messages, rehearsal, spikes, warnings
from grug.controller.effects import FindMarkers, ReopenBackend, StoreEnvironments, StoreStacks
from grug.controller.failures import Failure, with_memory_advice
from grug.controller.preparing import keep_standbys, send_prepares
from grug.controller.restarts import Outcome
from grug.controller.state import RUNNING, SETTING_UP, Kind, Phase, State
from grug.controller.strategies import strategy
from grug.protocol import DumpStacks, Kill, ReservePort, Start
from grug.text import count, ranks_text

# `grug submit` waits for the line that begins with this.
STARTED = "started: "

_CAUSE_SECONDS = 3.0
_STACKS_SECONDS = 10.0
_SALVAGE_SECONDS = 30.0
_KILL_SECONDS = 90.0
# A rank gives a failing save up by itself at its deadline, and training goes on. This is the time for that news.
_GIVE_UP_SECONDS = 30.0
_SETTLE_SECONDS = 30.0
_FORCED_SETTLE_SECONDS = 5.0
_FRAMES_SHOWN = 6

# Memory samples thin out as an attempt goes on, so that a month of 704 ranks takes some tens of megabytes.
_SAMPLE_SHARE_OF_ELAPSED = 1 / 300
_SHORTEST_SAMPLE_SECONDS = 1.0
_LONGEST_SAMPLE_SECONDS = 600.0


def begin(state: State, number: int) -> None:
    # A supervisor that could not end its worker is of no use to the next attempt.
    for rank in state.attempt.running_ranks():
        state.pool.gang[rank.node_rank].is_stuck = True
    attempt = state.attempt = state.new_attempt(number)
    enter_placing(state)
    checkpoints.prune(state)
    highest = state.highest_marker
    if highest and (attempt.marked_step or 0) < highest:
        message = (
            f"the checkpoint of step {highest} is gone from watch.checkpoints, so a restart would begin below it. "
            "Put it back, or use `grug resume` to go on without it."
        )
        attempt.add_failure(Failure("error", message, final=True))


def enter_placing(state: State) -> None:
    state.enter(Phase.PLACING)
    state.pool.review_soon()
    if state.backend_lost:
        state.backend_lost = False
        state.emit(ReopenBackend())


def tick(state: State) -> None:
    """Check the deadlines, and sample the ranks' memory."""
    attempt = state.attempt
    if state.phase in SETTING_UP or (state.phase in RUNNING and strategy(state).has_deadlines(state)):
        attempt.overdue = attempt.watchdog.overdue(_watched_save(state), state.now)
        if attempt.overdue is not None and attempt.overdue.is_save and attempt.is_committing:
            # Killing the ranks would lose their training, and would not bring storage back.
            checkpoints.stop_waiting_for_commit(state, f"{attempt.overdue.what}: storage has not answered its commit.")
            attempt.overdue = None
    if state.phase in RUNNING and attempt.memory.highest and state.now >= attempt.memory.due:
        _record_memory(state)


def _watched_save(state: State) -> tuple[int, float] | None:
    if (save := state.attempt.save) is None:
        return None
    # Ranks begin a save up to a step apart, and each counts from its own beginning.
    grace = _GIVE_UP_SECONDS + state.attempt.step_seconds if save.retried and save.commit_began is None else 0
    return save.checkpoint.step, save.began + grace


def _record_memory(state: State) -> None:
    memory, ranks = state.attempt.memory, state.attempt.ranks
    memory.began = state.now if memory.began is None else memory.began
    interval = (state.now - memory.began) * _SAMPLE_SHARE_OF_ELAPSED
    memory.due = state.now + min(max(interval, _SHORTEST_SAMPLE_SECONDS), _LONGEST_SAMPLE_SECONDS)
    highest, memory.highest = memory.highest, {}
    state.record(
        "memory",
        mib=[highest.get(rank.rank, rank.usage.rss_bytes) >> 20 for rank in ranks],
        page_faults=sum(rank.usage.page_faults for rank in ranks),
    )


# Starting


def placing(state: State) -> None:
    # There is a deadline to join the cluster, one to get nodes, and one for each of three tries to start a node's
    # supervisors, and each says what is lacking. This one is only for a backend that is itself stuck.
    limit = 5 * state.config.faults.start_timeout + 120
    if state.phase_seconds > limit:
        message = f"the {state.config.cluster.backend} backend placed no workers, and gave no reason in {limit:g} s."
        state.attempt.add_failure(Failure("launch", f"{message} Check the cluster with `grug doctor`."))
    if _goes_on(state) and state.attempt.ranks:
        groups.assign(state)
        state.enter(Phase.RESERVING)
        state.send(ReservePort(), 0)


def reserving(state: State) -> None:
    if _goes_on(state) and state.attempt.port is not None:
        state.enter(Phase.PREPARING)
        send_prepares(state, state.attempt.port)


def preparing(state: State) -> None:
    attempt = state.attempt
    if not _goes_on(state) or len(attempt.prepared) < len(attempt.ranks):
        return
    for warning in dict.fromkeys(warning for each in attempt.prepared.values() for warning in each.warnings):
        state.warn(warning)
    workers = [{**attempt.prepared[rank.rank].environment, "host": rank.node.host} for rank in attempt.ranks]
    warnings.compare_compilers(state, workers)
    attempt.expects_worker = _expects_worker(state)
    state.enter(Phase.RECORDING)
    state.emit(StoreEnvironments(attempt.number, workers, state.storage_seconds))


def _expects_worker(state: State) -> bool:
    config = state.config
    if config.run.uses_worker is not None:
        return False
    return state.command_joined or (state.attempt.prepared[0].starts_worker and not config.watch.is_given)


def recording(state: State) -> None:
    _goes_on(state)


def environments_stored(state: State, number: int, error: str | None) -> None:
    attempt = state.attempt
    if number != attempt.number or state.phase is not Phase.RECORDING:
        return
    if error is not None:
        attempt.add_failure(Failure("storage", error))
    else:
        warnings.storage_answered(state)
        attempt.started = True
        state.enter(Phase.STARTING)
        state.record("started")
        state.send(Start())


# Running


def starting(state: State) -> None:
    attempt = state.attempt
    lately = state.now - state.config.faults.start_timeout / 2
    if attempt.expects_worker and attempt.kind is Kind.COMMAND and attempt.overdue and attempt.output_at > lately:
        # Its source can start a grug.Worker, but it is at work without one.
        attempt.expects_worker, attempt.overdue = False, None
    if strategy(state).is_training(state):
        state.enter(Phase.TRAINING)
        warnings.clear(state, warnings.RESTART_FAILING)
        _warn_of_unused_settings(state)
        state.say(f"{STARTED}{count(len(attempt.ranks), 'worker')} running")
    elif attempt.all_gone and attempt.cause is None:
        _warn_of_unused_settings(state)
        _kill(state)
    elif _goes_on(state):
        rehearsal.inject_when_due(state)


def training(state: State) -> None:
    if _goes_on(state):
        _poll_barrier(state)
        keep_standbys(state)
        rehearsal.inject_when_due(state)


def stopping(state: State) -> None:
    if _is_healthy(state) and _winds_down(state):
        _poll_barrier(state)


def _goes_on(state: State) -> bool:
    """False if a failure, a stop or a preemption has moved the attempt to another phase."""
    if not _is_healthy(state):
        return False
    if (reason := state.stop.reason or state.attempt.preemption) is None:
        return True
    state.attempt.noticed_at = state.now
    state.enter(Phase.STOPPING)
    if _winds_down(state):
        hint = ". Ctrl-C again ends them at once" if state.stop.by_keyboard else ""
        state.say(f"{reason}: {strategy(state).stop_action}{hint}")
    else:
        state.say(f"{reason}: ending the workers")
    return False


def _is_healthy(state: State) -> bool:
    """False if the attempt is over, and has been moved to the first of the phases that end it."""
    attempt = state.attempt
    if state.lease_lost is not None:
        attempt.add_failure(Failure("error", state.lease_lost, final=True))
    if attempt.cause is not None:
        state.enter(Phase.AWAITING_CAUSE)
    elif attempt.started and attempt.all_gone:
        _kill(state)
    elif attempt.overdue is not None:
        _investigate(state, attempt.overdue.what)
    else:
        return True
    attempt.noticed_at = state.now
    return False


def _winds_down(state: State) -> bool:
    """Let the workers save. False if they are being killed instead."""
    attempt = state.attempt
    can_resume = state.catalog.newest is not None or state.snapshots.newest is not None
    nothing_to_lose = not attempt.started or (can_resume and attempt.highest_step is None and not attempt.is_moving)
    if state.stop.at_once or nothing_to_lose or not strategy(state).wind_down(state):
        attempt.cut_short = True
        _kill(state)
    return not attempt.cut_short


def _poll_barrier(state: State) -> None:
    attempt = state.attempt
    if len(attempt.in_loop) == len(attempt.ranks):
        question = attempt.barrier.poll(state.config.checkpoint.every_time, attempt.save is not None, state.now)
        if question is not None:
            state.send(question)


def _warn_of_unused_settings(state: State) -> None:
    if state.launch.unused_warning is not None and not strategy(state).follows_cadence:
        state.warn(state.launch.unused_warning)


# Ending


def _investigate(state: State, what: str) -> None:
    attempt = state.attempt
    if state.outage is not None and state.phase in (Phase.PREPARING, Phase.RECORDING, Phase.STARTING):
        attempt.add_failure(Failure("storage", f"{what}, waiting for storage: {state.outage.message}"))
        _kill(state)
    elif state.phase is Phase.RECORDING:
        attempt.add_failure(
            Failure("storage", f"{what}. The ranks have done their part, and storage has not answered.")
        )
        _kill(state)
    else:
        attempt.phase_before_diagnosis = state.phase
        _collect_stacks(state)
        if grace := strategy(state).hang_grace(state):
            state.timer = state.now + grace


def _collect_stacks(state: State) -> None:
    attempt = state.attempt
    attempt.stacks, attempt.owing_stacks = {}, attempt.running_numbers()
    state.enter(Phase.DIAGNOSING)
    state.send(DumpStacks())


def diagnosing(state: State) -> None:
    attempt = state.attempt
    if attempt.all_gone or state.stop.is_urgent:
        attempt.cut_short = not attempt.all_gone
        _kill(state)
    elif attempt.owing_stacks and state.phase_seconds < _STACKS_SECONDS:
        return
    elif attempt.overdue is None or (attempt.cause is None and strategy(state).excuses_hang(state)):
        attempt.overdue = None
        attempt.watchdog.restart_deadlines(state.now)
        state.enter(attempt.phase_before_diagnosis)
    elif attempt.cause is not None or state.timer == math.inf:
        _blame_hang(state)
        _kill(state)
    elif state.now >= state.timer:
        # The grace is over, and the ranks may have moved during it.
        _collect_stacks(state)


def _blame_hang(state: State) -> None:
    attempt, overdue = state.attempt, state.attempt.overdue
    assert overdue is not None
    running = attempt.running_ranks()
    if attempt.started:
        owing = checkpoints.ranks_owing(state)
    else:
        owing = {0} if attempt.port is None else attempt.running_numbers() - attempt.prepared.keys()
    concerned = [rank for rank in running if rank.rank in overdue.ranks] or running
    suspects, evidence = blame.blame(concerned, attempt.stacks, owing)
    headline = f"{overdue.what}.{strategy(state).hang_hint(state) if attempt.started else ''}"
    if len(suspects) > 1:
        headline += f" Nothing tells {ranks_text(suspects)} apart, so it may be any of them."
    elif evidence:
        headline += f" It holds the gang up: {evidence}."
    stacks = attempt.stacks.get(suspects[0])
    frames = blame.main_thread(stacks.text)[:_FRAMES_SHOWN] if stacks else []
    message = "\n".join([headline, *(f"  {file}:{line} in {name}" for file, line, name in frames)])
    messages.fail_rank(state, attempt.ranks[suspects[0]], Failure("hang", message, is_guess=len(suspects) > 1))
    attempt.awaited_storage.add(StoreStacks)
    state.emit(StoreStacks(attempt.number, blame.grouped(attempt.stacks)))


def awaiting_cause(state: State) -> None:
    """News of the rank that really failed can be slower than its peers' complaints."""
    attempt = state.attempt
    assert attempt.cause is not None
    if attempt.all_gone or not attempt.cause.is_symptom or state.phase_seconds >= _CAUSE_SECONDS:
        state.enter(Phase.SALVAGING)


def salvaging(state: State) -> None:
    attempt, save = state.attempt, state.attempt.save
    assert attempt.cause is not None
    if save is not None and (spike := attempt.cause.spike) is not None and attempt.cause.rank is None:
        is_wanted = save.checkpoint.step < spike.first_step
    else:
        is_wanted = attempt.cause.rank is not None
    hopeful = is_wanted and save is not None and not (save.doomed or attempt.is_committing)
    # No restart could begin during an outage either, so the ranks keep their shares for as long as they retry.
    retrying = (
        save is not None and state.outage is not None and state.now - save.began < state.config.faults.save_timeout
    )
    if not hopeful or state.stop.is_urgent or (state.phase_seconds >= _SALVAGE_SECONDS and not retrying):
        _kill(state)


def _kill(state: State) -> None:
    state.enter(Phase.KILLING)
    if state.attempt.ranks:
        state.send(Kill())


def killing(state: State) -> None:
    attempt = state.attempt
    if attempt.all_gone or state.phase_seconds >= _KILL_SECONDS:
        state.enter(Phase.SETTLING)
        checkpoints.commit_again(state, state.config.faults.start_timeout)
        if state.config.watch.checkpoints is not None and state.config.run.command is not None:
            attempt.awaited_storage.add(FindMarkers)
            state.emit(FindMarkers(attempt.number))


def settled_outcome(state: State) -> Outcome | None:
    """The attempt's outcome, once nothing in storage can change it."""
    attempt, waited = state.attempt, state.phase_seconds
    if not (state.stop.is_urgent and waited >= _FORCED_SETTLE_SECONDS):
        if state.committing:
            # The next attempt must know whether that checkpoint counts, so none begins without the answer.
            limit = state.config.faults.start_timeout
            if waited <= limit:
                return None
            message = f"storage did not answer a commit within faults.start_timeout={limit.text()}."
            return Outcome("failed", Failure("error", f"{message} Check run.dir, then use `grug resume`.", final=True))
        if attempt.awaited_storage and waited < _SETTLE_SECONDS:
            return None
    failure = _failure(state)
    if strategy(state).is_complete(state, failure):
        spiked = failure if failure is not None and failure.spike else spikes.failure_at_the_end(state)
        return Outcome("failed", spiked) if spiked else Outcome("finished", failure)
    if failure is not None and failure.final:
        return Outcome("failed", failure)
    if state.stop.reason is not None:
        # Workers that are sent SIGTERM along with their launcher may die of it.
        return Outcome("stopped" if failure is None or attempt.preemption else "failed", failure)
    if attempt.preemption is not None:
        # A move that a failure has cut short is a failure like any other.
        return Outcome("preempted" if not attempt.is_moving else "failed" if failure else "moved", failure)
    return Outcome("finished" if failure is None else "failed", failure)


def _failure(state: State) -> Failure | None:
    attempt, failure = state.attempt, state.attempt.cause
    if failure is None and attempt.save_error is not None and attempt.all_left:
        message = f"the last save failed: {attempt.save_error}"
        failure = Failure("error", message, step=attempt.step, final=attempt.preemption is None)
    # A command that grug has sent SIGTERM may exit under its peers.
    if failure is None or (failure.is_symptom and attempt.terminated_at is not None):
        return None
    if failure.rank is not None:
        failure = replace(failure, last_lines=tuple(attempt.ranks[failure.rank].last_lines))
    if failure.kind == "hang" and attempt.stacks_path is not None:
        failure = replace(failure, message=f"{failure.message}\nEvery rank's stack is in {attempt.stacks_path}")
    return with_memory_advice(failure, state.config)
