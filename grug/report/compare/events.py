"""A run's events as a comparison needs them."""

import math
import re
from collections.abc import Iterator
from typing import Any

from grug.rundir.directory import RunDirectory

_STEP_EVENT = re.compile(rb'\{"event": "step", "time": [\d.]+, "step": (\d+),')
_MEMORY_EVENT = b'{"event": "memory",'


class ComparedEvents(RunDirectory):
    """A view of a run directory for `read_history`, which may leave out the steps that are not `wanted`.

    A fork has a few hundred steps and its parent perhaps a million, whose parsing would take nearly all the time.
    """

    def __init__(self, directory: RunDirectory, wanted: range | None) -> None:
        super().__init__(directory.store)
        self._wanted = wanted

    def event_lines(self, attempt: int) -> Iterator[bytes]:
        lines = super().event_lines(attempt)
        return lines if self._wanted is None else _within(lines, self._wanted)

    def events(self, attempt: int) -> Iterator[dict[str, Any]]:
        """A metric that was not finite is stored as null. Here it is NaN, so that None means it was not reported."""
        for event in super().events(attempt):
            if None in (metrics := event.get("metrics", {})).values():
                event["metrics"] = {name: math.nan if value is None else value for name, value in metrics.items()}
            yield event


def _within(lines: Iterator[bytes], wanted: range) -> Iterator[bytes]:
    """An attempt's events, without the steps and the memory samples that lie outside these steps.

    Its first step stays, which tells where it began and which step compiled. So does the sample before those that are
    wanted, since each covers the time from the one before.
    """
    step, is_sample_wanted = None, False
    held_back: list[bytes] = []
    for line in lines:
        if match := _STEP_EVENT.match(line):
            is_first, step = step is None, int(match[1])
            if step in wanted:
                is_sample_wanted = True
                yield line
            elif is_first:
                yield line
        elif not line.startswith(_MEMORY_EVENT):
            yield line
        elif is_sample_wanted or (step is not None and step + 1 in wanted):
            yield from (*held_back, line)
            held_back, is_sample_wanted = [], False
        else:
            held_back = [line]
    yield from held_back
