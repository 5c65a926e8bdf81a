"""Nothing imports this but the plugin registry."""

from dataclasses import dataclass

from support.draccus_recipe import Schedule


@Schedule.register_subclass("cosine")
@dataclass(frozen=True)
class Cosine(Schedule):
    floor: float = 0.1
