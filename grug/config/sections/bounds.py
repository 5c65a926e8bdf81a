"""Limits on a setting's value, attached to its type with `Annotated`, and other notes on a field."""

from dataclasses import dataclass
from typing import Annotated

from grug.config.units import Duration

# In a field's metadata, the key of a setting whose name Python reserves.
KEY = "grug.key"


@dataclass(frozen=True)
class Bounds:
    """The range that a number must lie in. None sets no limit."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None


Positive = Annotated[int, Bounds(at_least=1)]
Count = Annotated[int, Bounds(at_least=0)]
AtLeastZero = Annotated[float, Bounds(at_least=0)]
Timeout = Annotated[Duration, Bounds(above=0)]
