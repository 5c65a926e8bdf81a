"""`grug run`."""

from collections.abc import Sequence

from grug.cli import arguments
from grug.launcher.launch import run

USAGE = """\
usage: grug run CONFIG [KEY=VALUE...] [-- COMMAND...]

Run here, or continue the run in run.dir from its newest checkpoint.
Each worker runs COMMAND, with no shell, or else the built-in trainer."""


def main(argv: Sequence[str]) -> int:
    return run(arguments.resolve(arguments.parse(argv, flags={}))).exit_code
