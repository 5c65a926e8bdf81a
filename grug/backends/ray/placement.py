"""Reserves the gang's nodes, and starts a supervisor for each rank."""

import contextlib
import time
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from grug.backends.ray import cluster_state, fitting, slices
from grug.backends.ray.actor import SupervisorActor
from grug.config.hardware import nodes_per_expert_group
from grug.config.resolved import Resolved
from grug.config.sections.cluster import ClusterConfig
from grug.errors import LaunchError
from grug.protocol import NodeInfo

_TRIES = 3
_POLL_SECONDS = 2.0
# An autoscaler that is going to add nodes has asked for them within this time.
_AUTOSCALER_SECONDS = 20.0
# Ray gives a dead node's bundle to a free node within this time.
_REPAIR_SECONDS = 5.0
_REPAIR_POLL_SECONDS = 0.5
# Two are the driver's. The rest are for a peer that sends its snapshot, and one that fetches its own.
_CALLS_AT_ONCE = 8
_ACTOR: Any = ray.remote(SupervisorActor)

Selectors = list[dict[str, str]]
"""For each bundle, the labels that its node must have."""


@dataclass(frozen=True)
class Placement:
    """The nodes that the gang holds and its actors on them, until `release` is called."""

    release: Callable[[], None]
    group: PlacementGroup
    """It has a bundle for each node."""
    actors: list[Any]
    """By rank."""
    nodes: list[NodeInfo]
    warnings: list[str]


class PlacementTimeout:
    """Reports what is missing while the gang waits, and gives up when waiting cannot help."""

    def __init__(self, resolved: Resolved, report: Callable[[str], None], *, placed_before: bool) -> None:
        self._cluster = resolved.config.cluster
        self._timeout = resolved.config.faults.start_timeout
        self._report = report
        self._last_shortage = ""
        self._began = time.monotonic()
        # A cluster that held the gang once may get its node back from an operator or from Kubernetes.
        self._may_grow = placed_before

    def check(self) -> None:
        """Raise a LaunchError if the gang should wait no longer."""
        nodes, waited = cluster_state.live_nodes(), time.monotonic() - self._began
        shortage = fitting.shortage(self._cluster, nodes)
        if waited > self._timeout:
            raise LaunchError(
                f"no room after faults.start_timeout={self._timeout.text()}: {shortage}. "
                "Free or add nodes, or raise the timeout."
            )
        if len(fitting.large_enough(self._cluster, nodes)) < self._cluster.nodes and not self._may_grow:
            self._may_grow = cluster_state.is_growing()
            if waited > _AUTOSCALER_SECONDS and not self._may_grow:
                raise LaunchError(
                    f"this cluster can never place the gang: {shortage}. No autoscaler is adding any. "
                    "Add nodes, or change cluster.nodes, processes_per_node or devices_per_process."
                )
        if shortage != self._last_shortage:
            self._last_shortage = shortage
            self._report(f"waiting for nodes: {shortage}")


def place(resolved: Resolved, timeout: PlacementTimeout) -> Placement:
    """Ray can hand out a node that has just died, so a loss while the supervisors start means another try."""
    for _ in range(_TRIES - 1):
        with contextlib.suppress(ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError):
            return _place_once(resolved, timeout)
    return _place_once(resolved, timeout)


def repair(resolved: Resolved, placement: Placement, lost: Set[int]) -> Placement | None:
    """The placement with new supervisors for the `lost` ranks, or None if no node is free for them now.

    Ray itself moves a dead node's bundle to another node that has the same labels, and leaves the others in place.
    """
    for rank in lost:
        ray.kill(placement.actors[rank])
    actors = [
        _start_actor(resolved.config.cluster, placement.group, rank) if rank in lost else actor
        for rank, actor in enumerate(placement.actors)
    ]
    began, starting = time.monotonic(), [actors[rank].describe.remote() for rank in lost]
    with contextlib.suppress(ray.exceptions.RayError):
        while ray.wait(starting, num_returns=len(starting), timeout=_REPAIR_POLL_SECONDS)[1]:
            has_nodes = placement_group_table(placement.group)["state"] == "CREATED"
            if time.monotonic() - began > (resolved.config.faults.start_timeout if has_nodes else _REPAIR_SECONDS):
                return None
        return _describe(resolved, placement.release, placement.group, actors)
    return None


def _place_once(resolved: Resolved, timeout: PlacementTimeout) -> Placement:
    cluster = resolved.config.cluster
    bundle, group_nodes = fitting.bundle_for(cluster), nodes_per_expert_group(cluster, resolved.mesh)
    in_slices = "TPU" in bundle and cluster.nodes > cluster.slices
    groups = _reserve_slices(cluster, timeout) if in_slices else _reserve_nodes(cluster, group_nodes, timeout)

    def release() -> None:
        for each in groups:
            remove_placement_group(each)

    actors = [_start_actor(cluster, groups[0], rank) for rank in range(cluster.world_size)]
    try:
        return _describe(resolved, release, groups[0], actors)
    except ray.exceptions.RayError:
        release()
        raise


def _start_actor(cluster: ClusterConfig, group: PlacementGroup, rank: int) -> Any:
    bundle, per_node = fitting.bundle_for(cluster), cluster.ranks_per_node
    return _ACTOR.options(
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank // per_node),
        num_cpus=1,
        num_gpus=bundle.get("GPU", 0) // per_node,
        resources={"TPU": bundle["TPU"]} if "TPU" in bundle else {},
        max_concurrency=_CALLS_AT_ONCE,
    ).remote()


def _describe(resolved: Resolved, release: Callable[[], None], group: PlacementGroup, actors: list[Any]) -> Placement:
    cluster, nodes = resolved.config.cluster, []
    described = ray.get([actor.describe.remote() for actor in actors], timeout=resolved.config.faults.start_timeout)
    labels = {node["NodeID"]: node["Labels"] for node in ray.nodes()}
    for first in range(0, len(actors), cluster.ranks_per_node):
        # Ray hands a node's GPUs to its actors in any order. Local ranks get them in the order of their ids.
        gpus = [gpu for each in described[first : first + cluster.ranks_per_node] for gpu in each["gpus"]]
        gpus.sort(key=lambda gpu: (len(gpu), gpu))
        domain = fitting.failure_domain(labels[described[first]["id"]])
        nodes.append(NodeInfo(**described[first] | {"gpus": tuple(gpus), "domain": domain}))
    misfits = fitting.misfits(cluster, nodes_per_expert_group(cluster, resolved.mesh), [labels[n.id] for n in nodes])
    return Placement(release, group, actors, nodes, misfits)


def _reserve_nodes(cluster: ClusterConfig, group_nodes: int, timeout: PlacementTimeout) -> list[PlacementGroup]:
    def best_selectors() -> Selectors:
        on_gpus = cluster.profile.platform == "gpu"
        return fitting.selectors(cluster, group_nodes, cluster_state.live_nodes()) if on_gpus else []

    while True:
        if group := _reserve([fitting.bundle_for(cluster)] * cluster.nodes, best_selectors, timeout):
            return [group]


def _reserve_slices(cluster: ClusterConfig, timeout: PlacementTimeout) -> list[PlacementGroup]:
    """First each slice's head resource, which is how Ray's users claim a slice, and then its hosts in rank order.

    Ray's own SlicePlacementGroup does not serve. Older releases leave the hosts in any order and give up after 100 s,
    and any release may claim a slice that has lost a host, and wait for it beside a whole one.
    """

    def head_selectors() -> Selectors:
        return [slices.head_selector(cluster, cluster_state.live_nodes())] * cluster.slices

    def host_selectors(heads: list[str]) -> Selectors | None:
        return slices.host_selectors(cluster, heads, cluster_state.live_nodes())

    while True:
        if claim := _reserve([slices.head_bundle(cluster)] * cluster.slices, head_selectors, timeout):
            heads = [node for _, node in sorted(placement_group_table(claim)["bundles_to_node_id"].items())]
            bundles = [fitting.bundle_for(cluster)] * cluster.nodes
            if hosts := _reserve(bundles, partial(host_selectors, heads), timeout):
                return [hosts, claim]
            remove_placement_group(claim)
            time.sleep(_POLL_SECONDS)
            timeout.check()


def _reserve(
    bundles: list[dict[str, float]], best_selectors: Callable[[], Selectors | None], timeout: PlacementTimeout
) -> PlacementGroup | None:
    """One node for each bundle. Gives None if there are no selectors to try, or if they change while Ray looks."""
    if (selectors := best_selectors()) is None:
        return None
    group = placement_group(
        bundles, strategy="STRICT_SPREAD", bundle_label_selector=selectors if any(selectors) else None
    )
    while not group.wait(_POLL_SECONDS):
        timeout.check()
        if best_selectors() != selectors:
            remove_placement_group(group)
            return None
    return group
