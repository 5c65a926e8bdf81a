"""What opening the data needs of the other ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Gang:
    """By default, one process alone."""

    rank: int = 0
    size: int = 1
    ranks_per_node: int = 1
    exchange: Callable[[str, Any], list[Any]] = lambda topic, value: [value] if value else []
    """As in `grug.worker.exchange`: waits for all ranks, and gives each value that is not empty."""
    working: Callable[[], AbstractContextManager[None]] = nullcontext
    """A block with a deadline of its own."""

    @property
    def local_rank(self) -> int:
        return self.rank % self.ranks_per_node

    def wait(self, topic: str) -> None:
        self.exchange(topic, None)
