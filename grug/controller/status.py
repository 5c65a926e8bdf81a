"""The state as `status.json` shows it. This visits every rank, so the runner asks for it about once a second."""

from typing import Any

from grug.controller import spares, warnings
from grug.controller.bad_nodes import Standing
from grug.controller.hangs import Doing
from grug.controller.state import ENDING, Kind, Phase, State
from grug.controller.topology import Rank


def run_step(state: State) -> int:
    step = state.attempt.step
    if step is None and state.verdict is None and (snapshot := state.unstored_snapshot) is not None:
        return snapshot.step
    return state.stored_step if step is None else step


def run_status(state: State) -> dict[str, Any]:
    attempt, ledger, pace, step = state.attempt, state.ledger, state.pace, run_step(state)
    metrics, typical = ledger.at(step).metrics, pace.work_seconds or ledger.typical_seconds
    return {
        "state": _run_state(state),
        "name": state.config.run.name,
        "step": step,
        "init_step": state.config.run.init_step,
        "total_steps": state.launch.total_steps,
        "loss": attempt.metrics.get("loss"),
        "metrics": metrics,
        "activity": _activity(state),
        "stepped_at": _rounded(ledger.stepped_at),
        "step_seconds": _rounded(pace.step_seconds, 6),
        "seconds_left": _rounded(_seconds_left(state, step)),
        "goodput": ledger.goodput(typical, state.unix_time),
        "saved_step": state.saved_step,
        "saved_at": _rounded(_saved_at(state)),
        "attempts": attempt.number,
        "resumed_from": attempt.resumed_from,
        "skipped_steps": sorted(state.skipped),
        "snapshot": _snapshot(state),
        "compile_cache": {
            "hits": sum(rank.cache_use.hits for rank in attempt.ranks),
            "misses": sum(rank.cache_use.misses for rank in attempt.ranks),
        },
        "workers": [_worker(rank, state.verdict is None) for rank in attempt.ranks],
        "spare_nodes": _spare_nodes(state),
        "excluded_nodes": _excluded_nodes(state),
        "failure": state.last_failure and state.last_failure.to_json() | {"time": _failed_at(state)},
        "recent_failures": list(ledger.failures),
        "ledger": ledger.to_json(metrics, state.stored_step, typical),
        "launch": state.launch.number,
        "watched": [{"step": step, "path": path} for step, path in sorted(state.markers.items())],
        "warnings": [
            {"kind": kind, "message": warning.message, "since": round(state.launch.epoch + warning.since, 3)}
            for kind, warning in state.warnings.items()
        ],
    }


def _run_state(state: State) -> str:
    if state.phase is Phase.ENDED and state.verdict is not None:
        return state.verdict.outcome.state
    return "running" if state.attempt.started or state.restarted else "pending"


def _rounded(seconds: float | None, digits: int = 3) -> float | None:
    return None if seconds is None else round(seconds, digits)


def _activity(state: State) -> dict[str, Any] | None:
    """What the run is doing, unless that is taking steps."""
    attempt, phase = state.attempt, state.phase
    if phase is Phase.ENDED:
        return None
    if state.verdict is not None:
        doing = Doing("closing", "", state.phase_began)
    elif phase is Phase.STOPPING or phase in ENDING:
        is_failing = attempt.cause is not None or attempt.overdue is not None
        kind = "failing" if is_failing else "stopping" if attempt.noticed_at is not None else "closing"
        doing = Doing(kind, "", attempt.noticed_at or state.phase_began)
    elif phase in (Phase.NEW, Phase.OPENING, Phase.ROLLING_BACK, Phase.PLACING, Phase.STORING):
        doing = Doing("restarting" if state.restarted else "placing", "", state.phase_began)
    elif not _has_stepped(state):
        doing = Doing("restarting" if state.restarted else "starting", "", attempt.began)
    elif busy := attempt.watchdog.doing(0):
        doing = busy
    else:
        return None
    return {"kind": doing.kind, "name": doing.name or None, "since": _rounded(state.launch.epoch + doing.since)}


def _has_stepped(state: State) -> bool:
    """A command whose steps cannot be seen counts as soon as it runs."""
    attempt = state.attempt
    is_unseen = attempt.kind is Kind.COMMAND and state.config.watch.step_pattern is None
    return state.phase is Phase.TRAINING and (attempt.highest_step is not None or is_unseen)


def _seconds_left(state: State, step: int) -> float | None:
    total = state.launch.total_steps
    if total is None or step > total or not _has_stepped(state) or warnings.SILENT in state.warnings:
        return None
    return state.pace.seconds_for(total - step - sum(step < each <= total for each in state.skipped))


def _saved_at(state: State) -> float | None:
    """When its step ended. Of a checkpoint that the ledger does not know, when it was committed."""
    if state.saved_step is None:
        return None
    newest = state.catalog.newest
    return state.ledger.at(state.saved_step).time or (newest.time if newest else None)


def _failed_at(state: State) -> float | None:
    return state.ledger.failures[-1]["time"] if state.ledger.failures else None


def _snapshot(state: State) -> dict[str, Any] | None:
    if (snapshot := state.snapshots.newest) is None or state.phase in (Phase.CLOSING, Phase.ENDED):
        return None
    return {"step": snapshot.step, "bytes": snapshot.size, "copied": len(snapshot.holders) == snapshot.world_size}


def _spare_nodes(state: State) -> list[dict[str, Any]]:
    per_node = state.config.cluster.ranks_per_node
    return [
        {
            "host": held.node.host,
            "address": held.node.address,
            "proven": spares.is_proven(state, held),
            "standbys_ready": held.proof is not None and len(held.proof.standbys) == per_node,
        }
        for held in (state.pool.spares() if state.pool.gang and state.verdict is None else ())
    ]


def _excluded_nodes(state: State) -> list[dict[str, Any]]:
    pool, record = state.pool, state.bad_nodes
    in_use = {held.node.host for held in pool.gang if pool.has(held)} if record.blames else set()
    rows: list[dict[str, Any]] = [
        {"host": name, "cause": "config", "reasons": []} for name in state.config.cluster.exclude_nodes
    ]
    for host, blames in record.blames.items():
        if (standing := record.standing(host)) is Standing.BROKEN or (standing and host not in in_use):
            reasons = [{"time": blame.time, "message": blame.reason} for blame in blames]
            cause = "hardware" if standing is Standing.BROKEN else "failures"
            rows.append({"host": host, "cause": cause, "reasons": reasons})
    return rows


def _worker(rank: Rank, is_live: bool) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "node": rank.node_rank,
        "host": rank.node.host,
        "address": rank.node.address,
        "gpus": rank.gpus,
        "groups": list(rank.groups),
        "pid": rank.pid,
        "step": rank.step,
        "rss_bytes": rank.usage.rss_bytes,
        "peak_rss_bytes": rank.usage.peak_rss_bytes,
        "page_faults": rank.usage.page_faults,
        "training_page_faults": rank.usage.training_page_faults,
        "own_step_seconds": rank.own_seconds.value,
        "save_seconds": rank.save_seconds.value,
        "allocator": rank.allocator,
        "compile_cache": {"hits": rank.cache_use.hits, "misses": rank.cache_use.misses},
        "standby_pid": rank.standby_pid if is_live else None,
    }
