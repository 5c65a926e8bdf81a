"""The commands that start a run: `grug run`, `grug submit` and `grug resume`."""

import os
import shlex

from grug.cli.arguments import Arguments, resolve, schema
from grug.cli.printing import show, warn
from grug.config.loading import load
from grug.config.resolved import Resolved
from grug.config.stored_passwords import require_passwords, with_passwords
from grug.errors import EXIT_FINISHED, ConfigError
from grug.launcher.launch import run
from grug.launcher.submission import submit
from grug.rundir.directory import RunDirectory
from grug.rundir.stored_config import stored_config, stored_launch


def run_command(arguments: Arguments) -> int:
    return run(resolve(arguments)).exit_code


def submit_command(arguments: Arguments) -> int:
    resolved = resolve(arguments)
    address = arguments.flags.get("--address") or os.environ.get("RAY_API_SERVER_ADDRESS")
    if not address:
        raise ConfigError("grug submit needs --address, the URL of the cluster's dashboard, such as http://HEAD:8265.")
    return _submit(resolved, address)


def resume_command(arguments: Arguments) -> int:
    directory = RunDirectory.existing(arguments.positionals[0])
    launch = stored_launch(directory)
    stored = with_passwords(stored_config(directory), os.environ)
    resolved = load(stored, arguments.overrides, schema=schema(), command=arguments.worker_command)
    require_passwords(resolved)
    if resolved.config.run.dir != directory.url:
        raise ConfigError("grug resume continues RUN_DIR, so run.dir cannot change. For a new run, use run.init_from.")
    for warning in resolved.warnings:
        warn(warning)
    try:
        os.chdir(launch["cwd"])
    except OSError:
        warn(f"it was launched in {launch['cwd']}, which is not here. Using this folder.")

    address = arguments.flags.get("--address")
    if not address and "job" in launch and not resolved.config.cluster.on_this_machine:
        address = launch["job"]["address"]
    return _submit(resolved, address) if address else run(resolved).exit_code


def _submit(resolved: Resolved, address: str) -> int:
    submission = submit(resolved, address=address)
    show(f"Follow it with: grug status {shlex.quote(submission.run_dir)}")
    return EXIT_FINISHED
