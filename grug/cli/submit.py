"""`grug submit`."""

import os
import shlex
from collections.abc import Sequence

from grug.cli import arguments
from grug.errors import EXIT_FINISHED, ConfigError
from grug.launcher.submission import Submission, submit

USAGE = """\
usage: grug submit CONFIG [OVERRIDE...] --address URL [-- COMMAND...]

Hand the run to a Ray cluster's Jobs API, with this folder and grug itself, and wait until it has started.
URL is the cluster's dashboard, such as http://HEAD:8265, and by default RAY_API_SERVER_ADDRESS."""


def main(argv: Sequence[str]) -> int:
    parsed = arguments.parse(argv, flags={"--address": True})
    resolved = arguments.resolve(parsed)
    address = parsed.flags.get("--address") or os.environ.get("RAY_API_SERVER_ADDRESS")
    if not address:
        raise ConfigError("grug submit needs --address, the URL of the cluster's dashboard, such as http://HEAD:8265.")
    announce(submit(resolved, address=str(address)))
    return EXIT_FINISHED


def announce(submission: Submission) -> None:
    print(f"Follow it with: grug status {shlex.quote(submission.run_dir)}")
