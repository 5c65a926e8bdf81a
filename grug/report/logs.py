"""Workers' stored output."""

import time
from collections.abc import Iterator

from grug.errors import ConfigError
from grug.report.status import LIVE_STATES, read_status
from grug.rundir.directory import RunDirectory
from grug.rundir.jobs_api import JobsApi

_FOLLOW_SECONDS = 0.5


def read_logs(directory: RunDirectory, *, rank: int | None, attempt: int | None, follow: bool) -> Iterator[bytes]:
    """The output of one rank as it was written, or of all with each line's rank before it.

    With no `attempt` it is the newest one's and, when following, that of each later one.
    """
    attempts = directory.attempts()
    if attempt is not None and attempt not in attempts:
        raise ConfigError(f"--attempt {attempt}: this run has had {len(attempts)}, counted from 1.")
    first = attempt or max(attempts, default=1)
    submission = directory.submission()
    if attempt is None and submission and submission["after_launch"] >= max(directory.numbers("owners"), default=0):
        # The stored attempts all belong to earlier launches.
        first = len(attempts) + 1
    workers = len(directory.environments(first))
    if rank is not None and workers and rank >= workers:
        raise ConfigError(f"--rank {rank}: attempt {first} has ranks 0 to {workers - 1}.")
    seen: dict[tuple[int, int], int] = {}
    while True:
        # The state is read before the logs, so that the last pass sees the run's last line.
        more_to_come = follow and read_status(directory)["state"] in LIVE_STATES
        for number in [attempt] if attempt else [each for each in directory.attempts() if each >= first]:
            for each in directory.logged_ranks(number) if rank is None else [rank]:
                for segment, data in directory.log_segments(number, each, seen.get((number, each), 0)):
                    seen[number, each] = segment
                    yield (
                        data if rank is not None else b"".join(b"[rank %d] %s\n" % (each, x) for x in data.splitlines())
                    )
        if not more_to_come:
            if not seen and attempt is None:
                yield from _job_log(directory)
            return
        time.sleep(_FOLLOW_SECONDS)


def _job_log(directory: RunDirectory) -> Iterator[bytes]:
    if submission := directory.submission():
        log = JobsApi(submission["address"]).log(submission["id"])
        yield f"No worker has stored any output. This is the log of the Ray job {submission['id']}:\n{log}".encode()
