"""The launcher of a submitted run. It reads nothing from the head's shell: the submitter resolved every layer."""

import socket
import sys

from grug.backends.ray.payload import JobPayload
from grug.errors import GrugError, LaunchError
from grug.launcher.launch import launch
from grug.launcher.output import print_unless_stalled
from grug.rundir.stored_config import open_directory


def main() -> int:
    payload = JobPayload.unpack()
    try:
        directory = open_directory(payload.resolved)
        if payload.run_id is not None and (directory.identity() or {}).get("id") != payload.run_id:
            raise LaunchError(
                f"the cluster's head, {socket.gethostname()}, does not see the run directory {directory.url}. "
                "Set run.dir to a filesystem that every node mounts at that path, or to s3:// or gs://."
            )
        return launch(payload.resolved, payload.origin).exit_code
    except GrugError as error:
        print_unless_stalled(str(error), sys.stderr)
        return error.exit_code
