"""The command line that every command shares: positionals, flags and overrides in any order, then `-- COMMAND`."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from grug.config.nearest import nearest
from grug.config.parsing.kinds import fields_of
from grug.config.parsing.overrides import is_value
from grug.config.schema import LaunchConfig
from grug.errors import ConfigError

if TYPE_CHECKING:
    from grug.config.resolved import Resolved


@dataclass(frozen=True)
class Arguments:
    positionals: list[str]
    overrides: list[str]
    command: tuple[str, ...] | None
    flags: dict[str, str | bool]
    every: dict[str, list[str]]
    """All the values of each flag, of which `flags` has the last."""


@dataclass(frozen=True)
class Recipe:
    config: LaunchConfig
    program: str
    """What the user types to run the script."""


RECIPE: ContextVar[Recipe | None] = ContextVar("recipe", default=None)
"""Set while a recipe script owns the command line. Commands meet it only through this module."""


def schema() -> type:
    """The class that this command line's keys belong to."""
    recipe = RECIPE.get()
    return type(recipe.config) if recipe else LaunchConfig


def parse(argv: Sequence[str], *, flags: Mapping[str, bool]) -> Arguments:
    """`flags` maps each of the command's own flags to whether it takes a value."""
    positionals: list[str] = []
    overrides: list[str] = []
    given: dict[str, str | bool] = {}
    every: dict[str, list[str]] = {}
    problems: list[str] = []
    command = None
    own = {flag.replace("_", "-"): flag for flag in (*flags, "--config_path")}
    rest = list(reversed(argv))
    while rest:
        word = rest.pop()
        if word == "--":
            command = tuple(reversed(rest))
            if not command:
                problems.append("Nothing follows `--`. Give a command there, or leave it out.")
            break
        if not word.startswith("-"):
            (overrides if _is_override(word) else positionals).append(word)
            continue
        name, equals, value = word.partition("=")
        flag = own.get(name.replace("_", "-"))
        if flag is None and not (name.startswith("--") and _is_key(name[2:])):
            problems.append(_unknown_flag(name, list(own.values())))
        elif flag is not None and not flags.get(flag, True):
            given[flag] = True
            if equals:
                problems.append(f"{flag} takes no value.")
        elif not equals and not (rest and is_value(rest[-1]) and rest[-1].partition("=")[0] not in own.values()):
            problems.append(f"{name} needs a value. Write {name}=VALUE.")
        else:
            value = value if equals else rest.pop()
            if flag == "--config_path":
                positionals.append(value)
            elif flag is not None:
                given[flag] = value
                every.setdefault(flag, []).append(value)
            else:
                overrides.append(f"{name[2:]}={value}")
    if problems:
        raise ConfigError(*problems)
    return Arguments(positionals, overrides, command, given, every)


def _is_key(name: str) -> bool:
    return "." in name or name.replace("-", "_") in fields_of(schema())


def _is_override(word: str) -> bool:
    # Sweeps leave paths such as lr=0.1.yaml and runs/lr=0.1.
    match = re.match(r"([\w.-]+)=", word)
    return match is not None and (_is_key(match[1]) or not os.path.exists(word))


def _unknown_flag(name: str, flags: list[str]) -> str:
    from grug.config.parsing.reader import nearest_key

    if match := nearest(f"--{name.lstrip('-')}", flags, 0.75):
        return f"Unknown flag {name}. Did you mean {match}?"
    if key := nearest_key(name.lstrip("-").replace("-", "_"), schema()):
        return f"Unknown flag {name}. Did you mean --{key}?"
    return f"Unknown flag {name}. This command takes {', '.join(flags)}."


def resolve(arguments: Arguments) -> "Resolved":
    """Loads the one CONFIG, over the recipe if there is one, and prints its warnings to stderr."""
    from grug.config.loading import Source, load_layers
    from grug.config.parsing.sources import presets

    recipe = RECIPE.get()
    if not (arguments.positionals or recipe):
        raise ConfigError(f"No config is given. Name a file, a URL or a preset: {', '.join(presets())}.")
    if len(arguments.positionals) > 1:
        # The words are not shown, since one may be a secret that a stray space cut from its key.
        raise ConfigError(
            f"One config is expected, and {len(arguments.positionals)} words are neither flags nor overrides. Write "
            "an override as KEY=VALUE, quote a value with spaces, and put a command after `--`."
        )
    sources: Sequence[Source] = [recipe.config, *arguments.positionals] if recipe else arguments.positionals
    resolved = load_layers(sources, arguments.overrides, command=arguments.command)
    for warning in resolved.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return resolved
