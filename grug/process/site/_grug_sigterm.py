"""SIGTERM in a worker: the supervisor hears when it is handled, a rank survives it, and the rank's children do not."""

from __future__ import annotations

import functools
import os
import signal
import threading
from typing import Any, Callable  # noqa: UP035 - it is subscripted at run time in Python 3.8.

import _grug_jax

_forking = threading.local()


class _Reporting:
    """Stands in for the program's handler, which is all that the program sees."""

    def __init__(self, handler: Any, send: Callable[[Any], None]) -> None:
        self.handler, self._send = handler, send

    def __call__(self, number: int, frame: Any) -> Any:
        self._send({"type": "Signalled", "pid": os.getpid(), "in_gang": _grug_jax.in_gang()})
        return self.handler(number, frame)


class _Survive:
    """The handler of a rank whose program has none."""

    def __init__(self, replaced: Any) -> None:
        self.replaced, self._pid = signal.SIG_DFL if replaced is None else replaced, os.getpid()

    def __call__(self, number: int, _: Any) -> None:
        # A child gets here through a handler of the program's that calls the one that it replaced.
        if os.getpid() != self._pid:
            signal.signal(number, self.replaced)
            signal.raise_signal(number)


def report_handled(send: Callable[[Any], None]) -> None:
    """A trainer that handles SIGTERM may save and exit 0, which from outside looks like finishing."""
    install, look_up = signal.signal, signal.getsignal

    def unwrapped(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Reporting) else handler

    @functools.wraps(install)
    def install_reporting(signalnum: int, handler: Any) -> Any:
        reported = signalnum == signal.SIGTERM and callable(handler)
        return unwrapped(install(signalnum, _Reporting(handler, send) if reported else handler))

    @functools.wraps(look_up)
    def look_up_own(signalnum: int) -> Any:
        return unwrapped(look_up(signalnum))

    signal.signal, signal.getsignal = install_reporting, look_up_own


def survive() -> None:
    """Outlive SIGTERM, which is then reported, until `stop_surviving`. A handler of the program's own stays."""
    handler = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is threading.main_thread() and not callable(handler):
        signal.signal(signal.SIGTERM, _Survive(handler))


def stop_surviving() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _Survive) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler.replaced)


def _before_fork() -> None:
    # Python drops a signal that a child catches before its hooks have run. A blocked one waits for them.
    survives = isinstance(signal.getsignal(signal.SIGTERM), _Survive)
    _forking.blocked = survives and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    if getattr(_forking, "blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _after_fork_in_child() -> None:
    stop_surviving()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
