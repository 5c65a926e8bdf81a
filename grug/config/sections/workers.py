"""Settings for groups of workers that have an environment of their own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from grug.config.sections.bounds import Positive
from grug.config.sections.memory import DecayMs

# draccus tries a union's members in order, and would make text of a list.
Numbers = list[int | str] | int | str


@dataclass(frozen=True)
class GroupAllocatorConfig:
    """The `allocator` settings that differ for these workers. Null keeps the general value."""

    kind: Literal["jemalloc", "system"] | None = None
    """As `allocator.kind`."""
    path: str | None = None
    """As `allocator.path`."""
    dirty_decay_ms: DecayMs | None = None
    """As `allocator.dirty_decay_ms`."""
    muzzy_decay_ms: DecayMs | None = None
    """As `allocator.muzzy_decay_ms`."""
    arenas: Positive | None = None
    """As `allocator.arenas`."""
    background_thread: bool | None = None
    """As `allocator.background_thread`."""
    reuse_large: bool | None = None
    """As `allocator.reuse_large`."""


@dataclass(frozen=True)
class WorkerGroupConfig:
    """The workers that match each of `ranks`, `nodes` and `hosts` that is given."""

    ranks: Numbers | None = None
    """Such as 0, 0-3 or [0, 8-11]."""
    nodes: Numbers | None = None
    """Places in the gang, from 0, written as `ranks` are. A node that replaces another takes its place."""
    hosts: list[str] | str | None = None
    """Host names or addresses, with *, ? and [...] as in a shell."""
    env: Mapping[str, str | None] = field(default_factory=dict)
    """Variables for these workers, over the general `env`. Null removes a variable."""
    allocator: GroupAllocatorConfig = field(default_factory=GroupAllocatorConfig)
