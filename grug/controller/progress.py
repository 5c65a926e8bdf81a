"""What the ranks' steps, and their reasons to be slow, mean for the run's pace and its ledger."""

from grug import protocol
from grug.controller.effects import ShowStep
from grug.controller.state import State
from grug.controller.topology import Rank
from grug.shapes import flops_per_token

# Packed sequences make the tokens of a step vary by less than this.
_OTHER_BATCH = 0.1


def worker_running(state: State) -> None:
    if state.ledger.began is None:
        state.ledger.began = state.launch.epoch + state.attempt.began


def began(state: State, after_step: int) -> None:
    """What earlier attempts did beyond that step is lost."""
    state.ledger.rewind(after_step)
    state.pace.begin_attempt(len(state.attempt.ranks))


def mark(state: State) -> None:
    """The run may come back to the step that it is at."""
    state.ledger.mark({checkpoint.step for checkpoint in state.catalog})


def busy(state: State, rank: Rank, message: protocol.Busy) -> None:
    rank.was_busy = True
    if message.kind == "compile" and not message.ended:
        state.pace.work_changed()


def step_done(state: State, rank: Rank, done: protocol.StepDone) -> None:
    """Called before the watchdog hears of it."""
    attempt, wall = state.attempt, done.gap_seconds + done.seconds
    # A save slows the steps that run beside it.
    excused = rank.was_busy or attempt.save is not None
    rank.was_busy = rank.was_busy and attempt.watchdog.doing(rank.rank) is not None
    if rank.step:
        own = max(wall - done.waited_seconds, 0.0)
        rank.own_seconds.add(own)
        if not excused:
            state.pace.stragglers.add(rank.rank, own, wall, state.now)
    if rank.rank == 0:
        metrics = {**done.metrics, **_utilization(state, done)}
        _record(state, done.step, done.seconds, metrics, done.gap_seconds, excused=excused)


def _utilization(state: State, done: protocol.StepDone) -> dict[str, float]:
    """The built-in trainer's MFU. An attempt's first step holds a compile, and one with a validation other work."""
    config, wall = state.config, done.gap_seconds + done.seconds
    peak = config.cluster.profile.peak_flops
    if config.run.command is not None or not (peak and wall and state.pace.reports) or "eval_loss" in done.metrics:
        return {}
    data, devices = config.trainer.data, len(state.attempt.ranks) * config.cluster.devices_per_rank
    flops = flops_per_token(config.trainer.model, data.sequence) * data.batch * data.sequence
    return {"mfu": flops / (wall * devices * peak)}


def step_printed(state: State, seen: protocol.StepSeen) -> None:
    """A command's step, which is beyond all that it has printed. Called before the watchdog hears of it."""
    pace = state.pace
    steps = seen.step - state.ledger.head.step
    _record(state, seen.step, seen.seconds, seen.metrics, 0.0, steps=steps)
    if pace.reports == 1 or state.newest_marker != pace.marker:
        pace.marker = state.newest_marker
        mark(state)


def metrics_printed(state: State, seen: protocol.StepSeen) -> None:
    """Another line about the step that a command has printed last, such as an evaluation's."""
    if added := {name: value for name, value in seen.metrics.items() if name not in state.attempt.metrics}:
        state.attempt.metrics = {**state.attempt.metrics, **added}
        state.ledger.add_metrics(added)
        state.record("metrics", step=seen.step, metrics=added)


def _record(
    state: State,
    step: int,
    seconds: float,
    metrics: protocol.Metrics,
    gap_seconds: float,
    *,
    steps: int = 1,
    excused: bool = False,
) -> None:
    attempt, pace = state.attempt, state.pace
    before, after = attempt.metrics.get("tokens"), metrics.get("tokens")
    if isinstance(before, int | float) and isinstance(after, int | float) and after > before * (1 + _OTHER_BATCH):
        pace.work_changed()
    if pace.reports:
        unexplained = state.now - attempt.watchdog.quietest()[1]
        pace.add_pause(min(unexplained, state.unix_time - (state.ledger.stepped_at or 0)))
    state.ledger.add_step(step, seconds * steps if pace.reports else None, metrics, state.unix_time)
    pace.add_step(seconds, gap_seconds, state.now, steps=steps, excused=excused)
    attempt.metrics, attempt.step_seconds = metrics, seconds
    state.record("step", step=step, seconds=seconds, gap_seconds=round(gap_seconds, 6), metrics=metrics)
    state.emit(ShowStep(step, seconds, metrics))
