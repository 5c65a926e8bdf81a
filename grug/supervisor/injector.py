"""Harms a worker on purpose, for `grug drill`. It sees its messages first, so it knows what a fault lands in."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable

from grug.protocol import (
    Busy,
    FaultInjected,
    InjectFault,
    Join,
    Leaving,
    Message,
    Moment,
    SaveEnded,
    SaveStarted,
    SnapshotEnded,
    SnapshotStarted,
    StepDone,
    StepSeen,
)

_SIGNALS = {"kill": signal.SIGKILL, "hang": signal.SIGSTOP, "preemption": signal.SIGTERM}
_BEGINS: dict[type[Message], Moment] = {Join: "recovery", SaveStarted: "save", SnapshotStarted: "snapshot"}
_ENDS: dict[type[Message], Moment] = {
    StepDone: "recovery",
    StepSeen: "recovery",
    SaveEnded: "save",
    SnapshotEnded: "snapshot",
}


class Injector:
    """Carries out at most one `InjectFault` at a time, on the process that `pid` gives."""

    def __init__(self, pid: Callable[[], int], emit: Callable[[Message], None]) -> None:
        self._pid, self._emit = pid, emit
        self._lock = threading.RLock()
        self._order: InjectFault | None = None
        self._timer: threading.Timer | None = None
        self._inside: set[Moment] = set()
        self._excused = 0

    def arm(self, order: InjectFault) -> None:
        with self._lock:
            self._order, self._timer = order, None
            self._start_timer()

    def disarm(self) -> None:
        with self._lock:
            self._order = None

    def see(self, message: Message) -> None:
        """Call it with each message to or from the worker, before passing that on."""
        with self._lock:
            if ending := _ENDS.get(type(message)):
                if self._order is not None and self._order.moment == ending and ending in self._inside:
                    self._fire(self._order)
                self._inside.discard(ending)
            elif beginning := _BEGINS.get(type(message)):
                self._inside.add(beginning)
            elif isinstance(message, Busy):
                self._excused += -1 if message.ended else 1
            elif isinstance(message, Leaving):
                self._order = None
            self._start_timer()

    def _start_timer(self) -> None:
        order = self._order
        if order is not None and self._timer is None and order.moment in (*self._inside, "training"):
            self._timer = threading.Timer(order.delay, self._fire, [order])
            self._timer.daemon = True
            self._timer.start()

    def _fire(self, order: InjectFault) -> None:
        with self._lock:
            if order is not self._order:
                return
            self._timer = None
            # A hang in a compile, a phase or the wait for a save would last until that one's far longer deadline.
            if order.moment not in (*self._inside, "training") or (order.kind == "hang" and self._excused > 0):
                return
            self._order = None
            moments: list[Moment] = [order.moment, "recovery", "save", "snapshot"]
            self._emit(FaultInjected(order.kind, next((each for each in moments if each in self._inside), "training")))
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid(), _SIGNALS[order.kind])
