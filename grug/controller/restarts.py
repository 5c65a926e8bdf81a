"""Whether a gang that did not finish starts again. A pure function of the attempts so far."""

import re
from dataclasses import dataclass, replace

from grug.config.sections.faults import FaultsConfig
from grug.controller.failures import Failure

# A command that ends itself with SIGTERM would otherwise be restarted for ever.
_MOST_PREEMPTIONS = 20
# With no step to compare, two equal failures count as a repeat only if the attempt was shorter than this.
_SHORT_LIFE_SECONDS = 600
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0
# Addresses, process ids, ports and times differ between two occurrences of one error.
_INCIDENTAL = re.compile(r"0x[0-9a-f]+|\d+:\d\d(:\d\d)?|\d{4,}|\d+\.\d+|attempts/\d+")


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended."""

    state: str
    """`finished`, `stopped`, `preempted` or `failed`."""
    failure: Failure | None = None


@dataclass(frozen=True)
class RestartBudget:
    """What has been spent since the run last gained a newer checkpoint."""

    restarts: int = 0
    preemptions: int = 0
    last: Failure | None = None
    waiting_since: float | None = None
    """Since when every restart has failed for lack of storage or of a device."""


@dataclass(frozen=True)
class Decision:
    restart: bool
    reason: str
    budget: RestartBudget = RestartBudget()
    skip: int | None = None
    pause: float = 0.0
    """The seconds to wait before the restart."""
    waited: bool = False
    """The failure is one to wait out."""


def could_not_start(failure: Failure, *, stepped: bool, seconds: float) -> bool:
    """Whether storage or a device kept an attempt, which lasted `seconds`, from training."""
    if stepped or not failure.is_environmental:
        return False
    # A command may have trained for hours without showing a step.
    return failure.kind in ("launch", "storage") or seconds <= _SHORT_LIFE_SECONDS


def wait_out(budget: RestartBudget, faults: FaultsConfig, now: float) -> Decision:
    """For a restart that could not start. The same launch has worked before, so it is tried again at no cost."""
    since, limit = now if budget.waiting_since is None else budget.waiting_since, faults.start_timeout
    if now - since > limit:
        reason = f"Not restarted: no restart has worked for faults.start_timeout={limit.text()}."
        return Decision(False, reason, waited=True)
    pause = min(max((now - since) / 2, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
    reason = f"in {pause:.0f} s, which uses no restart"
    return Decision(True, reason, replace(budget, waiting_since=since), pause=pause, waited=True)


def decide(outcome: Outcome, budget: RestartBudget, faults: FaultsConfig, *, skips: int, seconds: float) -> Decision:
    """`skips` counts the steps left out so far, and `seconds` is how long the attempt lasted."""
    failure, budget = outcome.failure, replace(budget, waiting_since=None)
    if outcome.state == "preempted":
        if budget.preemptions >= _MOST_PREEMPTIONS:
            return Decision(
                False, f"Not restarted: it was preempted {_MOST_PREEMPTIONS} times with no newer checkpoint."
            )
        return Decision(True, "after a preemption", replace(budget, preemptions=budget.preemptions + 1))
    assert failure is not None
    if failure.final or failure.kind in ("config", "launch"):
        return Decision(False, "")
    if failure.memory in ("device", "host"):
        if faults.on_oom == "raise":
            return Decision(False, "")
        if not failure.in_step:
            return Decision(False, "Not skipped: it did not happen inside a step of a grug.Worker.")
        if skips >= faults.max_skips:
            return Decision(False, f"Not skipped: faults.max_skips={faults.max_skips} steps are left out already.")
        return Decision(
            True, f"without step {failure.step} (skip {skips + 1} of {faults.max_skips})", budget, failure.step
        )
    if budget.restarts >= faults.max_restarts:
        return Decision(False, f"Not restarted: faults.max_restarts={faults.max_restarts} is used up.")
    if budget.last is not None and _is_repeat(budget.last, failure, seconds):
        return Decision(False, "Not restarted: the same failure happened twice, with no newer checkpoint between.")
    used = budget.restarts + 1
    return Decision(True, f"({used} of {faults.max_restarts})", replace(budget, restarts=used, last=failure))


def _is_repeat(before: Failure, now: Failure, seconds: float) -> bool:
    if now.is_environmental and (now.kind == "storage" or now.step is not None):
        return False
    # Being killed from outside says nothing about the program, unless it happens at the very same step.
    if now.step is None and (seconds > _SHORT_LIFE_SECONDS or now.kind == "killed"):
        return False
    first, second = (_INCIDENTAL.sub("", failure.message) for failure in (before, now))
    return (before.kind, before.step, first) == (now.kind, now.step, second)
