"""Counts the objects that a gang's output becomes. It runs on this release and on those of format 1.

Each rank is a supervisor's real output reader on a pipe. They share one process, since 704 do not fit a small machine.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grug
from grug.launcher import runner
from grug.protocol import Envelope, Message, RankInfo
from grug.report.logs import read_logs
from grug.rundir.directory import FORMAT, RunDirectory
from grug.rundir.lease import Lease
from grug.rundir.recorder import Recorder
from grug.storage import open_store
from grug.supervisor.output import OutputReader, Redactor

# In format 1, each of 704 ranks writes every 22 s.
PERIOD_SECONDS = 22


def line(rank: int, step: int) -> bytes:
    return b"step %d: loss %.4f, 1234567 tokens/s, batch %d of shard %d\n" % (step, 2 + 9 / (step + 1), step, rank)


def main(folder: Path, ranks: int, periods: int) -> None:
    directory = RunDirectory(open_store(str(folder)))
    attempt = directory.begin_attempt(directory.establish("chatty"), 1)
    lease, resolved = Lease(directory, print), grug.load("tiny")
    recorder, inbox = Recorder(directory, lease, print), runner.Inbox()

    def start(rank: int) -> tuple[OutputReader, int]:
        def report(message: Message) -> None:
            if FORMAT > 1:
                runner.route(inbox, recorder, Envelope(attempt, rank, message))

        spec, info = SimpleNamespace(attempt=attempt, marked_step=None), RankInfo(rank, ranks, 0, rank)
        setup = SimpleNamespace(rank_info=info, spec=spec, directory=directory, resolved=resolved)
        reader, (output, pipe) = OutputReader(setup, Redactor([]), report, lambda: True), os.pipe()
        reader.start(SimpleNamespace(output=os.fdopen(output, "rb", buffering=0)))
        return reader, pipe

    readers, pipes = zip(*map(start, range(ranks)), strict=True)
    began, seconds = time.time(), periods * PERIOD_SECONDS
    # The count leaves out the first half of a period and the last.
    steps = range(seconds + PERIOD_SECONDS)
    for step in steps:
        for rank, pipe in enumerate(pipes):
            os.write(pipe, line(rank, step))
        time.sleep(max(began + step + 1 - time.time(), 0))
    for pipe in pipes:
        os.close(pipe)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(OutputReader.close, readers))
    recorder.close()
    lease.release()

    stored = b"".join(read_logs(directory, rank=None, attempt=None, follow=False))
    assert stored == b"".join(b"[rank %d] %s" % (rank, line(rank, step)) for rank in range(ranks) for step in steps)
    files = [path.stat() for path in folder.glob("attempts/**/*") if path.is_file()]
    sizes = [file.st_size for file in files if 0 <= file.st_mtime - began - PERIOD_SECONDS / 2 < seconds]
    print(json.dumps({"objects": len(sizes) * 3600 / seconds, "bytes": sum(sizes) * 3600 / seconds}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
