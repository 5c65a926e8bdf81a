"""Reserves the gang's nodes, and starts a supervisor for each rank."""

import contextlib
import time
from collections.abc import Callable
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

Selectors = list[dict[str, str]]
"""For each bundle, the labels that its node must have."""


@dataclass(frozen=True)
class Placement:
    """The nodes that the gang holds and its actors on them, until `release` is called."""

    release: Callable[[], None]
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


def _place_once(resolved: Resolved, timeout: PlacementTimeout) -> Placement:
    cluster = resolved.config.cluster
    bundle, group_nodes = fitting.bundle_for(cluster), nodes_per_expert_group(cluster, resolved.mesh)
    in_slices = "TPU" in bundle and cluster.nodes > cluster.slices
    groups = _reserve_slices(cluster, timeout) if in_slices else _reserve_nodes(cluster, group_nodes, timeout)
    group = groups[0]

    def release() -> None:
        for each in groups:
            remove_placement_group(each)

    per_node = cluster.ranks_per_node
    actor_class: Any = ray.remote(SupervisorActor)
    options = {
        "num_cpus": 1,
        "num_gpus": bundle.get("GPU", 0) // per_node,
        "resources": {"TPU": bundle["TPU"]} if "TPU" in bundle else {},
        "max_concurrency": 2,
    }
    actors = [
        actor_class.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, node), **options).remote()
        for node in range(cluster.nodes)
        for _ in range(per_node)
    ]
    try:
        described = ray.get([actor.describe.remote() for actor in actors], timeout=resolved.config.faults.start_timeout)
    except ray.exceptions.RayError:
        release()
        raise
    nodes = []
    for first in range(0, len(actors), per_node):
        # Ray hands a node's GPUs to its actors in any order. Local ranks get them in the order of their ids.
        gpus = [gpu for each in described[first : first + per_node] for gpu in each["gpus"]]
        gpus.sort(key=lambda gpu: (len(gpu), gpu))
        nodes.append(NodeInfo(**described[first] | {"gpus": tuple(gpus)}))
    labels = {node["NodeID"]: node["Labels"] for node in ray.nodes()}
    return Placement(release, actors, nodes, fitting.misfits(cluster, group_nodes, [labels[n.id] for n in nodes]))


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
