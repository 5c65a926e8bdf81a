"""`grug logs`."""

import sys
from collections.abc import Sequence

from grug.cli import run_dirs
from grug.errors import EXIT_FINISHED
from grug.report.logs import read_logs

USAGE = """\
usage: grug logs RUN_DIR [--rank N] [--attempt N] [--follow]

Print the workers' output: of every rank and the newest attempt, unless told otherwise.
--follow keeps printing until the run ends."""


def main(argv: Sequence[str]) -> int:
    directory, flags = run_dirs.parse(
        argv, USAGE, {"--rank": run_dirs.whole_number, "--attempt": run_dirs.whole_number, "--follow": None}
    )
    for data in read_logs(
        directory, rank=flags.get("--rank"), attempt=flags.get("--attempt"), follow="--follow" in flags
    ):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    return EXIT_FINISHED
