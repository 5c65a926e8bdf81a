"""A soak's result, stored as soak.json: each policy's figures, and a recommendation if they support one."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grug.config.units import size
from grug.errors import ConfigError
from grug.report.history import Row
from grug.rundir.directory import RunDirectory, encode
from grug.soak.policies import NO_SAVES
from grug.storage import Store
from grug.text import duration

FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "total_seconds": ("total time", duration),
    "median_step_seconds": ("median step", duration),
    "worst_step_seconds": ("worst step", duration),
    "blocked_seconds": ("blocked", duration),
    "peak_rss_bytes": ("peak memory", size),
    "kept_bytes": ("kept between saves", size),
    "page_faults": ("page faults", "{:,.0f}".format),
}

_FILE = "soak.json"
_FORMAT = 1
_STANDARD_ERRORS = 3
# Below these shares a difference is not worth a change, however steady it is.
_LEAST_TIME_SHARE = 0.005
_LEAST_MEMORY_SHARE = 0.05


def store_result(store: Store, head: dict[str, Any], rows: list[Row]) -> dict[str, Any]:
    resident = {r["name"]: statistics.median(t["resident_bytes"] for t in r["trials"]) for r in rows if r["trials"]}
    floor = resident.get(NO_SAVES, min(resident.values(), default=0))
    policies = [row | _spreads(row["trials"], floor) for row in rows]
    result = {"format": _FORMAT, "path": store.url, **head, "policies": policies, "recommendation": recommend(policies)}
    store.write(_FILE, encode(result))
    return result


def read_result(store: Store) -> dict[str, Any] | None:
    """None if `store` is not a soak's folder."""
    folder = RunDirectory(store)
    if folder.store.exists("run.json") or (result := folder.read(_FILE)) is None:
        return None
    if result.get("format") != _FORMAT:
        raise ConfigError(f"{folder.store.path(_FILE)} is not grug's, or is from a later release. Upgrade grug.")
    return result | {"path": folder.url}


def _spreads(trials: Sequence[Mapping[str, float]], floor: float) -> dict[str, dict[str, float]]:
    """The median and range of each figure. Memory counts as kept above `floor`, which a run needs without saves."""
    rows = [{**trial, "kept_bytes": max(trial["resident_bytes"] - floor, 0)} for trial in trials]
    columns = {name: [row[name] for row in rows] for name in FIGURES} if rows else {}
    return {
        name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
        for name, values in columns.items()
    }


def is_clearly_below(lower: Sequence[float], higher: Sequence[float], least_share: float) -> bool:
    """Whether every value of `lower` is below every value of `higher`, by more than their scatter explains."""
    if min(len(lower), len(higher)) < 2 or max(lower) >= min(higher):
        return False
    error = math.sqrt(statistics.variance(lower) / len(lower) + statistics.variance(higher) / len(higher))
    difference = statistics.fmean(higher) - statistics.fmean(lower)
    return difference > max(_STANDARD_ERRORS * error, least_share * statistics.fmean(higher))


def recommend(policies: Sequence[Row]) -> Row:
    """The fastest policy. Among policies whose times differ only by noise, the one that keeps least memory."""
    candidates = [each for each in policies if each["name"] != NO_SAVES and each["trials"] and not each["failures"]]
    failed = [each["name"] for each in policies if each["failures"]]
    if not candidates or (len(candidates) == 1 and not failed):
        return _no_recommendation("There are not two policies with saves to compare.")
    if len(candidates) > 1 and min(len(each["trials"]) for each in candidates) < 2:
        return _no_recommendation("One repeat cannot tell a difference from noise. Raise --repeats.")

    def unbeaten(among: list[Row], figure: str, least_share: float) -> list[Row]:
        return [
            each
            for each in among
            if not any(is_clearly_below(_values(other, figure), _values(each, figure), least_share) for other in among)
        ]

    fastest = unbeaten(candidates, "total_seconds", _LEAST_TIME_SHARE)
    leanest = unbeaten(fastest, "resident_bytes", _LEAST_MEMORY_SHARE)
    configured = next((each for each in policies if not each["overrides"]), None)
    if len(fastest) == len(candidates) and not (configured and configured["failures"]):
        text = "The differences in time are noise, so they are no reason to change."
        if len(leanest) < len(fastest):
            least = min(leanest, key=lambda each: _median(each, "resident_bytes"))
            saving = max(_median(each, "resident_bytes") for each in fastest) - _median(least, "resident_bytes")
            text += f" If memory is short, {least['name']} keeps up to {size(saving)} less in each process."
        return _no_recommendation(text)
    best = configured if configured in leanest else min(leanest, key=lambda each: _median(each, "total_seconds"))
    assert best is not None
    text = f"{best['name']} is recommended"
    if slower := [each for each in candidates if each not in fastest]:
        slowest = max(slower, key=lambda each: _median(each, "total_seconds"))
        gain = 1 - _median(best, "total_seconds") / _median(slowest, "total_seconds")
        text += f": it takes {gain:.1%} less time than {slowest['name']}"
    if tied := [each["name"] for each in fastest if each is not best]:
        text += f". Its time differs from that of {', '.join(tied)} by noise, and none of those keeps clearly less"
    if failed:
        text += f". {', '.join(failed)} failed"
    return {"policy": best["name"], "overrides": best["overrides"], "reason": f"{text}."}


def _no_recommendation(reason: str) -> Row:
    return {"policy": None, "overrides": [], "reason": reason}


def _values(policy: Row, figure: str) -> list[float]:
    return [trial[figure] for trial in policy["trials"]]


def _median(policy: Row, figure: str) -> float:
    return statistics.median(_values(policy, figure))
