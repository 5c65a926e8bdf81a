"""Whether and where a gang fits on a cluster's nodes. Pure functions of what Ray reports."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from grug.config.sections.cluster import ClusterConfig
from grug.text import count

NODE_LABEL = "ray.io/node-id"
ACCELERATOR_LABEL = "ray.io/accelerator-type"
DOMAIN_LABELS = ("ray.io/gpu-domain", "nvidia.com/gpu.clique")
POD_TYPE_LABEL = "ray.io/tpu-pod-type"
TOPOLOGY_LABEL = "ray.io/tpu-topology"
SLICE_LABEL = "ray.io/tpu-slice-name"

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Node:
    """A node's resources and labels, as Ray reports them."""

    address: str
    total: Resources
    free: Resources
    labels: Mapping[str, str]
    id: str = ""
    host: str = ""
    port: int = 0
    """Its raylet's."""


def bundle_for(cluster: ClusterConfig) -> dict[str, float]:
    """What the gang needs on each node. A private Ray has the machine to itself, and need not count devices."""
    bundle: dict[str, float] = {"CPU": cluster.ranks_per_node}
    if cluster.profile.platform != "cpu" and not cluster.on_this_machine:
        bundle[cluster.profile.platform.upper()] = cluster.devices_per_node
    return bundle


def holds(resources: Resources, bundle: Resources) -> bool:
    return all(resources.get(name, 0) >= amount for name, amount in bundle.items())


def large_enough(cluster: ClusterConfig, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that would do if they were idle."""
    return [node for node in nodes if holds(node.total, bundle_for(cluster)) and _in_right_slice(cluster, node)]


def _in_right_slice(cluster: ClusterConfig, node: Node) -> bool:
    if cluster.profile.platform != "tpu" or cluster.nodes == cluster.slices:
        return True
    generation = node.labels.get(POD_TYPE_LABEL, "").partition("-")[0]
    return generation == cluster.profile.ray_name and node.labels.get(TOPOLOGY_LABEL) == cluster.topology


def shortage(cluster: ClusterConfig, nodes: Sequence[Node], ours: Set[str] = frozenset()) -> str:
    """What the gang needs and what the cluster has, in words for the user. The run itself holds the nodes in `ours`."""
    bundle, large = bundle_for(cluster), large_enough(cluster, nodes)
    idle = sum(node.id in ours or holds(node.free, bundle) for node in large)
    needs = f"the gang needs {count(cluster.nodes, 'node')} with {_amounts(bundle)} each"
    if cluster.topology:
        needs += f", in {count(cluster.slices, f'{cluster.accelerator} slice')} of {cluster.topology}"
    if len(large) >= cluster.nodes:
        return f"{needs}; {len(large)} are that large, and {idle} of them free"
    shapes = Counter(_amounts({name: node.total.get(name, 0) for name in bundle}) for node in nodes)
    has = ", ".join(f"{number} with {shape}" for shape, number in shapes.most_common(4))
    return f"{needs}, and lacks {cluster.nodes - len(large)}. The cluster has {has}"


def _amounts(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())


def failure_domain(labels: Mapping[str, str]) -> str:
    return next((labels[key] for key in (*DOMAIN_LABELS, SLICE_LABEL) if key in labels), "")


def of_named_kind(cluster: ClusterConfig, nodes: Sequence[Node], ours: Set[str]) -> list[Node]:
    """In a mixed cluster, the nodes whose label names `cluster.accelerator`, unless the gang needs others too."""
    named = [node for node in nodes if cluster.is_accelerator(node.labels.get(ACCELERATOR_LABEL, ""))]
    ids = {node.id for node in named}
    has_others = any(node.id in ours and node.id not in ids for node in nodes)
    is_enough = len(named) >= cluster.nodes or not ours.isdisjoint(ids)
    return named if is_enough and not has_others else list(nodes)
