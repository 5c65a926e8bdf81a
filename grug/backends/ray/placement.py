"""Reserves the gang's nodes, and starts a supervisor for each rank."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from grug.backends.ray import cluster_state, fitting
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
    if "TPU" in bundle:
        group, release = _reserve_slices(cluster, timeout)
    else:
        group = _reserve_nodes(cluster, group_nodes, timeout)
        release = partial(remove_placement_group, group)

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


def _reserve_nodes(cluster: ClusterConfig, group_nodes: int, timeout: PlacementTimeout) -> PlacementGroup:
    def best_selectors() -> list[dict[str, str]]:
        return (
            fitting.selectors(cluster, group_nodes, cluster_state.live_nodes())
            if cluster.profile.platform == "gpu"
            else []
        )

    while True:
        selectors = best_selectors()
        group = placement_group(
            [fitting.bundle_for(cluster)] * cluster.nodes,
            strategy="STRICT_SPREAD",
            bundle_label_selector=selectors if any(selectors) else None,
        )
        while not group.wait(_POLL_SECONDS):
            timeout.check()
            if best_selectors() != selectors:
                remove_placement_group(group)
                break
        else:
            return group


def _reserve_slices(cluster: ClusterConfig, timeout: PlacementTimeout) -> tuple[PlacementGroup, Callable[[], None]]:
    """Ray pins each bundle to its slice and its worker id, so the bundles are in rank order."""
    from ray.util.tpu import SlicePlacementGroup

    reserving = ThreadPoolExecutor(1).submit(
        SlicePlacementGroup,
        str(cluster.topology),
        str(cluster.profile.ray_name),
        resources_per_bundle=fitting.bundle_for(cluster),
        num_slices=cluster.slices,
        head_reservation_timeout_s=None,
    )
    while not wait([reserving], _POLL_SECONDS).done:
        timeout.check()
    slices = reserving.result()
    group = slices.placement_group
    assert group is not None
    while not group.wait(_POLL_SECONDS):
        timeout.check()
    return group, slices.shutdown
