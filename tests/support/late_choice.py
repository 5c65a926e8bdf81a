"""A choice that the module of its registry does not import."""

from dataclasses import dataclass

from support.draccus_recipe import Schedule


@Schedule.register_subclass("late")
@dataclass(frozen=True)
class Late(Schedule):
    pass
