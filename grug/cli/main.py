"""The `grug` command."""

import difflib
import importlib
import io
import os
import sys
from collections.abc import Sequence

from grug.errors import EXIT_BAD_CONFIG, EXIT_FAILED, EXIT_FINISHED, ConfigError, GrugError

COMMANDS = {
    "plan": "show what would run, and why",
    "doctor": "check the nodes and the storage",
    "run": "run it here, or continue it",
    "submit": "hand it to a Ray cluster",
    "status": "where a run stands, and what each worker runs with",
    "logs": "the workers' output",
    "save": "make a live run save now",
    "set": "change the decay or the cadence of a live run",
    "stop": "make a live run save and exit",
    "resume": "continue a run with its stored config",
    "report": "a run's steps and saves, and where its time went",
    "soak": "compare allocator policies over many saves",
}

_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return code
    except GrugError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED


def _dispatch(argv: list[str]) -> int:
    if not argv:
        print(_overview(), file=sys.stderr)
        return EXIT_BAD_CONFIG
    name, *rest = argv
    if name in ("-h", "--help", "help"):
        print(_overview())
        return EXIT_FINISHED
    if name == "--version":
        print(importlib.import_module("importlib.metadata").version("grug-launch"))
        return EXIT_FINISHED
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"Use one of {', '.join(COMMANDS)}."
        raise ConfigError(f"grug has no command {name}. {advice}")
    command = importlib.import_module(f"grug.cli.{name}")
    if {"-h", "--help"} & set(rest[: rest.index("--")] if "--" in rest else rest):
        from grug.cli.help import command_help

        print(command_help(command.USAGE, rest))
        return EXIT_FINISHED
    return int(command.main(rest))


def _overview() -> str:
    from grug.cli.arguments import RECIPE

    recipe = RECIPE.get()
    program, example = (recipe.program, "plan") if recipe else ("grug", "run tiny")
    commands = "".join(f"  {name:8}{purpose}\n" for name, purpose in COMMANDS.items())
    return (
        f"usage: {program} COMMAND ...\n\n{commands}\nTry `{program} {example}`, or `{program} COMMAND --help`.\n"
        "Exit codes: 0 finished, 1 the run failed, 2 bad config or usage, 3 could not launch, "
        "75 stopped early with a checkpoint."
    )
