"""`grug set`."""

from collections.abc import Sequence

from grug.cli import arguments
from grug.config.live import CADENCE_KEYS, DECAY_KEYS, live_overrides
from grug.errors import EXIT_FINISHED, ConfigError
from grug.rundir.directory import RunDirectory
from grug.rundir.requests import ask
from grug.text import change_text, ranks_text

USAGE = """\
usage: grug set RUN_DIR SETTING=VALUE...

Change the decay or the cadence of a live run, and wait until every rank has read it back. It lasts across restarts,
and `grug report` compares before and after. The settings:
""" + "".join(f"\n  {key}" for key in DECAY_KEYS + CADENCE_KEYS)


def main(argv: Sequence[str]) -> int:
    parsed = arguments.parse(argv, flags={})
    if len(parsed.positionals) != 1 or not parsed.overrides or parsed.command:
        raise ConfigError(f"give one run directory, and what to change\n{USAGE.splitlines()[0]}")
    overrides = live_overrides(parsed.overrides)
    answer = ask(RunDirectory.existing(parsed.positionals[0]), "set", overrides=overrides)
    print("\n".join(map(change_text, answer["changes"])))
    ranks = answer["read_back"]
    print(f"read back inside {ranks_text(ranks)}" if ranks else "stored; the workers' next start has it")
    return EXIT_FINISHED
