"""Telling the supervisors what to run: for this attempt and, with `recovery.standby`, for the next one too."""

from dataclasses import replace
from typing import cast

from grug.config.groups.selection import host_groups, selectors
from grug.config.sizes import resized
from grug.controller.pool import HeldNode
from grug.controller.state import Kind, State
from grug.controller.topology import Rank, assign_ranks
from grug.protocol import Prepare, RankInfo, ReservePort, Standby, StoredConfig, WorkerSpec, spare_address


def send_prepares(state: State, port: int, *, standby: bool = False) -> None:
    attempt, spec = state.attempt, _worker_spec(state)
    for rank in attempt.ranks:
        peer = attempt.peers[rank.rank] if attempt.peers else None
        state.send(replace(_prepare(state, spec, rank, port), peer=peer, standby=standby), rank.rank)


def prepare_spare(state: State, held: HeldNode) -> None:
    """As if it were the gang's last node. Its standbys learn their real ranks when they are needed."""
    attempt, cluster, spec = state.attempt, state.config.cluster, _worker_spec(state)
    assert attempt.port is not None
    standby = attempt.kind is Kind.WORKER and not attempt.standbys.refused
    groups = host_groups(selectors(state.config), held.node.host, held.node.address)
    for own, last in zip(assign_ranks(cluster, [held.node]), attempt.ranks[-cluster.ranks_per_node :], strict=True):
        guess = replace(own, rank=last.rank, node_rank=last.node_rank, groups=groups)
        request = _prepare(state, spec, guess, attempt.port)
        address = spare_address(held.number, own.local_rank, cluster.ranks_per_node)
        state.send(replace(request, standby=standby, spare=True), address)


def _worker_spec(state: State) -> WorkerSpec:
    attempt, launch = state.attempt, state.launch
    return WorkerSpec(
        # The workers' config describes this attempt's nodes, however many the user asked for.
        resolved=cast(StoredConfig, resized(state.resolved, len(state.pool.gang)).to_json()),
        run_dir=launch.run_dir,
        run_id=launch.run_id,
        attempt=attempt.number,
        has_checkpoint=state.catalog.has_any or launch.source is not None,
        skipped=sorted(state.skipped),
        marked_step=attempt.marked_step,
    )


def _prepare(state: State, spec: WorkerSpec, rank: Rank, port: int) -> Prepare:
    ranks = state.attempt.ranks
    coordinator = f"{ranks[0].node.address}:{port}"
    info = RankInfo(rank.rank, len(ranks), rank.local_rank, rank.node_rank, coordinator, rank.gpus, rank.groups)
    secrets = dict(state.resolved.secrets)
    return Prepare(info, rank.node.address, spec, secrets, state.launch.node_env, state.storage_seconds)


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
