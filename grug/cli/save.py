"""`grug save`."""

from collections.abc import Sequence

from grug.cli import run_dirs
from grug.errors import EXIT_FINISHED
from grug.rundir.requests import ask

USAGE = """\
usage: grug save RUN_DIR

Make a live run save at its next step, and wait until that checkpoint is committed."""


def main(argv: Sequence[str]) -> int:
    directory, _ = run_dirs.parse(argv, USAGE, {})
    answer = ask(directory, "save")
    print(f"saved step {answer['step']} in {answer['path']}")
    return EXIT_FINISHED
