"""A rank's side of agreeing on a step that the cadence alone does not fix.

Asked for its position, a rank answers from the link's thread, and passes no further step until the launcher has
chosen one that no rank has passed. Between such requests the barrier costs a lock, and no message or collective.
"""

import threading

from grug.protocol import AskPosition, AtStep, Position
from grug.worker.link import Link


class StepBarrier:
    """Holds the training loop at the end of a step while the launcher chooses the step for a request."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._changed = threading.Condition()
        self._passed = 0
        self._closed = False
        self._requests: list[AtStep] = []
        link.on(AskPosition, self._close)
        link.on(AtStep, self._open)

    def start_from(self, step: int) -> None:
        with self._changed:
            self._passed = step

    def pass_step(self, step: int) -> list[AtStep]:
        """Wait until the barrier is open, and return the requests that are due at this step."""
        with self._changed:
            self._changed.wait_for(lambda: not self._closed)
            self._passed = step
            due = [request for request in self._requests if request.step <= step]
            self._requests = [request for request in self._requests if request.step > step]
        return due

    def _close(self, _: AskPosition) -> None:
        with self._changed:
            self._closed = True
            self._link.send(Position(self._passed))

    def _open(self, request: AtStep) -> None:
        with self._changed:
            self._closed = False
            self._requests.append(request)
            self._changed.notify_all()
