"""Reads steps out of a command's output."""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence

from grug.protocol import Metrics, StepSeen

# A pattern is tried at every position of a line, so its cost can grow with the square of the length.
_LONGEST_LINE = 4000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class StepReader:
    """Finds the steps and metrics of a watched command with `watch.step_pattern`."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)
        self._last: int | None = None
        self._last_at = time.monotonic()

    def read(self, lines: Sequence[str]) -> Iterator[StepSeen]:
        """Each step that is higher than all before it. Steps that arrive together share the elapsed time equally."""
        found = []
        before = self._last
        for line in lines:
            if (seen := self._parse(line)) and (self._last is None or seen[0] > self._last):
                self._last = seen[0]
                found.append(seen)
        if found:
            now = time.monotonic()
            steps = found[-1][0] - (found[0][0] - 1 if before is None else before)
            seconds, self._last_at = (now - self._last_at) / steps, now
            yield from (StepSeen(step, seconds, metrics) for step, metrics in found)

    def _parse(self, line: str) -> tuple[int, Metrics] | None:
        if (match := self._pattern.search(_COLOUR.sub("", line[:_LONGEST_LINE]))) is None:
            return None
        named = match.groupdict()
        digits = re.sub("[,_]", "", (named.pop("step") if "step" in named else match[1]) or "").strip()
        if not (digits.isdecimal() and len(digits) < 19):
            return None
        metrics: Metrics = {}
        for name, text in named.items():
            with contextlib.suppress(TypeError, ValueError):
                metrics[name] = float(text)
        return int(digits), metrics
