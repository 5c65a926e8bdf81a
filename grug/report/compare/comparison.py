"""`grug compare` as JSON data. docs/guides/comparing.md describes its fields."""

from collections.abc import Iterator, Sequence

import numpy as np

from grug.report.compare import relations
from grug.report.compare.conditions import Conditions, conditions_between, newest_conditions
from grug.report.compare.costs import compare_memory, compare_step_time
from grug.report.compare.differences import differences
from grug.report.compare.metrics import compare_metrics
from grug.report.compare.runs import Run
from grug.report.history import Row
from grug.report.status import LIVE_STATES
from grug.text import count


def compare(runs: Sequence[Run]) -> Row:
    return {"runs": list(map(_describe, runs)), "comparisons": [_compare(runs[0], run) for run in runs[1:]]}


def _describe(run: Run) -> Row:
    return {
        "name": run.status["name"],
        "dir": run.directory.url,
        "state": run.status["state"],
        "step": run.status["step"],
        "parent": run.parent and {"dir": run.parent.dir, "step": run.parent.step},
    }


def _compare(first: Run, run: Run) -> Row:
    relation = relations.relation(first, run)
    steps = first.steps[np.isin(first.steps, run.steps)]
    span = (int(steps[0]), int(steps[-1])) if len(steps) else None
    before, after = (conditions_between(each, *span) if span else newest_conditions(each) for each in (first, run))
    warnings = [*_warnings_of_state(first, run), *_warnings_of_conditions(first, run, before, after)]
    return {
        "dir": run.directory.url,
        "relation": relation,
        "steps": span and {"first": span[0], "last": span[1], "count": len(steps)},
        "skipped_steps": _skipped_by_one(first, run, span[1] if span else 0),
        "differences": differences(before, after, steps, are_related=relation != "unrelated"),
        "metrics": compare_metrics(first.metrics, run.metrics, steps),
        "step_time": compare_step_time(first, run),
        "memory": compare_memory(first, run, steps) if span else None,
        "warnings": [{"kind": kind, "message": text} for kind, text in warnings if span or kind != "other_nodes"],
    }


def _skipped_by_one(first: Run, run: Run, last: int) -> Row:
    """The steps whose batches one run left out and the other trained on."""
    start = max(each.parent.step if each.parent else 0 for each in (first, run))
    old, new = ({step for step in each.status["skipped_steps"] if start < step <= last} for each in (first, run))
    return {"before": sorted(old - new), "after": sorted(new - old)}


def _warnings_of_state(first: Run, run: Run) -> Iterator[tuple[str, str]]:
    doubt = "so the two may not have gone on from the same state"
    for one, other in ((first, run), (run, first)):
        if one.parent and relations.has_left_fork(other, one):
            yield (
                "other_state",
                f"{other.label} has gone back to before the checkpoint of step {one.parent.step:,}, {doubt}",
            )
        if one.status["state"] in LIVE_STATES and one.status["step"] < other.status["step"]:
            yield "live", f"{one.label} is {one.status['state']}, so there will be more steps to compare"
    old, new = first.parent, run.parent
    if old and new and old.id == new.id and old.checkpoint != new.checkpoint:
        yield "other_state", f"they were forked from different checkpoints, {doubt}"


def _warnings_of_conditions(
    first: Run, run: Run, before: list[Conditions], after: list[Conditions]
) -> Iterator[tuple[str, str]]:
    for each, conditions in ((first, before), (run, after)):
        if not conditions:
            yield "no_config", f"{each.label} has no stored launch, so the configs were not compared"
    if all(any(each.settings.get("git.dirty", [False])[0] for each in side) for side in (before, after)):
        yield "uncommitted", "both were launched with uncommitted changes, which are not recorded and may differ"
    old, new = ({host for each in side for host in each.hosts} for side in (before, after))
    if old and (others := new - old):
        nodes = f"{count(len(others), 'node')} that {first.label} did not"
        yield "other_nodes", f"{run.label} ran on {nodes}, which alone can change the step time"
