"""Runs the examination in a process of its own, which Ray may abort and a dead mount may hang."""

import importlib.util
import os
import socket
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from grug.config.resolved import Resolved
from grug.errors import ConfigError, LaunchError
from grug.launch.process_tree import ProcessTree
from grug.launch.scratch import make_scratch
from grug.launch.stored import in_directory
from grug.protocol import Channel
from grug.rundir.store import open_store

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
    env = {**os.environ, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", "grug.doctor.examination", str(theirs.fileno())]
        tree = ProcessTree(command, env, scratch=scratch, pass_fds=[theirs.fileno()])
    last_lines: deque[str] = deque(maxlen=12)

    def read_output() -> None:
        with tree.output as stream:
            last_lines.extend(line.decode(errors="replace").rstrip() for line in stream)

    output = threading.Thread(target=read_output, daemon=True)
    output.start()
    channel = Channel(ours)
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
            tree.kill()
            tree.wait()
    channel.close()
    if report is None:
        output.join(timeout=2)
        raise LaunchError("\n  ".join(["the checks ended without an answer. Their last lines:", *last_lines.copy()]))
    return report
