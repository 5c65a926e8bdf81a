"""The commands that show how a run is going: `grug status` and `grug logs`."""

import sys

from grug.cli.arguments import Arguments
from grug.cli.printing import show, show_json
from grug.errors import EXIT_FINISHED
from grug.report.logs import read_logs
from grug.report.status import read_status, status_lines
from grug.rundir.directory import RunDirectory


def status_command(arguments: Arguments) -> int:
    status = read_status(RunDirectory.existing(arguments.positionals[0]))
    if "--json" in arguments.flags:
        show_json(status, indent=2)
    else:
        show("\n".join(status_lines(status)))
    return EXIT_FINISHED


def logs_command(arguments: Arguments) -> int:
    directory, flags = RunDirectory.existing(arguments.positionals[0]), arguments.flags
    chunks = read_logs(directory, rank=flags.get("--rank"), attempt=flags.get("--attempt"), follow="--follow" in flags)
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    return EXIT_FINISHED
