"""What one trial measured, and the spread over a policy's repeats."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from grug.config.units import size
from grug.errors import ConfigError
from grug.report.history import History, Row, felt_seconds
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


def measure(history: History, workers: Sequence[Row]) -> Row:
    """Start-up and the first step, which compiles, are left out of all but the peak."""
    if len(history.steps) < 2:
        raise ConfigError(
            "the trial reported fewer than two steps, so there is nothing to compare. "
            "A command needs grug.Worker, or a watch.step_pattern that matches its output."
        )
    first, last = history.steps[0], history.steps[-1]
    seconds = [felt_seconds(step) for step in history.warm_steps]
    # Training does not go on after the last step, so it cannot have waited for that one's save.
    saves = [save for save in history.saves if save["step"] < last["step"]]
    samples = [sample for sample in history.memory if first["time"] <= sample["time"] <= last["time"]]
    # Before the first save nothing can have been kept.
    resident = [save["resident_bytes"] for save in history.saves[1:]] or [max(each["mib"]) << 20 for each in samples]
    return {
        "total_seconds": sum(seconds),
        "median_step_seconds": statistics.median(seconds),
        "worst_step_seconds": max(seconds),
        "blocked_seconds": sum(save["blocked_seconds"] for save in saves),
        "peak_rss_bytes": max(worker["peak_rss_bytes"] for worker in workers),
        "resident_bytes": statistics.median(resident) if resident else max(worker["rss_bytes"] for worker in workers),
        "page_faults": sum(worker["training_page_faults"] for worker in workers),
        "saves": len(history.saves),
    }


def spreads(trials: Sequence[Mapping[str, float]], floor: float) -> dict[str, dict[str, float]]:
    """`floor` is the resident memory that a run needs anyway."""
    rows = [{**trial, "kept_bytes": max(trial["resident_bytes"] - floor, 0)} for trial in trials]
    columns = {name: [row[name] for row in rows] for name in FIGURES} if rows else {}
    return {
        name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
        for name, values in columns.items()
    }
