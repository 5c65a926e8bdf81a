"""Parses a command line against a command's declaration, and loads the config that it names."""

import os
import re
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from grug.cli.commands import Command, Flag, Overrides, Target
from grug.cli.printing import warn
from grug.config.nearest import nearest
from grug.config.parsing.kinds import fields_of
from grug.config.parsing.overrides import is_value, split_overrides
from grug.config.schema import LaunchConfig
from grug.errors import ConfigError

if TYPE_CHECKING:
    from grug.config.resolved import Resolved

_CONFIG_PATH = Flag("--config_path", "draccus's way to give the positional argument", metavar="CONFIG")


@dataclass(frozen=True)
class Arguments:
    """A parsed command line."""

    positionals: list[str]
    overrides: list[str] = field(default_factory=list)
    """Each as KEY=VALUE."""
    worker_command: tuple[str, ...] | None = None
    """What follows `--`."""
    flag_values: dict[str, list[Any]] = field(default_factory=dict)
    """Every value of each flag that was given, in order. A flag that takes no value has True."""

    @property
    def flags(self) -> dict[str, Any]:
        """The last value of each flag that was given."""
        return {name: values[-1] for name, values in self.flag_values.items()}

    @property
    def overridden_keys(self) -> set[str]:
        return {key for key, _ in split_overrides(self.overrides, [])}


@dataclass(frozen=True)
class Recipe:
    """A Python script's config, which stands in for CONFIG on that script's command line."""

    config: LaunchConfig
    program: str
    """What the user types to run the script."""


RECIPE: ContextVar[Recipe | None] = ContextVar("recipe", default=None)
"""Set while `grug.main` handles a script's command line."""


def schema() -> type:
    """The config class that this command line's keys belong to."""
    recipe = RECIPE.get()
    return type(recipe.config) if recipe else LaunchConfig


def parse(command: Command, argv: Sequence[str]) -> Arguments:
    """Positionals, flags and overrides may come in any order. `resolve` checks the number of configs."""
    if command.overrides is Overrides.NONE:
        arguments = _parse_without_overrides(command, argv)
    else:
        arguments = _parse_with_overrides(command, argv)
    count = len(arguments.positionals)
    stray_command = arguments.worker_command and not command.takes_worker_command
    if command.overrides is Overrides.LIVE and (count != 1 or not arguments.overrides or stray_command):
        raise _usage_error(command, "give one run directory, and what to change")
    if command.target is Target.NONE and count:
        raise _usage_error(command, "this command takes no arguments")
    if command.target is Target.RUN_DIR and count != 1:
        raise _usage_error(command, "give one run directory")
    if command.target is Target.PREFIX and count != 1:
        raise _usage_error(command, "give one folder or URL that holds runs")
    if command.target is Target.OPTIONAL_CACHE and count > 1:
        raise _usage_error(command, "give one folder or URL at most")
    if command.target is Target.RUN_DIRS and not count:
        raise _usage_error(command, "give a run directory")
    if command.target is Target.SEVERAL_RUN_DIRS and count < 2:
        raise _usage_error(command, "give at least two run directories")
    if command.target in (Target.RUN_AND_NEW_DIR, Target.RUN_DIR_AND_OUT) and count != 2:
        raise _usage_error(command, "give a run directory, and then a new folder")
    return arguments


def _parse_without_overrides(command: Command, argv: Sequence[str]) -> Arguments:
    flags = {flag.name: flag for flag in command.flags}
    positionals: list[str] = []
    flag_values: dict[str, list[Any]] = {}
    words = iter(argv)
    for word in words:
        name, equals, text = word.partition("=")
        flag = flags.get(name)
        if not word.startswith("-"):
            positionals.append(word)
        elif flag is None or (equals and not flag.metavar):
            raise _usage_error(command, f"unknown flag {word}")
        elif not flag.metavar:
            flag_values[name] = [True]
        else:
            text = text if equals else next(words, "")
            if not text or text.startswith("--"):
                raise _usage_error(command, f"{name}: {text!r} is not a value")
            flag_values.setdefault(name, []).append(_convert(command, flag, text))
    return Arguments(positionals, flag_values=flag_values)


def _parse_with_overrides(command: Command, argv: Sequence[str]) -> Arguments:
    """Here a word such as `--a.b` may be a setting, and a value may start with dashes, as XLA's flags do."""
    declared = (*command.flags, _CONFIG_PATH)
    names = [flag.name for flag in declared]
    flags = {flag.name.replace("_", "-"): flag for flag in declared}
    positionals: list[str] = []
    overrides: list[str] = []
    flag_values: dict[str, list[Any]] = {}
    problems: list[str] = []
    worker_command = None
    rest = list(reversed(argv))
    while rest:
        word = rest.pop()
        if word == "--":
            worker_command = tuple(reversed(rest))
            if not worker_command:
                problems.append("Nothing follows `--`. Give a command there, or leave it out.")
            break
        if not word.startswith("-"):
            (overrides if _is_override(word) else positionals).append(word)
            continue
        name, equals, text = word.partition("=")
        flag = flags.get(name.replace("_", "-"))
        value_follows = rest and is_value(rest[-1]) and rest[-1].partition("=")[0] not in names
        if flag is None and not (name.startswith("--") and _is_key(name[2:])):
            problems.append(_unknown_flag(name, names))
        elif flag is not None and not flag.metavar:
            flag_values[flag.name] = [True]
            if equals:
                problems.append(f"{flag.name} takes no value.")
        elif not (equals or value_follows):
            problems.append(f"{name} needs a value. Write {name}=VALUE.")
        else:
            text = text if equals else rest.pop()
            if flag is None:
                overrides.append(f"{name[2:]}={text}")
            elif flag is _CONFIG_PATH:
                positionals.append(text)
            else:
                flag_values.setdefault(flag.name, []).append(_convert(command, flag, text))
    if problems:
        raise ConfigError(*problems)
    return Arguments(positionals, overrides, worker_command, flag_values)


def _convert(command: Command, flag: Flag, text: str) -> object:
    try:
        return flag.convert(text)
    except ValueError as error:
        raise _usage_error(command, f"{flag.name}: {text!r} {error}") from None


def _usage_error(command: Command, problem: str) -> ConfigError:
    return ConfigError(f"{problem}\nusage: grug {command.name} {' '.join(command.usage_terms())}".rstrip())


def _is_key(name: str) -> bool:
    return "." in name or name.replace("-", "_") in fields_of(schema())


def _is_override(word: str) -> bool:
    # A path can look like an override, because sweeps name their files lr=0.1.yaml or runs/lr=0.1.
    match = re.match(r"([\w.-]+)=", word)
    return match is not None and (_is_key(match[1]) or not os.path.exists(word))


def _unknown_flag(name: str, flags: list[str]) -> str:
    from grug.config.parsing.unknown_keys import nearest_key

    if match := nearest(f"--{name.lstrip('-')}", flags, 0.75):
        return f"Unknown flag {name}. Did you mean {match}?"
    if key := nearest_key(name.lstrip("-").replace("-", "_"), schema()):
        return f"Unknown flag {name}. Did you mean --{key}?"
    return f"Unknown flag {name}. This command takes {', '.join(flags)}."


def names_config(arguments: Arguments) -> bool:
    """Whether there is a config to load: a CONFIG, or the script's recipe."""
    return bool(arguments.positionals or RECIPE.get())


def resolve(arguments: Arguments) -> "Resolved":
    """Loads the one CONFIG, over the recipe if there is one, and prints its warnings to stderr."""
    # Imported here, because commands such as `grug status` load no config and should start fast.
    from grug.config.loading import Source, load_layers
    from grug.config.parsing.sources import presets

    if not names_config(arguments):
        raise ConfigError(f"No config is given. Name a file, a URL or a preset: {', '.join(presets())}.")
    if len(arguments.positionals) > 1:
        # The words are not shown, since one may be a secret that a stray space cut from its key.
        raise ConfigError(
            f"One config is expected, and {len(arguments.positionals)} words are neither flags nor overrides. Write "
            "an override as KEY=VALUE, quote a value with spaces, and put a command after `--`."
        )
    recipe = RECIPE.get()
    sources: Sequence[Source] = [recipe.config, *arguments.positionals] if recipe else arguments.positionals
    resolved = load_layers(sources, arguments.overrides, command=arguments.worker_command)
    for warning in resolved.warnings:
        warn(warning)
    return resolved
