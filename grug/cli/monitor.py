"""The commands that show how a run is going: `grug status` and `grug logs`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from grug.cli.arguments import Arguments
from grug.cli.printing import show, show_json, warn
from grug.errors import EXIT_FINISHED, StorageError
from grug.report.logs import read_logs
from grug.report.status import read_status, status_lines
from grug.rundir.directory import RunDirectory
from grug.storage.notices import RetryNotices
from grug.text import only_colours

_OUTAGE_SECONDS = 3600.0
_WARNING_SECONDS = 60.0


def status_command(arguments: Arguments) -> int:
    status = read_status(RunDirectory.existing(arguments.positionals[0]))
    if "--json" in arguments.flags:
        show_json(status, indent=2)
    else:
        show("\n".join(status_lines(status)))
    return EXIT_FINISHED


def logs_command(arguments: Arguments) -> int:
    directory, flags = RunDirectory.existing(arguments.positionals[0]), arguments.flags
    # One rank's output goes into a file or a pipe as it was written.
    as_written = "--rank" in flags and not sys.stdout.isatty()
    with _through_outages(directory) if "--follow" in flags else nullcontext(directory) as directory:
        for chunk in read_logs(
            directory,
            rank=flags.get("--rank"),
            attempt=flags.get("--attempt"),
            follow="--follow" in flags,
            tail=flags.get("--tail"),
            timestamps="--timestamps" in flags,
        ):
            if not as_written:
                chunk = only_colours(chunk.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            sys.stdout.buffer.write(chunk)
            if "--follow" in flags:
                sys.stdout.buffer.flush()
    return EXIT_FINISHED


@contextmanager
def _through_outages(directory: RunDirectory) -> Iterator[RunDirectory]:
    """The run goes on while storage is out, so following it does too."""
    ended = False
    notices = RetryNotices(lambda message: warn(f"waiting for storage: {message}"), _WARNING_SECONDS)

    def retrying(error: StorageError) -> None:
        # After Ctrl-C, the process would wait for the threads that still try.
        if ended:
            raise error
        notices(error)

    try:
        yield RunDirectory(directory.store.patient(_OUTAGE_SECONDS, retrying))
    finally:
        ended = True
