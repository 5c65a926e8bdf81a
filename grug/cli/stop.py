"""`grug stop`."""

import time
from collections.abc import Sequence

from grug.cli import run_dirs
from grug.errors import EXIT_FINISHED, RunFailed
from grug.rundir.lease import live_owner
from grug.rundir.requests import ask

USAGE = """\
usage: grug stop RUN_DIR [--force]

Make all ranks of a live run save at one step and exit, and wait until they have.
--force ends the workers without a save. A command that is no grug.Worker is sent SIGTERM, and has 30 s to exit."""


def main(argv: Sequence[str]) -> int:
    directory, flags = run_dirs.parse(argv, USAGE, {"--force": None})
    owner = (live_owner(directory) or {}).get("number")
    answer = ask(directory, "stop", force="--force" in flags)
    while (live_owner(directory) or {}).get("number", -1) == owner:
        time.sleep(0.1)
    saved = (
        f"its newest checkpoint is of step {answer['checkpoint']}"
        if answer["checkpoint"] is not None
        else "it has no checkpoint"
    )
    if answer["state"] == "failed":
        raise RunFailed(f"the run failed as it stopped, and {saved}. See `grug status`.")
    print(f"{answer['state']}; {saved}")
    return EXIT_FINISHED
