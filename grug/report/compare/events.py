"""A run's events as a comparison needs them."""

import math
import re
from collections.abc import Iterator
from typing import Any

from grug.rundir.directory import RunDirectory

_STEP_EVENT = re.compile(rb'\{"event": "step", "time": [\d.]+, "step": (\d+),')


class ComparedEvents(RunDirectory):
    """A view of a run directory for `read_history`, which may leave out the steps that are not `wanted`.

    A fork has a few hundred steps and its parent perhaps a million, whose parsing would take nearly all the time.
    """

    def __init__(self, directory: RunDirectory, wanted: range | None) -> None:
        super().__init__(directory.store)
        self._wanted = wanted

    def event_lines(self, attempt: int) -> Iterator[bytes]:
        """An attempt's first step always stays, since it tells where the attempt began and which step compiled."""
        is_first = True
        for line in super().event_lines(attempt):
            if self._wanted is None or (match := _STEP_EVENT.match(line)) is None:
                yield line
            elif is_first or int(match[1]) in self._wanted:
                is_first = False
                yield line

    def events(self, attempt: int) -> Iterator[dict[str, Any]]:
        """A metric that was not finite is stored as null. Here it is NaN, so that None means it was not reported."""
        for event in super().events(attempt):
            if None in (metrics := event.get("metrics", {})).values():
                event["metrics"] = {name: math.nan if value is None else value for name, value in metrics.items()}
            yield event
