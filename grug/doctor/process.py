"""Runs the examination in a process of its own, which Ray may abort and a dead mount may hang."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from grug.backends.ray.backend import DRIVER_VARIABLES
from grug.config.resolved import Resolved
from grug.errors import ConfigError, LaunchError
from grug.process.scratch import make_scratch
from grug.process.sidecar import Sidecar
from grug.rundir.stored_config import in_directory
from grug.storage import open_store

_TIDY_SECONDS = 20


def examine(resolved: Resolved) -> dict[str, Any]:
    """The report, as docs/doctor.md describes it."""
    cluster = resolved.config.cluster
    if not cluster.on_this_machine:
        if "://" in str(cluster.address):
            raise ConfigError(
                f"cluster.address={cluster.address} is not `auto` or a head's HOST:PORT. "
                "Run `grug doctor` on a node of the cluster, with cluster.address=auto."
            )
        if importlib.util.find_spec("ray") is None:
            raise LaunchError("cluster.address needs Ray. Install 'ray[default]'.")
    resolved = in_directory(resolved, open_store(str(resolved.config.run.dir)).url)
    scratch = make_scratch()
    helper = Sidecar("grug.doctor.examination", os.environ | DRIVER_VARIABLES, scratch)
    channel = helper.channel
    channel.send({"resolved": resolved.to_json(), "secrets": dict(resolved.secrets), "scratch": str(scratch)})
    with ThreadPoolExecutor(1) as reader:
        answer = reader.submit(next, iter(channel), None)
        try:
            report: dict[str, Any] | None = answer.result()
        except KeyboardInterrupt:
            channel.send("stop")
            wait([answer], _TIDY_SECONDS)
            raise
        finally:
            helper.kill()
    channel.close()
    if report is None:
        raise LaunchError("\n  ".join(["the checks ended without an answer. Their last lines:", *helper.last_lines()]))
    return report
