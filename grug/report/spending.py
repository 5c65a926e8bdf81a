"""Where a run's wall time went."""

from grug.report.history import History

LABELS = {
    "training": "training",
    "saving": "waiting for saves",
    "starting": "starting, restoring and compiling",
    "redone": "steps that were done again",
    "other": "between steps, failing and exiting",
    "stopped": "not running",
}


def wall_seconds(history: History) -> dict[str, float]:
    """The parts of the time from the first attempt's start to the last event."""
    spent = dict.fromkeys(LABELS, 0.0)
    kept = set(map(id, history.steps))
    for span in history.spans:
        whole = span.ended - span.started
        parts = {
            "starting": span.steps[0]["time"] - span.started if span.steps else whole,
            "training": sum(step["seconds"] for step in span.steps[1:] if id(step) in kept),
            "redone": sum(step["seconds"] for step in span.steps[1:] if id(step) not in kept),
            "saving": sum(save["blocked_seconds"] for save in span.saves),
        }
        # A step is rank 0's and a wait is the slowest rank's, so they can overlap a little.
        scale = min(1.0, whole / (sum(parts.values()) or 1))
        for name, seconds in parts.items():
            spent[name] += seconds * scale
        spent["other"] += max(whole - sum(parts.values()), 0)
    if history.spans:
        spent["stopped"] = max(history.spans[-1].ended - history.spans[0].started - sum(spent.values()), 0)
    return spent
