"""A group's `env` and `allocator` among the layers of the environment.

The `allocator` settings that are no options of MALLOC_CONF go along as if they were variables, under their dotted keys.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from grug.config.env import malloc_conf
from grug.config.env import settings as env_settings
from grug.config.env.layers import EnvSetting, Layer, Part, merge_settings, text_of
from grug.config.env.secrets import looks_secret
from grug.config.sections.memory import AllocatorConfig
from grug.config.tree import DEFAULT, Leaf, Tree, as_text

_PREFIX = "allocator."
_OUTSIDE_MALLOC_CONF = ("kind", "path", "reuse_large")


def settings_of(groups: Tree, layer: Layer, level: int, problems: list[str]) -> list[EnvSetting]:
    """What the `workers` of one file or override say."""
    settings = []
    for name, group in groups.items():
        if isinstance(group, Leaf):
            continue
        allocator = {key: leaf for key, leaf in group.get("allocator", {}).items() if leaf.value is not None}
        given = env_settings.settings_of(group | {"allocator": allocator}, layer, problems, f"workers.{name}.")
        given += [
            EnvSetting(_PREFIX + key, as_text(leaf.value), leaf.origin, layer)
            for key, leaf in allocator.items()
            if key in _OUTSIDE_MALLOC_CONF
        ]
        for setting in given:
            if looks_secret(setting.name):
                problems.append(
                    f"{setting.origin}: workers.{name}.env.{setting.name} is a secret, which has one value for the "
                    "whole run. Name it in env_from_shell."
                )
            else:
                settings.append(replace(setting, group=name, level=level))
    return settings


def still_in_force(settings: Iterable[EnvSetting], layer: Tree, level: int) -> list[EnvSetting]:
    """Without the groups' settings that this layer takes back, and that merging variables would not."""

    def is_taken_back(setting: EnvSetting) -> bool:
        group = layer.get("workers", {}).get(setting.group, {})
        if isinstance(group, Leaf):
            return True
        key = allocator_key(setting)
        if (own := group.get("allocator", {}).get(key)) is not None and own.value is None:
            return True
        return key in _OUTSIDE_MALLOC_CONF and key in layer.get("allocator", {}) and setting.level < level

    return [setting for setting in settings if setting.group is None or not is_taken_back(setting)]


def allocator_key(setting: EnvSetting) -> str | None:
    """The field of `allocator` that it was given as, if any."""
    if setting.policy:
        return malloc_conf.POLICY[str(setting.value).partition(":")[0]]
    return setting.name.removeprefix(_PREFIX) if setting.name.startswith(_PREFIX) else None


def for_groups(settings: Iterable[EnvSetting], groups: Iterable[str]) -> list[EnvSetting]:
    """The settings that reach a worker in these groups."""
    wanted = {None, *groups}
    return [setting for setting in settings if setting.group in wanted]


def is_variable(name: str) -> bool:
    return not name.startswith(_PREFIX)


def allocator_of(general: AllocatorConfig, settings: Iterable[EnvSetting]) -> AllocatorConfig:
    """With what these settings say besides MALLOC_CONF."""
    given = {each.name.removeprefix(_PREFIX): each.value for each in settings if not is_variable(each.name)}
    return replace(general, **{key: _value(key, text) for key, text in given.items()})


def _value(key: str, text: str | None) -> Any:
    return json.loads(str(text)) if key == "reuse_large" else text


def as_resolved(groups: Tree, settings: list[EnvSetting]) -> Tree:
    """`workers` as the resolved config shows it: each group with only the values that no stronger layer has beaten."""
    return {
        name: group | _own_values(name, group, merge_settings(for_groups(settings, [name])))
        for name, group in groups.items()
        if not isinstance(group, Leaf)
    }


def _own_values(name: str, group: Tree, merged: Mapping[str, tuple[Part, ...]]) -> Tree:
    env: Tree = {}
    allocator = dict.fromkeys(group["allocator"], Leaf(None, DEFAULT))
    for variable, parts in merged.items():
        own = tuple(part for part in parts if part.group == name)
        if own and not is_variable(variable):
            key = variable.removeprefix(_PREFIX)
            allocator[key] = Leaf(_value(key, own[0].value), own[0].origin)
            continue
        if variable == "MALLOC_CONF":
            policy, own = env_settings.split_policy(own)
            allocator |= policy
        if own:
            env[variable] = Leaf(text_of(variable, own), own[-1].origin)
    return {"env": env, "allocator": allocator}
