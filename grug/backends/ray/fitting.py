"""Whether and where a gang fits on a cluster's nodes. Pure functions of what Ray reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grug.config.sections.cluster import ClusterConfig
from grug.text import count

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


def shortage(cluster: ClusterConfig, nodes: Sequence[Node]) -> str:
    """What the gang needs and what the cluster has, in words for the user."""
    bundle, large = bundle_for(cluster), large_enough(cluster, nodes)
    idle = sum(holds(node.free, bundle) for node in large)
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


def domain_of(labels: Mapping[str, str]) -> tuple[str, str] | None:
    return next(((key, labels[key]) for key in DOMAIN_LABELS if key in labels), None)


def failure_domain(labels: Mapping[str, str]) -> str:
    return next((labels[key] for key in (*DOMAIN_LABELS, SLICE_LABEL) if key in labels), "")


def selectors(cluster: ClusterConfig, group_nodes: int, nodes: Sequence[Node]) -> list[dict[str, str]]:
    """For each of the gang's nodes, the labels that it must have, as far as the cluster can meet them.

    Each run of `group_nodes` nodes holds whole expert groups, and so gets one NVLink domain.
    """
    candidates, common = large_enough(cluster, nodes), {}
    named = [node for node in candidates if cluster.accelerator.upper() in node.labels.get(ACCELERATOR_LABEL, "")]
    if cluster.nodes <= len(named) < len(candidates):
        kinds = ",".join(sorted({node.labels[ACCELERATOR_LABEL] for node in named}))
        candidates, common = named, {ACCELERATOR_LABEL: f"in({kinds})"}
    if 1 < group_nodes <= cluster.profile.nvlink_nodes:
        for pool in ([node for node in candidates if holds(node.free, bundle_for(cluster))], candidates):
            sizes = Counter(domain for node in pool if (domain := domain_of(node.labels)))
            places = [domain for domain, size in sorted(sizes.items()) for _ in range(size - size % group_nodes)]
            if len(places) >= cluster.nodes:
                return [common | dict([domain]) for domain in places[: cluster.nodes]]
    return [common] * cluster.nodes


def misfits(cluster: ClusterConfig, group_nodes: int, labels: Sequence[Mapping[str, str]]) -> list[str]:
    """Warnings about the placed nodes, whose labels are given in rank order."""
    if cluster.profile.platform != "gpu":
        return []
    kinds = {each[ACCELERATOR_LABEL] for each in labels if ACCELERATOR_LABEL in each}
    warnings = [
        f"cluster.accelerator={cluster.accelerator}, but the gang has {kind} nodes."
        for kind in sorted(kinds)
        if cluster.accelerator.upper() not in kind
    ]
    domains = [domain_of(each) for each in labels]
    if 1 < group_nodes <= cluster.profile.nvlink_nodes:
        if None in domains:
            warnings.append(f"expert groups may cross NVLink domains. Give each Ray node the label {DOMAIN_LABELS[0]}.")
        elif any(domain != domains[index - index % group_nodes] for index, domain in enumerate(domains)):
            warnings.append(f"expert groups cross NVLink domains: too few domains have {group_nodes} nodes to give.")
    return warnings
