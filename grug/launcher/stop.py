"""Why a launch is to end early: a signal, `grug stop`, or the time limit."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from grug.config.schema import LaunchConfig
from grug.rundir.requests import Request

# For the agreement on a step, the commit and the exit.
_CLOSING_SECONDS = 5.0


class Stop:
    def __init__(self, config: LaunchConfig) -> None:
        self.reason: str | None = None
        self.by_keyboard = False
        self.forced = False
        """Workers do not save, and other commands get little time."""
        self.at_once = False
        self.requests: list[Request] = []
        self.longest_save_seconds: float | None = None
        self._limit = config.run.time_limit
        self._save_timeout = config.faults.save_timeout
        self._launched_at = time.monotonic()

    def request(self, request: Request) -> None:
        self.reason = self.reason or "grug stop"
        self.forced |= request.details["force"]
        self.requests.append(request)

    def check_time_limit(self, now: float, step_seconds: float, saving: bool) -> None:
        if self._limit is None or self.reason is not None:
            return
        unmeasured = min(self._limit / 10, self._save_timeout)
        save = unmeasured if self.longest_save_seconds is None else 2 * self.longest_save_seconds
        reserve = save * (1 + saving) + 2 * step_seconds + min(_CLOSING_SECONDS, self._limit / 4)
        if now - self._launched_at >= self._limit - reserve:
            self.reason = f"run.time_limit={self._limit.text()} is near"

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """Signals belong to the main thread. One that is ignored, as under nohup, stays so."""
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        # A shell ignores SIGINT in a background job, yet `kill -INT` should still stop the run.
        wanted = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) is not signal.SIG_IGN]
        previous = {number: signal.signal(number, self._signalled) for number in wanted}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _signalled(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self.at_once:
                raise KeyboardInterrupt
            self.at_once, self.by_keyboard = self.by_keyboard, True
        self.reason = self.reason or ("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name)
