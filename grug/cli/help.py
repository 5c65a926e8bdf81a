"""`grug COMMAND --help`: the command's usage and, where it takes overrides, every key."""

import re
import shutil
import sys
import textwrap
from collections.abc import Sequence

from grug.cli import arguments
from grug.config.catalog import Setting, by_section, settings_of, type_text, value_text
from grug.config.resolved import Resolved
from grug.config.tree import DEFAULT
from grug.errors import ConfigError

_INDENT = " " * 6


def command_help(usage: str, argv: Sequence[str]) -> str:
    """The synopsis, which is the first paragraph of `usage`, says what a command takes."""
    synopsis = usage.partition("\n\n")[0]
    if recipe := arguments.RECIPE.get():
        own = re.sub(r"(?<!\S)CONFIG(?!\S)", "[CONFIG]", synopsis).replace("grug ", f"{recipe.program} ")
        usage = usage.replace(synopsis, own).rstrip()
        if "CONFIG" in synopsis:
            usage += "\n\nThe config is this script's recipe. A CONFIG goes over it."
    if not re.search("CONFIG|OVERRIDE|KEY=VALUE", synopsis):
        return usage
    resolved = _named_config(synopsis, argv) if "CONFIG" in synopsis else None
    lines = [usage.rstrip(), "", f"Keys, with {'their values in this config' if resolved else 'their defaults'}:"]
    for section, settings in by_section(settings_of(arguments.schema(), resolved and resolved.config)):
        if section:
            lines += ["", *_wrap(f"{section.key}: {section.meaning}", "")]
        for setting in settings:
            lines += _describe(setting, resolved)
    return "\n".join(lines)


def _named_config(synopsis: str, argv: Sequence[str]) -> Resolved | None:
    flags = {flag: bool(value) for flag, value in re.findall(r"(--\w[\w-]*)([ =][A-Z])?", synopsis)}
    try:
        given = arguments.parse(argv, flags=flags | {"-h": False, "--help": False})
        return arguments.resolve(given) if given.positionals or arguments.RECIPE.get() else None
    except ConfigError as error:
        # Someone whose config is refused needs the keys most.
        print(error, file=sys.stderr)
        return None


def _describe(setting: Setting, resolved: Resolved | None) -> list[str]:
    origins = resolved.origins if resolved else {}
    sources = [origin for key, origin in origins.items() if f"{key}.".startswith(f"{setting.key}.")]
    where = ", ".join(dict.fromkeys(origin for origin in sources if origin != DEFAULT))
    head = f"  {setting.key}={value_text(setting.value, setting.kind)}  ({type_text(setting.kind)})"
    return [f"{head}  from {where}" if where else head, *_wrap(setting.meaning, _INDENT)]


def _wrap(text: str, indent: str) -> list[str]:
    width = max(shutil.get_terminal_size((120, 0)).columns, 40)
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
