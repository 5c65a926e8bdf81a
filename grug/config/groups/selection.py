"""Which workers a group selects."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from grug.config.schema import LaunchConfig, workers_of
from grug.config.sections.cluster import ClusterConfig

_SPAN = re.compile(r"([0-9]{1,9})(?: *- *([0-9]{1,9}))?")


@dataclass(frozen=True)
class Selector:
    """A group's `ranks`, `nodes` and `hosts`. None matches every worker."""

    ranks: tuple[range, ...] | None
    nodes: tuple[range, ...] | None
    hosts: tuple[str, ...] | None

    def has_place(self, rank: int, node: int) -> bool:
        return _is_among(rank, self.ranks) and _is_among(node, self.nodes)

    def has_host(self, host: str, address: str) -> bool:
        """By its address, or by its name with or without the domain."""
        names = (host.lower(), host.lower().partition(".")[0], address)
        return self.hosts is None or any(fnmatchcase(name, pattern) for pattern in self.hosts for name in names)

    def places(self, cluster: ClusterConfig) -> list[int]:
        """The ranks that it selects, on whichever hosts."""
        return [rank for rank in range(cluster.world_size) if self.has_place(rank, rank // cluster.ranks_per_node)]


def _is_among(number: int, spans: tuple[range, ...] | None) -> bool:
    return spans is None or any(number in span for span in spans)


def selectors(config: LaunchConfig) -> dict[str, Selector]:
    return {
        name: Selector(spans_in(group.ranks), spans_in(group.nodes), patterns_in(group.hosts))
        for name, group in workers_of(config).items()
    }


def planned_groups(by_name: Mapping[str, Selector], rank: int, node: int) -> tuple[str, ...]:
    """Those that a worker is in, whatever its host."""
    return tuple(name for name, each in by_name.items() if each.hosts is None and each.has_place(rank, node))


def host_groups(by_name: Mapping[str, Selector], host: str, address: str) -> tuple[str, ...]:
    """Those that a host's workers are in, whichever ranks they get."""
    return tuple(
        name
        for name, each in by_name.items()
        if each.ranks is None and each.nodes is None and each.has_host(host, address)
    )


def spans_in(value: Any) -> tuple[range, ...] | None:
    """Raises a ValueError whose message follows the key."""
    if value is None:
        return None
    spans = []
    for word in _words(value):
        if not (match := _SPAN.fullmatch(word)):
            raise ValueError(f"has {word!r}, which is not a number or a range. Write 0, 0-3 or [0, 8-11]")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f"has {word}, which goes down. Write {last}-{first}")
        spans.append(range(first, last + 1))
    return tuple(spans)


def patterns_in(value: Any) -> tuple[str, ...] | None:
    """Raises a ValueError whose message follows the key."""
    if value is None:
        return None
    texts = value if isinstance(value, list | tuple) else [value]
    if listed := next((text for text in texts if re.search(r"\[[^\]]*(\d\d-|-\d\d|,)", text)), None):
        raise ValueError(f"has {listed}, a host list as Slurm writes it. In a pattern, [1-4] stands for one character")
    patterns = tuple(word.lower() for word in _words(value))
    if odd := [pattern for pattern in patterns if not re.fullmatch(r"[\w.:*?!\[\]-]+", pattern)]:
        raise ValueError(f"has {odd[0]!r}, which is not a host name or a pattern such as gpu-07 or rack2-*")
    return patterns


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [word.strip() for item in items for word in str(item).split(",")]
