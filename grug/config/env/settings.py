"""Gathers what the config, the shell and the command line say about the environment."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from grug.config.env import malloc_conf, variables
from grug.config.env.layers import EnvSetting, Layer, Part, is_banned, is_captured, merge_settings, text_of
from grug.config.env.placeholders import EXPORTED
from grug.config.env.secrets import MASK, looks_secret
from grug.config.tree import NOT_UNICODE, SHELL, Leaf, Tree, is_unicode

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def settings_of(tree: Tree, layer: Layer, problems: list[str], prefix: str = "") -> list[EnvSetting]:
    """The `env` of one file, override or group, and its `allocator` policy as options of MALLOC_CONF."""
    allocator = tree.get("allocator", {})
    settings = [
        EnvSetting("MALLOC_CONF", malloc_conf.option_text(option, leaf.value), leaf.origin, layer, policy=True)
        for option, name in malloc_conf.POLICY.items()
        if (leaf := allocator.get(name))
    ]
    for name, leaf in tree.get("env", {}).items():
        if not _NAME.fullmatch(name):
            shown = name.partition("=")[0]
            problems.append(
                f"{leaf.origin}: {prefix}env has the name {shown!r}. Write NAME: VALUE, with letters, digits and _."
            )
        elif name in EXPORTED:
            problems.append(f"{leaf.origin}: {prefix}env.{name} is set by grug for each worker. Use another name.")
        else:
            settings.append(EnvSetting(name, leaf.value, leaf.origin, layer))
    return settings


def shell_settings(shell: Mapping[str, str], names: Iterable[str], *, only_named: bool) -> list[EnvSetting]:
    """The shell's values of `names` and, unless `only_named`, of the variables that are captured by default."""
    wanted = {name for name in names if not is_banned(name)}
    return [
        EnvSetting(name, shell[name], SHELL, Layer.SHELL)
        for name in sorted(shell)
        if name in wanted or (is_captured(name) and not only_named)
    ]


def value_problems(settings: Iterable[EnvSetting]) -> list[str]:
    """Malformed flags and options in one layer, and an option that the layer gives two values."""
    problems = []
    as_setting: dict[tuple[str | None, str], EnvSetting] = {}
    as_option: dict[tuple[str | None, str], tuple[str, str]] = {}
    for setting in settings:
        text = setting.value or ""
        found = variables.flag_problems(setting.name, text)
        if not is_unicode(text):
            found = [f"{setting.name} {NOT_UNICODE}"]
        elif setting.policy:
            as_setting[setting.group, text.partition(":")[0]] = setting
        elif setting.name == "MALLOC_CONF":
            found = malloc_conf.option_problems(text)
            pieces = variables.split(setting.name, text)
            as_option |= {(setting.group, piece.key): (piece.text, setting.origin) for piece in pieces}
        problems += [f"{setting.origin}: {problem}{'' if problem.endswith('?') else '.'}" for problem in found]
    for option, setting in as_setting.items():
        if option in as_option and as_option[option][0] != setting.value and setting.layer != Layer.DEFAULT:
            text, origin = as_option[option]
            problems.append(
                f"{origin}: MALLOC_CONF has {text}, but allocator.{malloc_conf.POLICY[option[1]]} is "
                f"{str(setting.value).partition(':')[2]} ({setting.origin}). They are one setting: give it once."
            )
    return problems


@dataclass(frozen=True)
class MergedEnv:
    """The environment's share of a `Resolved`."""

    settings: tuple[EnvSetting, ...]
    """With masks for the values of secrets."""
    secrets: dict[str, str]
    tree: Tree
    """`env`, `env_from_shell` and `allocator`, as the resolved config shows them."""


def split_policy(parts: Sequence[Part]) -> tuple[Tree, tuple[Part, ...]]:
    """Of MALLOC_CONF, the options that are `allocator` settings, as those, and the other options."""
    allocator = {
        field: Leaf(value, part.origin)
        for part in parts
        for field, value in malloc_conf.policy_values([(part.key, part.value or "")]).items()
    }
    return allocator, tuple(part for part in parts if part.key not in malloc_conf.POLICY)


def merge_env(settings: list[EnvSetting], from_shell: Leaf, *, jemalloc: bool, problems: list[str]) -> MergedEnv:
    """Merges the layers, sets secrets aside, and reads the allocator policy back from MALLOC_CONF."""
    env: Tree = {}
    allocator: Tree = {}
    secrets: dict[str, str] = {}
    general = [setting for setting in settings if setting.group is None]
    merged = merge_settings(setting for setting in general if jemalloc or not setting.policy)
    last = {setting.name: setting for setting in general if not setting.policy}
    for name, parts in merged.items():
        if name == "MALLOC_CONF" and jemalloc:
            allocator, parts = split_policy(parts)
            if not parts:
                if name in last and last[name].value is None:
                    env[name] = Leaf(None, last[name].origin)
                continue
        text = text_of(name, parts)
        if looks_secret(name) and text is not None:
            secrets[name] = text
        else:
            env[name] = Leaf(text, last[name].origin)
    for name in from_shell.value:
        if not _NAME.fullmatch(name):
            problems.append(f"{from_shell.origin}: env_from_shell takes names alone, such as WANDB_API_KEY.")
        elif is_banned(name):
            problems.append(
                f"{from_shell.origin}: env_from_shell names {name}, which describes the launching process and never "
                f"passes to workers. To give them a value, set env.{name}."
            )
        elif name not in merged:
            problems.append(f"{from_shell.origin}: env_from_shell names {name}, which this shell lacks. Export it.")
    names = list(dict.fromkeys([*from_shell.value, *secrets]))
    return MergedEnv(
        tuple(replace(s, value=MASK) if looks_secret(s.name) and s.value is not None else s for s in settings),
        secrets,
        {"env": env, "env_from_shell": Leaf(names, from_shell.origin), "allocator": allocator},
    )
