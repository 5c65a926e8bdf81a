"""What the launcher knows about one rank in one attempt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from grug.config.sections.cluster import ClusterConfig
from grug.protocol import AllocatorSettings, NodeInfo, Usage


@dataclass
class Mean:
    total: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.total, self.count = self.total + value, self.count + 1

    @property
    def value(self) -> float | None:
        return round(self.total / self.count, 6) if self.count else None


@dataclass
class Rank:
    rank: int
    node: int
    host: str
    address: str
    gpus: str | None
    pid: int | None = None
    allocator: AllocatorSettings | None = None
    usage: Usage = field(default_factory=lambda: Usage(0, 0, 0))
    cadence: dict[str, Any] = field(default_factory=dict)
    """The `checkpoint` settings that it has read back after a change."""
    own_seconds: Mean = field(default_factory=Mean)
    save_seconds: Mean = field(default_factory=Mean)
    step: int = 0
    joined: bool = False
    """It is a grug.Worker."""
    left: bool = False
    """Its loop ended in good order."""
    last_lines: list[str] = field(default_factory=list)

    @property
    def node_name(self) -> str:
        return self.host if self.address == "127.0.0.1" else f"{self.host} ({self.address})"

    def to_json(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "node": self.node,
            "host": self.host,
            "address": self.address,
            "gpus": self.gpus,
            "pid": self.pid,
            "step": self.step,
            "rss_bytes": self.usage.rss_bytes,
            "peak_rss_bytes": self.usage.peak_rss_bytes,
            "page_faults": self.usage.page_faults,
            "training_page_faults": self.usage.training_page_faults,
            "own_step_seconds": self.own_seconds.value,
            "save_seconds": self.save_seconds.value,
            "allocator": self.allocator,
        }


def seat_ranks(cluster: ClusterConfig, nodes: Sequence[NodeInfo]) -> list[Rank]:
    """Ranks fill the nodes in order, and take each node's GPUs in order."""
    ranks: list[Rank] = []
    for index, node in enumerate(nodes):
        for first in range(0, cluster.devices_per_node, cluster.devices_per_rank):
            gpus = ",".join(node.gpus[first : first + cluster.devices_per_rank])
            ranks.append(Rank(len(ranks), index, node.host, node.address, gpus or None))
    return ranks
