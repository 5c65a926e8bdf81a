"""The launcher's work as the gang grows, and `grug status` as the history grows."""

import contextlib
import io
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import GRUG, cost_of, interleaved, median_cost

import grug
from grug.rundir.directory import RunDirectory

STEPS = 100


def launch(workers: int, folder: str) -> float:
    """CPU seconds of the launcher and its supervisors, which on the local backend are this process."""
    overrides = [f"cluster.processes_per_node={workers}", "cluster.backend=local", f"run.steps={STEPS}"]
    command = [sys.executable, str(Path(__file__).with_name("light_worker.py"))]
    resolved = grug.load("tiny", [*overrides, f"run.dir={folder}", "checkpoint.every_steps=20"], command=command)
    before = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        grug.run(resolved)
    return time.process_time() - before


def lengthen(source: str, target: str, workers: int, steps: int) -> None:
    """A copy of a run, with the status of that many workers and the events of that many steps."""
    directory = RunDirectory.existing(str(shutil.copytree(source, target)))
    status = directory.status()
    directory.write_status(
        status | {"step": steps, "workers": [status["workers"][0] | {"rank": r} for r in range(workers)]}
    )
    for first in range(STEPS + 1, steps + 1, 10):
        events = [
            {"event": "step", "step": s, "seconds": 1.0, "metrics": {"loss": 1 / s}} for s in range(first, first + 10)
        ]
        directory.write_events(1, first, events)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        launch(2, f"{folder}/warm")
        work = {workers: launch(workers, f"{folder}/{workers}") for workers in (8, 16, 32, 64)}
        for workers, seconds in work.items():
            per_worker = seconds / workers / (work[8] / 8)
            print(f"{workers:3} workers: {seconds:5.2f} CPU s, {per_worker:.2f}x the cost per worker at 8")

        lengthen(f"{folder}/8", f"{folder}/long", workers=704, steps=100_000)
        cases = {name: partial(cost_of, [*GRUG, "status", f"{folder}/{name}", "--json"]) for name in ("8", "long")}
        cases["report"] = partial(cost_of, [*GRUG, "report", f"{folder}/long", "--json"])
        short, long, whole = (median_cost(costs).seconds for costs in interleaved(cases, repeats=5).values())
        print(f"status, 704 workers and 100,000 steps: {long:.2f} s")
        print(f"  {long / short:.2f}x status of 8 workers and 100 steps, {long / whole:.2f}x reading the whole history")


if __name__ == "__main__":
    main()
