"""Settings for what happens when something goes wrong."""

from dataclasses import dataclass
from typing import Annotated, Literal

from grug.config.bounds import Bounds, Count
from grug.config.units import Duration

Timeout = Annotated[Duration, Bounds(above=0)]


@dataclass(frozen=True)
class FaultsConfig:
    """Deadlines, and what to do about a failure."""

    on_oom: Literal["raise", "skip"] = "raise"
    """When a step runs out of memory: end the run, or restart with that step left out on all ranks."""
    max_skips: Count = 10
    """The most steps that the whole run may leave out."""
    max_restarts: Count = 3
    """The most restarts in a row with no newer checkpoint between them. Preemptions do not count."""
    start_timeout: Timeout = Duration(30 * 60)
    """The deadline for getting nodes; then for starting, restoring and the first step; and for each compile."""
    step_timeout: Timeout = Duration(15 * 60)
    """The deadline for each later step, and for exiting after the last."""
    save_timeout: Timeout = Duration(60 * 60)
    """The deadline for a save, and for a command to exit once it is told to stop."""
