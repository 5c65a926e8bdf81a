"""Which nodes make the gang, and which the spares. Pure functions.

Nodes come in groups that must share a domain: those of an expert group in an NVLink domain, or the hosts of a TPU
slice. Where no such rule holds, a group is one node and domains do not count.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from grug.config.sections.cluster import ClusterConfig
from grug.protocol import NodeInfo

_DOMAIN_LABEL = "ray.io/gpu-domain"


@dataclass(frozen=True)
class Layout:
    sizes: Collection[int]
    """The numbers of nodes that a gang may have."""
    group: int = 1
    in_slices: bool = False
    """A group is all of its domain, in the order of the hosts' positions."""

    def by_domain(self, nodes: Sequence[NodeInfo]) -> dict[str, list[NodeInfo]]:
        """The domains keep the order of their first nodes."""
        domains = defaultdict(list)
        for node in nodes:
            if self.group == 1 or node.domain:
                domains[self.domain_of(node)].append(node)
        return domains

    def domain_of(self, node: NodeInfo) -> str:
        return node.domain if self.group > 1 else ""


def choose_gang(layout: Layout, candidates: Sequence[NodeInfo], previous: Sequence[NodeInfo]) -> list[NodeInfo]:
    """The largest gang that can be had, by node rank, or none. Earlier candidates are preferred.

    As many of the `previous` gang's nodes as possible keep their ranks.
    """
    domains, usable = layout.by_domain(candidates), {node.id: node for node in candidates}
    room = {domain: len(nodes) // layout.group for domain, nodes in domains.items()}
    size = max((size for size in layout.sizes if size <= layout.group * sum(room.values())), default=0)
    places = size // layout.group

    before = [previous[first : first + layout.group] for first in range(0, len(previous), layout.group)]
    staying = [_staying(layout, [usable[node.id] for node in group if node.id in usable]) for group in before]
    kept: dict[int, str] = {}
    # Where two broken groups share a domain, the less broken takes what is left of the other.
    for place in sorted(range(len(before)), key=lambda place: -len(staying[place])):
        if staying[place] and len(kept) < places and room.get(domain := layout.domain_of(staying[place][0])):
            kept[place], room[domain] = domain, room[domain] - 1

    taken = {node.id for place in kept for node in staying[place]}
    unused = {domain: (node for node in nodes if node.id not in taken) for domain, nodes in domains.items()}
    groups = {
        place: [usable[node.id] if node.id in taken else next(unused[domain]) for node in before[place]]
        for place, domain in kept.items()
    }
    # In a smaller gang, the last groups fill the gaps.
    others = [groups.pop(place) for place in sorted(groups) if place >= places]
    others += [[next(unused[domain]) for _ in range(layout.group)] for domain in room for _ in range(room[domain])]
    filling = iter(others)
    chosen = [groups.get(place) or next(filling) for place in range(places)]
    if layout.in_slices:
        chosen = [sorted(group, key=lambda node: node.position) for group in chosen]
    return [node for group in chosen for node in group]


def _staying(layout: Layout, survivors: list[NodeInfo]) -> list[NodeInfo]:
    """Of a group that has had to cross domains, those in the domain that has the most."""
    return survivors if len(survivors) < 2 else max(layout.by_domain(survivors).values(), key=len, default=[])


def is_whole(group_nodes: int, gang: Sequence[NodeInfo]) -> bool:
    return all(node.domain == gang[index - index % group_nodes].domain for index, node in enumerate(gang))


def choose_spares(
    layout: Layout, candidates: Sequence[NodeInfo], gang: Sequence[NodeInfo], wanted: int
) -> list[NodeInfo]:
    """Whole groups, which can stand in for any other, and then single nodes spread over the gang's own domains."""
    in_gang, spares = {node.id for node in gang}, list[NodeInfo]()
    domains = layout.by_domain([node for node in candidates if node.id not in in_gang])
    for nodes in domains.values():
        while len(nodes) >= layout.group and wanted - len(spares) >= layout.group:
            spares += nodes[: layout.group]
            del nodes[: layout.group]
    members = Counter(map(layout.domain_of, gang))
    singles = [(turn, node) for domain in domains if members[domain] for turn, node in enumerate(domains[domain])]
    singles.sort(key=lambda single: single[0])
    return spares + [node for _, node in singles[: wanted - len(spares)]]


def misfits(cluster: ClusterConfig, group_nodes: int, gang: Sequence[NodeInfo]) -> list[str]:
    """Warnings about the placed nodes. `group_nodes` of them hold whole expert groups."""
    if cluster.profile.platform != "gpu":
        return []
    warnings = [
        f"cluster.accelerator={cluster.accelerator}, but the gang has {kind} nodes."
        for kind in sorted({node.accelerator for node in gang if node.accelerator})
        if not cluster.is_accelerator(kind)
    ]
    if 1 < group_nodes <= cluster.profile.nvlink_nodes:
        if not all(node.domain for node in gang):
            warnings.append(f"expert groups may cross NVLink domains. Give each Ray node the label {_DOMAIN_LABEL}.")
        elif not is_whole(group_nodes, gang):
            warnings.append(f"expert groups cross NVLink domains: too few domains have {group_nodes} nodes to give.")
    return warnings
