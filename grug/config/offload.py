"""Settings for what lives in host memory."""

from dataclasses import dataclass

from grug.config.units import ByteSize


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
