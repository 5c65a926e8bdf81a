"""Tells the supervisor which exception is ending this process, and runs the exit handlers of one that cannot exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Any, Callable  # noqa: UP035 - it is subscripted at run time in Python 3.8.

import _grug_jax

_LONGEST_MESSAGE = 4000
_imported_in = os.getpid()


def report_uncaught(send: Callable[[Any], None]) -> None:
    """Python calls this private hook before any exit handler, whatever the program has done to sys.excepthook."""

    def report() -> None:
        error = getattr(sys, "last_value", None)
        if error is None or not _ended_the_program(error):
            return
        if _grug_jax.in_gang():
            # Its exit would come too late, if at all, since JAX waits for peers that are waiting for this rank.
            send({"type": "Failed", "kind": "error", "message": describe(error)})
            _run_atexit_handlers()
            send({"type": "ExitHandlersRan"})
        else:
            send({"type": "Uncaught", "pid": os.getpid(), "message": describe(error)})

    getattr(threading, "_register_atexit", lambda _: None)(report)


def describe(error: BaseException) -> str:
    """The exception, and the one that it was raised `from`."""
    text, cause = _one(error), error.__cause__
    # JAX gives its errors a cause that only holds more frames.
    if cause is not None and "StackTrace" not in type(cause).__name__ and str(cause) not in text:
        text = f"{text[: _LONGEST_MESSAGE // 2]} (from {_one(cause)})"
    return text[:_LONGEST_MESSAGE]


def run_exit_handlers() -> None:
    """Do what Python would do at exit, short of waiting for the program's threads or for the gang."""
    # `concurrent.futures` ends its pools here.
    for handler in reversed(getattr(threading, "_threading_atexits", [])):
        handler()
    _run_atexit_handlers()


def _run_atexit_handlers() -> None:
    _grug_jax.skip_orderly_exit()
    # Those of a forked child are its parent's, which `multiprocessing` does not run either.
    if os.getpid() == _imported_in:
        atexit._run_exitfuncs()


def _ended_the_program(error: BaseException) -> bool:
    """A debugger, a console or a C extension sets `sys.last_value` too, to an error that the program outlives."""
    if error.__traceback__ is None:
        return False
    outermost = error.__traceback__.tb_frame
    return outermost.f_back is None and outermost.f_code.co_name in ("<module>", "_run_module_as_main")


def _one(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
