"""Makes the faults of any Python process visible to its supervisor: stacks, uncaught errors and SIGTERM."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
from typing import Any, Callable  # noqa: UP035 - it is subscripted at run time in Python 3.8.

Send = Callable[[Any], None]


def dump_stacks_on_request(file: str) -> None:
    with contextlib.suppress(OSError):
        # This needs no GIL, so it works in a process that is stuck. Any other process ignores SIGURG.
        faulthandler.register(signal.SIGURG, os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT), all_threads=True)


def report_uncaught_errors(send: Send) -> None:
    """Report an uncaught error at once. In a JAX gang the process does not exit, but waits for its peers.

    Python calls this private hook before any exit handler, whatever the program has done to sys.excepthook.
    """

    def report() -> None:
        error = getattr(sys, "last_value", None)
        if error is not None and _in_gang():
            send({"type": "Failed", "kind": "error", "message": f"{type(error).__name__}: {error}"[:4000]})

    getattr(threading, "_register_atexit", lambda _: None)(report)


def report_handled_sigterm(send: Send) -> None:
    """A trainer that handles SIGTERM may save and exit 0, which from outside looks like finishing."""
    install, pid = signal.signal, os.getpid()

    @functools.wraps(install)
    def install_reporting(signalnum: int, handler: Any) -> Any:
        if signalnum != signal.SIGTERM or not callable(handler) or hasattr(handler, "reports_to_grug"):
            return install(signalnum, handler)

        def reporting(number: int, frame: Any) -> Any:
            # A forked child, such as a data loader's, inherits this handler, and is routinely ended with SIGTERM.
            if os.getpid() == pid:
                send({"type": "Signalled", "pid": pid, "in_gang": _in_gang()})
            return handler(number, frame)

        reporting.reports_to_grug = True  # type: ignore[attr-defined]
        return install(signalnum, reporting)

    signal.signal = install_reporting


def _in_gang() -> bool:
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return getattr(state, "client", None) is not None
