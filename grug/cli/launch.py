"""The commands that start a run from a config: `grug run` and `grug submit`."""

import os
import shlex

from grug.backends.slurm.records import SLURM
from grug.cli.arguments import Arguments, resolve
from grug.cli.printing import show, warn
from grug.config.resolved import Resolved
from grug.errors import EXIT_FINISHED, ConfigError
from grug.launcher.init_source import ignored_settings
from grug.launcher.launch import run
from grug.launcher.submission import submit


def run_command(arguments: Arguments) -> int:
    resolved = resolve(arguments)
    warn_of_ignored_settings(arguments, resolved)
    return run(resolved).exit_code


def submit_command(arguments: Arguments) -> int:
    resolved = resolve(arguments)
    address = destination(arguments) or os.environ.get("RAY_API_SERVER_ADDRESS")
    if not address:
        raise ConfigError(
            "grug submit needs --address, the URL of the cluster's dashboard, such as http://HEAD:8265, or --slurm."
        )
    warn_of_ignored_settings(arguments, resolved)
    return submit_and_show(resolved, address)


def destination(arguments: Arguments) -> str | None:
    if "--slurm" in arguments.flags and "--address" in arguments.flags:
        raise ConfigError("--slurm and --address name two places for the run. Give one of them.")
    return SLURM if "--slurm" in arguments.flags else arguments.flags.get("--address")


def submit_and_show(resolved: Resolved, address: str) -> int:
    submission = submit(resolved, address=address)
    show(f"Follow it with: grug status {shlex.quote(submission.run_dir)}")
    return EXIT_FINISHED


def warn_of_ignored_settings(arguments: Arguments, resolved: Resolved) -> None:
    """Here and not in the launcher, which cannot tell an override of this launch from a stored one."""
    if warning := ignored_settings(resolved, arguments.overridden_keys):
        warn(warning)
