"""`grug --help`, and `grug COMMAND --help`: the command's declaration and the settings that it can override."""

import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from grug.cli.arguments import RECIPE, names_config, parse, resolve, schema
from grug.cli.commands import COMMANDS, Command, Flag, Overrides, Target
from grug.cli.printing import say
from grug.config.catalog import Setting, by_section, settings_of, value_text
from grug.config.live import LIVE_KEYS
from grug.config.parsing.type_names import type_text
from grug.config.resolved import Resolved
from grug.config.tree import DEFAULT
from grug.errors import ConfigError

_HELP_FLAGS = (Flag("-h", "show this help"), Flag("--help", "show this help"))


def overview() -> str:
    recipe = RECIPE.get()
    program, example = (recipe.program, "plan") if recipe else ("grug", "run tiny")
    commands = "".join(f"  {command.name:13}{command.summary}\n" for command in COMMANDS.values())
    return (
        f"usage: {program} COMMAND ...\n\n{commands}\nTry `{program} {example}`, or `{program} COMMAND --help`.\n"
        "Exit codes: 0 finished, 1 the run failed, 2 bad config or usage, 3 could not launch, "
        "75 stopped early with a checkpoint."
    )


def command_help(command: Command, argv: Sequence[str]) -> str:
    """If `argv` names a config, the settings are shown with their values in it."""
    paragraphs = [_usage(command), _wrap(command.description), _argument_table(command)]
    if RECIPE.get() and command.takes_config:
        paragraphs.append(["The config is this script's recipe. A CONFIG goes over it."])
    if command.overrides is Overrides.LIVE:
        paragraphs.append(["The settings:", *(f"  {key}" for key in LIVE_KEYS)])
    elif command.overrides is Overrides.ANY:
        paragraphs.append(_settings(_named_config(command, argv) if command.takes_config else None))
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _usage(command: Command) -> list[str]:
    recipe = RECIPE.get()
    if recipe and command.takes_config:
        command = replace(command, target=Target.OPTIONAL_CONFIG)
    start = f"usage: {recipe.program if recipe else 'grug'} {command.name}"
    first, *others = command.usage_terms()
    lines = [f"{start} {first}".rstrip()]
    for term in others:
        if len(f"{lines[-1]} {term}") > _terminal_width():
            lines.append(" " * len(start))
        lines[-1] += f" {term}"
    return lines


def _argument_table(command: Command) -> list[str]:
    rows = []
    if command.takes_config:
        rows.append(("CONFIG", "a preset's name, a path or a URL, in YAML or JSON"))
    if command.overrides is Overrides.ANY:
        rows.append(("OVERRIDE", "--a.b=v, --a.b v or a.b=v"))
    rows += [(flag.usage, flag.help) for flag in command.flags]
    if command.takes_worker_command:
        rows.append(("COMMAND", "what each worker runs, with no shell, instead of the built-in trainer"))
    width = max((len(name) for name, _ in rows), default=0)
    return [line for name, text in rows for line in _wrap(text, f"  {name:{width}}   ")]


def _named_config(command: Command, argv: Sequence[str]) -> Resolved | None:
    try:
        arguments = parse(replace(command, flags=command.flags + _HELP_FLAGS), argv)
        return resolve(arguments) if names_config(arguments) else None
    except ConfigError as error:
        # The help goes on with the defaults, because the list of keys is what helps to fix a bad config.
        say(str(error))
        return None


def _settings(resolved: Resolved | None) -> list[str]:
    lines = [f"Keys, with {'their values in this config' if resolved else 'their defaults'}:"]
    for section, settings in by_section(settings_of(schema(), resolved and resolved.config)):
        if section:
            lines += ["", *_wrap(f"{section.key}: {section.meaning}")]
        for setting in settings:
            lines += _describe(setting, resolved)
    return lines


def _describe(setting: Setting, resolved: Resolved | None) -> list[str]:
    origins = resolved.origins if resolved else {}
    sources = [origin for key, origin in origins.items() if f"{key}.".startswith(f"{setting.key}.")]
    where = ", ".join(dict.fromkeys(origin for origin in sources if origin != DEFAULT))
    value = value_text(setting.value, setting.kind, resolved.spellings if resolved else ())
    head = f"  {setting.key}={value}  ({type_text(setting.kind)})"
    return [f"{head}  from {where}" if where else head, *_wrap(setting.meaning, " " * 6)]


def _wrap(text: str, prefix: str = "") -> list[str]:
    """The first line starts with `prefix`, and the others are indented as far."""
    return textwrap.wrap(
        text, _terminal_width(), initial_indent=prefix, subsequent_indent=" " * len(prefix), break_on_hyphens=False
    )


def _terminal_width() -> int:
    return max(shutil.get_terminal_size((120, 0)).columns, 40)
