"""Turns the signals that ask the launcher to stop into events."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

from grug.controller.events import Event, Signal


@contextlib.contextmanager
def signals_as_events(post: Callable[[Event], None]) -> Iterator[None]:
    """A third Ctrl-C raises KeyboardInterrupt wherever the main thread is. Another thread can catch no signals."""
    interrupts, pid = 0, os.getpid()

    def signalled(number: int, _: object) -> None:
        nonlocal interrupts
        if os.getpid() != pid:
            # The program that called `grug.run()` has forked, and its child is no launcher.
            restore()
            signal.raise_signal(number)
        elif number == signal.SIGINT and (interrupts := interrupts + 1) >= 3:
            raise KeyboardInterrupt
        else:
            post(Signal(cast(Any, signal.Signals(number).name)))

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    previous = {number: signal.signal(number, signalled) for number in _stop_signals()}
    try:
        yield
    finally:
        restore()


def _stop_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    # A shell ignores SIGINT in a background job, yet `kill -INT` should still stop the run.
    numbers = [signal.SIGINT, signal.SIGTERM]
    # nohup ignores SIGHUP, and means it.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    # Schedulers warn of a job's end with these two. A program that handles one has its own use for it.
    return numbers + [number for number in (signal.SIGUSR1, signal.SIGUSR2) if _has_default_action(number)]


def _has_default_action(number: int) -> bool:
    """`signal.getsignal` does not see a handler that C code has installed, such as that of `faulthandler.register`."""
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return handler_of(number) is None
