"""How often to save and to take a snapshot, from their measured costs and a stated failure rate."""

import math
import statistics
from bisect import bisect_right
from itertools import pairwise
from typing import Any

from grug.config.units import Duration
from grug.report.history import Attempt, History
from grug.text import duration

DEFAULT_FAILURE_EVERY = Duration(24 * 3600)


def suggest_cadence(history: History, failure_every: float) -> dict[str, Any] | None:
    """Young's interval, which balances the cost of saves against the work that a failure loses."""
    if not (saves := history.saves):
        return None
    # Time queued behind the previous save comes from saving too often, so it is not counted as the cost of a save.
    waited = statistics.median(save["blocked_seconds"] - save.get("queued_seconds", 0) for save in saves)
    writing = statistics.median(save["total_seconds"] - save.get("queued_seconds", 0) for save in saves)
    cost = waited + _slowdown(history.attempts)
    best = _rounded(max(math.sqrt(2 * cost * failure_every), writing))
    gaps = [
        later["time"] - earlier["time"] for attempt in history.attempts for earlier, later in pairwise(attempt.saves)
    ]
    now = statistics.median(gaps) if gaps else None

    def lost_share(interval: float) -> float:
        return min(float(cost / interval + (interval / 2 + writing) / failure_every), 1.0)

    return {
        "failure_every_seconds": failure_every,
        "save_cost_seconds": cost,
        "every_seconds": best,
        "lost_share": lost_share(best),
        "present_every_seconds": now,
        "present_lost_share": lost_share(now) if now else None,
        "overrides": [f"checkpoint.every_time={Duration(best).text()}", "checkpoint.every_steps=null"],
    }


def suggest_snapshots(history: History, failure_every: float) -> dict[str, Any] | None:
    """The same balance for snapshots. Until the run has taken one, the wait for a save's copy stands in."""
    samples = history.snapshots or history.saves
    if not samples or not (steps := history.warm_steps):
        return None
    step = max(statistics.median(each["seconds"] for each in steps), 1e-6)
    cost = statistics.median(each["blocked_seconds"] - each.get("queued_seconds", 0) for each in samples)
    # The next one waits for this one's checks and copies.
    in_flight = statistics.median(each["total_seconds"] for each in history.snapshots) if history.snapshots else cost
    every = max(math.ceil(max(math.sqrt(2 * max(cost, 0) * failure_every), in_flight) / step), 1)
    return {
        "failure_every_seconds": failure_every,
        "snapshot_cost_seconds": cost,
        "measured": bool(history.snapshots),
        "every_steps": every,
        "lost_share": min(float(cost / (every * step) + (every * step / 2 + in_flight) / failure_every), 1.0),
        "overrides": [f"recovery.snapshot_every_steps={every}"],
    }


def snapshots_text(advice: dict[str, Any]) -> str:
    return (
        f"A snapshot {'costs' if advice['measured'] else 'would cost about'} "
        f"{duration(advice['snapshot_cost_seconds'])}. With a failure every "
        f"{Duration(advice['failure_every_seconds']).text()}, {' '.join(advice['overrides'])} loses least to "
        f"snapshots and redone steps together: {advice['lost_share']:.2%} of the time."
    )


def cadence_text(advice: dict[str, Any]) -> str:
    text = (
        f"A save costs {duration(advice['save_cost_seconds'])}. With a failure every "
        f"{Duration(advice['failure_every_seconds']).text()}, {' '.join(advice['overrides'])} loses least to saves "
        f"and failures together: {advice['lost_share']:.2%} of the time"
    )
    if advice["present_every_seconds"]:
        text += (
            f", against {advice['present_lost_share']:.2%} with saves {duration(advice['present_every_seconds'])} apart"
        )
    return f"{text}."


def _slowdown(attempts: list[Attempt]) -> float:
    """The seconds that one save adds to the steps that run while it is written in the background."""
    during_saves, quiet, saves = [], [], 0
    for attempt in attempts:
        steps, overlapping = attempt.steps[1:], set()
        numbers = [step["step"] for step in steps]
        for save in attempt.saves:
            index, left = bisect_right(numbers, save["step"]), save["total_seconds"] - save["blocked_seconds"]
            saves += index < len(steps)
            while left > 0 and index < len(steps):
                overlapping.add(index)
                index, left = index + 1, left - steps[index]["seconds"]
        during_saves += [step["seconds"] for index, step in enumerate(steps) if index in overlapping]
        quiet += [step["seconds"] for index, step in enumerate(steps) if index not in overlapping]
    return max(sum(during_saves) - len(during_saves) * statistics.median(quiet), 0) / saves if quiet and saves else 0.0


def _rounded(seconds: float) -> float:
    unit = 60 if seconds > 300 else 1
    return float(math.ceil(seconds / unit) * unit or 1)
