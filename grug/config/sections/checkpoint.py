"""Settings for when to save, and what to keep."""

from dataclasses import dataclass

from grug.config.sections.bounds import Positive, Timeout
from grug.config.units import ByteSize


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save, and what to keep."""

    every_steps: Positive | None = 20
    """Save at multiples of this step. Null turns this trigger off."""
    every_time: Timeout | None = None
    """Save when this long has passed since the last save began. Null turns this trigger off."""
    at_end: bool = True
    """Save the last step. Turn it off only for a run whose result you do not need."""
    keep_last: Positive = 2
    """How many of the newest checkpoints stay, permanent ones included."""
    keep_every_steps: Positive | None = None
    """Save at multiples of this step too, and keep those checkpoints for good."""
    staging_per_process: ByteSize = ByteSize(16 * 2**30)
    """The most host memory that a save in flight takes in each process."""
