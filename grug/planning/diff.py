"""What differs between two resolved configs, in their settings and in their workers' environment."""

import json
from dataclasses import dataclass, replace
from typing import Any

from grug.config.env.passwords import mask_passwords
from grug.config.parsing.kinds import Kind
from grug.config.parsing.written import in_units
from grug.config.resolved import Resolved
from grug.config.schema import workers_of
from grug.config.tree import flatten
from grug.planning.plan import planned_parts

Given = tuple[Any, str]
"""A value and its origin."""


@dataclass(frozen=True)
class Change:
    """One value that differs, and where each side got it from."""

    key: str
    """A setting, or `env.NAME`, followed by the flag or option where the variable merges."""
    before: Any
    after: Any
    """None on the side that lacks it."""
    before_origin: str | None
    after_origin: str | None

    def __str__(self) -> str:
        return f"{self.key}: {side_text(self.before, self.before_origin)} -> {side_text(self.after, self.after_origin)}"


def changes(before: Resolved, after: Resolved) -> list[Change]:
    old, new = _values_and_origins(before), _values_and_origins(after)
    absent = (None, None)
    return [
        Change(key, was[0], now[0], was[1], now[1])
        for key in dict.fromkeys([*new, *old])
        # A variable that is removed differs from one that is left to the node.
        if (was := old.get(key, absent))[0] != (now := new.get(key, absent))[0] or (key in old) != (key in new)
    ]


def written_changes(before: Resolved, after: Resolved) -> list[Change]:
    """As `changes`, with sizes and durations as people write them."""
    # A stored config comes without the user's class, which the other side may have.
    schema = max(type(before.config), type(after.config), key=lambda cls: len(cls.__mro__))
    old, new = (dict(flatten(written_config(each, schema))) for each in (before, after))
    return [
        each
        if each.key.startswith("env.")
        else replace(each, before=old.get(each.key, each.before), after=new.get(each.key, each.after))
        for each in changes(before, after)
    ]


def written_config(resolved: Resolved, schema: type) -> dict[str, Any]:
    """The config for a person to read: with passwords masked, and with units where `schema` has them."""
    return dict(in_units(mask_passwords(resolved.plain_config()), Kind("section", schema)))


def _values_and_origins(resolved: Resolved) -> dict[str, Given]:
    settings = given_settings(resolved)
    if resolved.config.run.command is not None:
        settings = {key: given for key, given in settings.items() if not key.startswith("trainer.")}
    return settings | planned_variables(resolved)


def given_settings(resolved: Resolved) -> dict[str, Given]:
    """Every setting but `env`, with the mesh as one."""
    # A stored config lacks its passwords, so they are not compared.
    config = mask_passwords(resolved.plain_config())
    del config["env"]
    for name in workers_of(resolved.config):
        # In a group, null stands for a setting that it does not have.
        group = config["workers"][name]
        group["allocator"] = {key: value for key, value in group["allocator"].items() if value is not None}
        config["workers"][name] = {key: value for key, value in group.items() if value is not None}
    config["mesh"] = " ".join(f"{axis}={size}" for axis, size in resolved.mesh.items())
    mesh_origins = dict.fromkeys(resolved.origins.get(f"mesh.{axis}", "default") for axis in resolved.mesh)
    origins = {**resolved.origins, "mesh": ", ".join(mesh_origins)}
    return {key: (value, origins.get(key, "default")) for key, value in flatten(config)}


def planned_variables(resolved: Resolved) -> dict[str, Given]:
    """Each variable, or each flag or option of one that merges, with its placeholders still in place."""
    return {
        variable_key(name, part.key): (mask_passwords(part.value), part.origin)
        for name, parts in sorted(planned_parts(resolved).items())
        for part in parts
    }


def variable_key(name: str, part: str) -> str:
    return f"env.{name} {part}".rstrip()


def side_text(value: Any, origin: str | None) -> str:
    """One side of a change, such as `0.003 (hero.yaml:14)`."""
    if origin is None:
        return "not set"
    plain = isinstance(value, str) and value and value.isprintable() and value == value.strip()
    return f"{value if plain else json.dumps(value)} ({origin})"
