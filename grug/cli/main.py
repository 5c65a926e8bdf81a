"""The entry point of `grug`: runs a command's handler, and turns errors into exit codes."""

import difflib
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from grug.cli.commands import COMMANDS
from grug.cli.printing import show
from grug.errors import EXIT_BAD_CONFIG, EXIT_FAILED, EXIT_FINISHED, ConfigError, GrugError
from grug.launcher.output import print_unless_stalled

_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return code
    except GrugError as error:
        # A run that has failed must exit even if nothing reads its output.
        print_unless_stalled(str(error), sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # Without this, Python raises the same error again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED


def _dispatch(argv: list[str]) -> int:
    # The slow imports are in here, where Ctrl-C during one of them prints no traceback.
    from grug.cli.arguments import parse

    if not argv or argv[0] in ("-h", "--help", "help"):
        from grug.cli.help import overview

        print(overview(), file=sys.stdout if argv else sys.stderr)
        return EXIT_FINISHED if argv else EXIT_BAD_CONFIG
    name, *rest = argv
    if name == "--version":
        print(importlib.import_module("importlib.metadata").version("grug-launch"))
        return EXIT_FINISHED
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"Use one of {', '.join(COMMANDS)}."
        raise ConfigError(f"grug has no command {name}. {advice}")
    command = COMMANDS[name]
    own_words = rest[: rest.index("--")] if "--" in rest else rest
    if "-h" in own_words or "--help" in own_words:
        from grug.cli.help import command_help

        show(command_help(command, rest))
        return EXIT_FINISHED
    arguments = parse(command, rest)
    return int(pkgutil.resolve_name(command.handler)(arguments))
