"""Telling the supervisors what to run: for this attempt and, with `recovery.standby`, for the next one too."""

from dataclasses import replace
from typing import cast

from grug.controller.state import Kind, State
from grug.controller.topology import Rank
from grug.protocol import Prepare, RankInfo, ReservePort, Standby, StoredConfig, WorkerSpec


def send_prepares(state: State, port: int, *, standby: bool = False) -> None:
    attempt, launch = state.attempt, state.launch
    # The workers' config describes this attempt's nodes, however many the user asked for.
    cluster = replace(state.config.cluster, nodes=attempt.ranks[-1].node_rank + 1)
    spec = WorkerSpec(
        resolved=cast(StoredConfig, replace(state.resolved, config=replace(state.config, cluster=cluster)).to_json()),
        run_dir=launch.run_dir,
        run_id=launch.run_id,
        attempt=attempt.number,
        has_checkpoint=state.catalog.has_any or launch.source is not None,
        skipped=sorted(state.skipped),
        marked_step=attempt.marked_step,
    )
    coordinator, secrets = f"{attempt.ranks[0].node.address}:{port}", dict(state.resolved.secrets)
    for rank in attempt.ranks:
        info = RankInfo(rank.rank, len(attempt.ranks), rank.local_rank, rank.node_rank, coordinator, rank.gpus)
        peer = attempt.peers[rank.rank] if attempt.peers else None
        request = Prepare(info, rank.node.address, spec, secrets, launch.node_env, state.storage_seconds, peer, standby)
        state.send(request, rank.rank)


def keep_standbys(state: State) -> None:
    """Start them once the first step is done, so that they do not slow this start, and again after a `grug set`.

    A process's environment is fixed when it starts, so the next attempt's port is reserved now.
    """
    attempt, standbys = state.attempt, state.attempt.standbys
    if not state.recovery.standby or standbys.resolved is state.resolved or standbys.refused:
        return
    # Any other command has nowhere to wait, and would train beside the worker.
    if attempt.kind is not Kind.WORKER or not attempt.ranks[0].step or attempt.left:
        return
    if standbys.port is not None:
        standbys.resolved = state.resolved
        send_prepares(state, standbys.port, standby=True)
    elif not standbys.asked_for_port:
        standbys.asked_for_port = True
        state.send(ReservePort(), 0)


def refuse_standbys(state: State) -> None:
    if state.recovery.standby and not state.attempt.standbys.refused:
        state.warn(
            "recovery.standby is not used: the command starts JAX before grug.Worker.start(), so a standby would "
            "take the devices from the worker. Move that call ahead of anything that uses a device."
        )
    state.attempt.standbys.refused = True


def standby_changed(state: State, rank: Rank, standby: Standby) -> None:
    rank.standby_pid = standby.pid
    if standby.problem is not None and not state.attempt.standbys.has_warned:
        state.attempt.standbys.has_warned = True
        state.warn(f"rank {rank.rank} has no standby, so the next restart will be slower: {standby.problem}")
