"""Settings for following a command that does not use grug.Worker."""

import re
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class WatchConfig:
    """How to follow a command that does not use grug.Worker."""

    step_pattern: str | None = None
    """A regular expression over its output. Its group `step`, or its first, is the step. Others are metrics."""
    checkpoints: str | None = None
    """A glob of its commit markers. The step is the last number in the text that the wildcards match."""

    def problems(self) -> Iterator[tuple[str, str]]:
        """As (dotted key at fault, message)."""
        key = "watch.step_pattern"
        try:
            if self.step_pattern is not None and not re.compile(self.step_pattern).groups:
                yield key, rf"{key} has no group. Put the step's number in one, as in 'step (\d+)'."
        except (re.error, OverflowError, RecursionError) as error:
            yield key, f"{key} is not a regular expression: {error}. In YAML, put it in single quotes."
        if self.checkpoints is not None and not re.search(r"[*?\[]", self.checkpoints):
            yield "watch.checkpoints", "watch.checkpoints has no wildcard. Put * where the step's number is."
