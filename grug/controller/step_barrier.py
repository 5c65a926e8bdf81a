"""Agreeing on a step that the cadence alone does not fix.

That is the step of a save by time, on request, before a stop or after a failed save, and of a change to the cadence.
The barrier asks every rank for its position, and picks the first step that none has passed. So no rank's clock counts.
"""

import math

from grug.controller.events import SaveRequest
from grug.protocol import AskPosition, AtStep, CadenceSettings

_LONGEST_RETRY_SECONDS = 300.0


class StepBarrier:
    def __init__(self) -> None:
        self.stop_step: int | None = None
        """The step at which the ranks have been told to save and stop."""
        self._stop_wanted = False
        self._cadence: CadenceSettings | None = None
        # While ranks are being asked: their positions, and whether the step is for a save.
        self._positions: dict[int, int] | None = None
        self._asking_to_save = False
        self._agreed_save: int | None = None
        self._last_save_at: float | None = None
        self._retry_at = math.inf
        self._failed_saves = 0
        # A request is new, then part of a round of asking, and then waits for the save of the agreed step.
        self._new_requests: list[SaveRequest] = []
        self._asking_for: list[SaveRequest] = []
        self._awaiting: list[tuple[int, SaveRequest]] = []

    def request_save(self, request: SaveRequest) -> None:
        self._new_requests.append(request)

    def save_soon(self) -> None:
        """A save is due now, for which nobody awaits an answer."""
        self._retry_at = -math.inf

    def count_from(self, last_save_at: float | None) -> None:
        """The time until the next save counts from one of an earlier attempt."""
        self._last_save_at = last_save_at

    def request_stop(self) -> None:
        self._stop_wanted = True

    def request_cadence(self, settings: CadenceSettings) -> None:
        self._cadence = {**(self._cadence or {}), **settings}

    def poll(self, every_time: float | None, saving: bool, now: float) -> AskPosition | None:
        """The question to send, if a step is needed. Call it only while every rank is inside its loop."""
        if self._last_save_at is None:
            self._last_save_at = now
        if self._positions is not None or self.stop_step is not None:
            return None
        due = now >= self._retry_at or (every_time is not None and now - self._last_save_at >= every_time)
        # A save that is due by time is put off while another is under way or agreed. Any other queues in the ranks.
        save = self._stop_wanted or bool(self._new_requests) or (due and not saving and self._agreed_save is None)
        if not (save or self._cadence):
            return None
        self._positions, self._asking_to_save = {}, save
        self._asking_for, self._new_requests = self._new_requests, []
        return AskPosition()

    def add_position(self, rank: int, step: int, world_size: int) -> AtStep | None:
        """The order to send, once every rank has answered."""
        if self._positions is None:
            return None
        self._positions.setdefault(rank, step)
        if len(self._positions) < world_size:
            return None
        agreed, self._positions = max(self._positions.values()) + 1, None
        self._awaiting += [(agreed, request) for request in self._asking_for]
        self._asking_for = []
        if save := self._asking_to_save or self._stop_wanted:
            self._agreed_save = agreed
        if self._stop_wanted:
            self.stop_step = agreed
        cadence, self._cadence = self._cadence, None
        return AtStep(agreed, save, self._stop_wanted, cadence)

    def save_started(self, step: int, now: float) -> None:
        self._last_save_at, self._retry_at = now, math.inf
        if self._agreed_save is not None and step >= self._agreed_save:
            self._agreed_save = None

    def save_ended(self, step: int, committed: bool, now: float) -> list[SaveRequest]:
        """The requests that this save answers."""
        self._failed_saves = 0 if committed else self._failed_saves + 1
        if self._failed_saves:
            self._retry_at = now + min(2.0 ** min(self._failed_saves - 1, 16), _LONGEST_RETRY_SECONDS)
        answered = [request for agreed, request in self._awaiting if agreed <= step]
        self._awaiting = [(agreed, request) for agreed, request in self._awaiting if agreed > step]
        return answered

    def unanswered(self) -> list[SaveRequest]:
        return [*self._new_requests, *self._asking_for, *(request for _, request in self._awaiting)]
