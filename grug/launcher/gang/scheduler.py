"""Steps that the cadence alone does not fix: of a save by time, on request, before a stop or after a failure, and of
a change to the cadence itself.

Only the launcher's clock is read. It asks every rank for its position, and picks the first step that none has passed.
"""

import time
from typing import Any, cast

from grug.launcher.gang.context import Context
from grug.launcher.gang.saves import Saves
from grug.protocol import AskPosition, AtStep, SaveEnded
from grug.rundir.requests import Request

_LONGEST_RETRY_SECONDS = 300.0


class Scheduler:
    def __init__(self, context: Context, saves: Saves) -> None:
        self._context = context
        self._saves = saves
        self._positions: dict[int, int] | None = None
        self._agreed_step = 0
        self._last_save_at: float | None = None
        self._retry_at = float("inf")
        self._failures = 0
        self._stop_wanted = False
        self._save_wanted = False
        self._cadence: dict[str, Any] | None = None
        self.stop_step: int | None = None
        self._new_requests: list[Request] = []
        self._asking_for: list[Request] = []
        self._awaited: list[tuple[int, Request]] = []

    def request(self, request: Request) -> None:
        self._new_requests.append(request)

    def stop(self) -> None:
        self._stop_wanted = True

    def change_cadence(self, settings: dict[str, Any]) -> None:
        self._cadence = (self._cadence or {}) | settings

    def tick(self) -> None:
        """Call this while every rank is inside its loop."""
        now = time.monotonic()
        if self._last_save_at is None:
            self._last_save_at = now
        every = self._context.config.checkpoint.every_time
        by_time = now >= self._retry_at or (every is not None and now - self._last_save_at >= every)
        # A save due by time is put off while another is under way or agreed. Any other waits its turn in the ranks.
        idle = self._saves.current is None and not self._agreed_step
        save = self._stop_wanted or bool(self._new_requests) or (by_time and idle)
        if (save or self._cadence) and self._positions is None and self.stop_step is None:
            self._save_wanted = save
            self._positions, self._asking_for, self._new_requests = {}, self._new_requests, []
            self._context.send(AskPosition())

    def hear(self, rank: int, step: int) -> None:
        if self._positions is None:
            return
        self._positions.setdefault(rank, step)
        if len(self._positions) == self._context.config.cluster.world_size:
            agreed, self._positions = max(self._positions.values()) + 1, None
            self._awaited += [(agreed, request) for request in self._asking_for]
            self._asking_for = []
            if save := self._save_wanted or self._stop_wanted:
                self._agreed_step = agreed
            if self._stop_wanted:
                self.stop_step = agreed
            self._context.send(AtStep(agreed, save, self._stop_wanted, cast(Any, self._cadence)))
            self._cadence = None

    def save_started(self, step: int) -> None:
        self._last_save_at, self._retry_at = time.monotonic(), float("inf")
        if step >= self._agreed_step:
            self._agreed_step = 0

    def save_ended(self, ended: SaveEnded) -> None:
        self._failures = 0 if ended.committed else self._failures + 1
        if self._failures:
            self._retry_at = time.monotonic() + min(2.0 ** min(self._failures - 1, 16), _LONGEST_RETRY_SECONDS)
        self._answer([request for step, request in self._awaited if step <= ended.step], self._saves.last_error)
        self._awaited = [(step, request) for step, request in self._awaited if step > ended.step]

    def close(self, error: str | None) -> None:
        """Answer what is left. A run that ended well has just saved its last step, unless it was told not to."""
        if not self._context.config.checkpoint.at_end:
            error = error or "the run has ended"
        self._answer([*self._new_requests, *self._asking_for, *(request for _, request in self._awaited)], error)

    def _answer(self, requests: list[Request], error: str | None) -> None:
        context, newest = self._context, self._context.shelf.newest
        for request in requests:
            if error is None and newest is not None:
                context.mailbox.answer(request, step=newest.step, path=context.directory.store.path(newest.key))
            else:
                context.mailbox.answer(request, error=f"nothing was saved: {error or 'the run has ended'}")
