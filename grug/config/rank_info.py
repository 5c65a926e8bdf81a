"""A worker's place in the gang, which with the config and its node's environment decides all that it runs with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    rank: int
    world_size: int
    local_rank: int
    node_rank: int
    coordinator: str | None = None
    """`host:port`. A plan cannot know it, and leaves its placeholders as they are."""
    gpus: str | None = None
    """The GPUs that Ray gave it, with commas between. By default a node's are dealt out in order."""
    groups: tuple[str, ...] = ()
    """Those of `workers` that select it. A plan cannot know the ones that select by host."""
