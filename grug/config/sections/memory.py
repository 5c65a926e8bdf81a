"""Settings for host memory: what is offloaded to it, how much a trainer needs, and its allocator."""

from dataclasses import dataclass
from typing import Annotated, Literal

from grug.config.sections.bounds import Bounds, Positive
from grug.config.units import ByteSize

DecayMs = Annotated[int, Bounds(at_least=-1)]


@dataclass(frozen=True)
class OffloadConfig:
    """What to keep in pinned host memory instead of on the device."""

    optimizer: bool = False
    """The optimizer's state."""
    master_weights: bool = False
    """The float32 weights."""
    activations: bool = False
    """Each layer's input, between the forward and the backward pass."""


@dataclass(frozen=True)
class MemoryConfig:
    """The sizes of your own trainer, for the forecast of host memory. The built-in trainer's are worked out."""

    checkpoint: ByteSize | None = None
    """The whole of one checkpoint, over all processes."""
    offloaded_per_process: ByteSize | None = None
    """What each process keeps in host memory. Null means nothing."""
    runtime_per_process: ByteSize | None = None
    """Everything else in each process: Python, JAX, compiling and data. Null takes a typical figure."""


@dataclass(frozen=True)
class AllocatorConfig:
    """Each worker's host memory allocator."""

    kind: Literal["jemalloc", "system"] = "jemalloc"
    """`system` preloads nothing."""
    path: str | None = None
    """The jemalloc library on each node. Null takes the system's, then the copy in Ray's wheel."""
    dirty_decay_ms: DecayMs = 10_000
    """How long freed pages stay ready for reuse. 0 returns them at once, and -1 never."""
    muzzy_decay_ms: DecayMs = 0
    """How long purged pages stay lazily freed before they are given up."""
    arenas: Positive = 2
    """How many arenas. Fewer strand less memory."""
    background_thread: bool = True
    """Purge in jemalloc's own threads, not inside the trainer's calls."""
    reuse_large: bool = True
    """Apply the decay to buffers over 8 MiB too, which jemalloc otherwise returns at once."""
