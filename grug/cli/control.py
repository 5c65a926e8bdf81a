"""The commands that send a request to a live run and wait for its answer: `grug save`, `grug set` and `grug stop`."""

import time

from grug.cli.arguments import Arguments
from grug.config.live import live_overrides
from grug.errors import EXIT_FINISHED, RunFailed
from grug.rundir.directory import RunDirectory
from grug.rundir.lease import live_owner
from grug.rundir.requests import ask
from grug.text import change_text, ranks_text


def save_command(arguments: Arguments) -> int:
    answer = ask(RunDirectory.existing(arguments.positionals[0]), "save")
    print(f"saved step {answer['step']} in {answer['path']}")
    return EXIT_FINISHED


def set_command(arguments: Arguments) -> int:
    overrides = live_overrides(arguments.overrides)
    answer = ask(RunDirectory.existing(arguments.positionals[0]), "set", overrides=overrides)
    print("\n".join(map(change_text, answer["changes"])))
    ranks = answer["read_back"]
    print(f"read back inside {ranks_text(ranks)}" if ranks else "stored; the workers' next start has it")
    return EXIT_FINISHED


def stop_command(arguments: Arguments) -> int:
    directory = RunDirectory.existing(arguments.positionals[0])
    owner = (live_owner(directory) or {}).get("number")
    answer = ask(directory, "stop", force="--force" in arguments.flags)
    # Wait until the launcher gives up its lease, so that `grug resume` can follow at once.
    while (live_owner(directory) or {}).get("number", -1) == owner:
        time.sleep(0.1)
    if answer["checkpoint"] is None:
        saved = "it has no checkpoint"
    else:
        saved = f"its newest checkpoint is of step {answer['checkpoint']}"
    if answer["state"] == "failed":
        raise RunFailed(f"the run failed as it stopped, and {saved}. See `grug status`.")
    print(f"{answer['state']}; {saved}")
    return EXIT_FINISHED
