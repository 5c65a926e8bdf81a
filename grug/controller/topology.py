"""Which node holds which rank in one attempt, and what the controller knows about each rank."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from grug.config.sections.cluster import ClusterConfig
from grug.protocol import AllocatorSettings, CacheUse, NodeInfo, Usage


@dataclass(slots=True)
class Mean:
    total: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1

    @property
    def value(self) -> float | None:
        return round(self.total / self.count, 6) if self.count else None


@dataclass(slots=True)
class Rank:
    rank: int
    local_rank: int
    node_rank: int
    node: NodeInfo
    gpus: str | None
    groups: tuple[str, ...] = ()
    """Those of the config's `workers` that select it."""
    pid: int | None = None
    allocator: AllocatorSettings | None = None
    usage: Usage = field(default_factory=lambda: Usage(0, 0, 0))
    own_seconds: Mean = field(default_factory=Mean)
    """The time of a step, less the wait for devices and peers."""
    save_seconds: Mean = field(default_factory=Mean)
    cache_use: CacheUse = field(default_factory=lambda: CacheUse(0, 0))
    standby_pid: int | None = None
    step: int = 0
    was_busy: bool = False
    """It has had a phase, a compile or a wait for a save since its last step."""
    joined: bool = False
    """It has called `grug.Worker.start()`."""
    last_lines: Sequence[str] = ()

    @property
    def node_name(self) -> str:
        node = self.node
        return node.host if node.address == "127.0.0.1" else f"{node.host} ({node.address})"


def assign_ranks(cluster: ClusterConfig, nodes: Sequence[NodeInfo]) -> list[Rank]:
    """Ranks fill the nodes in order, and take each node's GPUs in order. The nodes decide the world size."""
    ranks: list[Rank] = []
    for node_rank, node in enumerate(nodes):
        for local_rank in range(cluster.ranks_per_node):
            first = local_rank * cluster.devices_per_rank
            gpus = ",".join(node.gpus[first : first + cluster.devices_per_rank])
            ranks.append(Rank(len(ranks), local_rank, node_rank, node, gpus or None))
    return ranks


def assign_peers(cluster: ClusterConfig, nodes: Sequence[NodeInfo]) -> list[int]:
    """For each rank, the one that keeps copies of its snapshots. Each node keeps those of exactly one other.

    With the nodes in the order of their domains, a shift by the size of the largest leaves the fewest in their own.
    """
    if len(nodes) == 1:
        return []
    order = sorted(range(len(nodes)), key=lambda index: nodes[index].domain)
    largest = max(Counter(node.domain for node in nodes).values())
    shift = largest if largest < len(nodes) else 1
    peer_of = {node: order[(place + shift) % len(nodes)] for place, node in enumerate(order)}
    per_node = cluster.ranks_per_node
    return [peer_of[node] * per_node + local for node in range(len(nodes)) for local in range(per_node)]
