"""`grug status`."""

import json
from collections.abc import Sequence

from grug.cli import run_dirs
from grug.errors import EXIT_FINISHED
from grug.report.status import read_status, status_lines

USAGE = """\
usage: grug status RUN_DIR [--json]

Show a run's state, step, checkpoints and last failure, and each worker's allocator and memory."""


def main(argv: Sequence[str]) -> int:
    directory, flags = run_dirs.parse(argv, USAGE, {"--json": None})
    status = read_status(directory)
    print(json.dumps(status, indent=2) if "--json" in flags else "\n".join(status_lines(status)))
    return EXIT_FINISHED
