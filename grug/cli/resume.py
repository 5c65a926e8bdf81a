"""`grug resume`."""

import os
import sys
from collections.abc import Sequence

from grug.cli import arguments
from grug.cli.submit import announce
from grug.config.loading import load
from grug.errors import EXIT_FINISHED, ConfigError
from grug.launcher.launch import run
from grug.launcher.submission import submit
from grug.rundir.directory import RunDirectory
from grug.rundir.stored_config import stored_config, stored_launch

USAGE = """\
usage: grug resume RUN_DIR [OVERRIDE...] [--address URL]

Continue a run with its stored config, command and environment, from the folder that it was launched in.
Only secrets are read from this shell. A run that was submitted is submitted again, to --address if that is given."""


def main(argv: Sequence[str]) -> int:
    parsed = arguments.parse(argv, flags={"--address": True})
    if len(parsed.positionals) != 1:
        raise ConfigError(f"give one run directory\n{USAGE.splitlines()[0]}")
    directory = RunDirectory.existing(parsed.positionals[0])
    launch = stored_launch(directory)
    resolved = load(stored_config(directory), parsed.overrides, schema=arguments.schema(), command=parsed.command)
    if resolved.config.run.dir != directory.url:
        raise ConfigError("grug resume continues RUN_DIR, so run.dir cannot change. For a new run, use run.init_from.")
    for warning in resolved.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    try:
        os.chdir(launch["cwd"])
    except OSError:
        print(f"warning: it was launched in {launch['cwd']}, which is not here. Using this folder.", file=sys.stderr)

    stays_submitted = "job" in launch and not resolved.config.cluster.on_this_machine
    if address := parsed.flags.get("--address") or (stays_submitted and launch["job"]["address"]):
        announce(submit(resolved, address=str(address)))
        return EXIT_FINISHED
    return run(resolved).exit_code
