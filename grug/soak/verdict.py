"""Which policy to recommend, if the measurements can tell."""

import math
import statistics
from collections.abc import Sequence

from grug.config.units import size
from grug.report.history import Row
from grug.soak.policies import NO_SAVES

_STANDARD_ERRORS = 3
# Below these shares a difference is not worth a change, however steady it is.
_LEAST_TIME_SHARE = 0.005
_LEAST_MEMORY_SHARE = 0.05


def is_clearly_below(lower: Sequence[float], higher: Sequence[float], least_share: float) -> bool:
    """Every repeat is below every one of the other's, by more than their scatter explains."""
    if min(len(lower), len(higher)) < 2 or max(lower) >= min(higher):
        return False
    error = math.sqrt(statistics.variance(lower) / len(lower) + statistics.variance(higher) / len(higher))
    difference = statistics.fmean(higher) - statistics.fmean(lower)
    return difference > max(_STANDARD_ERRORS * error, least_share * statistics.fmean(higher))


def recommend(policies: Sequence[Row]) -> Row:
    """The fastest policy or, among those that are as fast as far as can be told, the one that keeps least."""
    sound = [each for each in policies if each["name"] != NO_SAVES and each["trials"] and not each["failures"]]
    failed = [each["name"] for each in policies if each["failures"]]
    if not sound or (len(sound) == 1 and not failed):
        return _nothing("There are not two policies with saves to compare.")
    if len(sound) > 1 and min(len(each["trials"]) for each in sound) < 2:
        return _nothing("One repeat cannot tell a difference from noise. Raise --repeats.")

    def unbeaten(among: list[Row], figure: str, least_share: float) -> list[Row]:
        return [
            each
            for each in among
            if not any(is_clearly_below(_all(other, figure), _all(each, figure), least_share) for other in among)
        ]

    fastest = unbeaten(sound, "total_seconds", _LEAST_TIME_SHARE)
    leanest = unbeaten(fastest, "resident_bytes", _LEAST_MEMORY_SHARE)
    present = next((each for each in policies if not each["overrides"]), None)
    if len(fastest) == len(sound) and not (present and present["failures"]):
        text = "The differences in time are noise, so they are no reason to change."
        if len(leanest) < len(fastest):
            least = min(leanest, key=lambda each: _median(each, "resident_bytes"))
            saving = max(_median(each, "resident_bytes") for each in fastest) - _median(least, "resident_bytes")
            text += f" If memory is short, {least['name']} keeps up to {size(saving)} less in each process."
        return _nothing(text)
    best = present if present in leanest else min(leanest, key=lambda each: _median(each, "total_seconds"))
    assert best is not None
    text = f"{best['name']} is recommended"
    if slower := [each for each in sound if each not in fastest]:
        slowest = max(slower, key=lambda each: _median(each, "total_seconds"))
        gain = 1 - _median(best, "total_seconds") / _median(slowest, "total_seconds")
        text += f": it takes {gain:.1%} less time than {slowest['name']}"
    if tied := [each["name"] for each in fastest if each is not best]:
        text += f". Its time differs from that of {', '.join(tied)} by noise, and none of those keeps clearly less"
    if failed:
        text += f". {', '.join(failed)} failed"
    return {"policy": best["name"], "overrides": best["overrides"], "reason": f"{text}."}


def _nothing(reason: str) -> Row:
    return {"policy": None, "overrides": [], "reason": reason}


def _all(policy: Row, figure: str) -> list[float]:
    return [trial[figure] for trial in policy["trials"]]


def _median(policy: Row, figure: str) -> float:
    return statistics.median(_all(policy, figure))
