"""Reports this process's allocator to its supervisor, keeps the decay running, and applies changes to it."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from typing import Any

_DECAY_TICK_SECONDS = 0.5
_started = False


def start() -> None:
    global _started
    path = os.environ.get("GRUG_SUPERVISOR")
    if _started or not path:
        return
    _started = True

    import _grug_faults
    import _grug_jemalloc

    jemalloc, settings = _grug_jemalloc.apply_policy()
    _grug_faults.dump_stacks_on_request(os.path.join(os.path.dirname(path), "stacks"))
    # The supervisor answers only if the settings are right. Otherwise it ends this process here.
    _send(path, {"type": "AllocatorReport", "pid": os.getpid(), "allocator": settings}, wait=True)
    _grug_faults.report_uncaught_errors(lambda message: _send(path, message))
    _grug_faults.report_handled_sigterm(lambda message: _send(path, message, wait=True))
    if jemalloc is not None:
        threading.Thread(target=_keep_decaying, args=(jemalloc, path), name="grug-decay", daemon=True).start()


def _send(path: str, message: dict[str, Any], wait: bool = False) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.connect(path)
        supervisor.sendall(json.dumps(message).encode() + b"\n")
        if wait:
            supervisor.recv(4096)


def _keep_decaying(jemalloc: Any, path: str) -> None:
    applied = ""
    while True:
        time.sleep(_DECAY_TICK_SECONDS)
        with contextlib.suppress(OSError), open(os.path.join(os.path.dirname(path), "decay")) as file:
            if (wanted := file.read()) != applied:
                jemalloc.set_decay(json.loads(wanted))
                _send(path, {"type": "AllocatorChanged", "pid": os.getpid(), "allocator": jemalloc.settings()})
                applied = wanted
        jemalloc.decay()
