"""What a launcher prints. Workers' output goes to stdout, and grug's own words to stderr."""

import contextlib
import re
import shutil
import statistics
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from grug.text import allocator_text, clock, count, ranks_text

# `grug submit` waits for this.
STARTED = "started: "

_REDRAW_SECONDS = 0.2
_PLAIN_LINE_SECONDS = 5.0
# Colours pass. Anything else could move the cursor or retitle the terminal.
_CONTROL = re.compile(r"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b-\x1a\x1c-\x1f\x7f-\x9f]")


class Display:
    def __init__(self, total_steps: int | None) -> None:
        self._total_steps = total_steps
        self._terminal = sys.stderr.isatty()
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._progress = ""
        self._last_warning = ""
        self._shown_at = float("-inf")
        self._lock = threading.Lock()

    def say(self, text: str) -> None:
        self._print(f"{text}\n", sys.stderr)

    def warn(self, text: str) -> None:
        # Every rank tends to have the same complaint.
        if text != self._last_warning:
            self._last_warning = text
            self.say(f"warning: {text}")

    def started(self, workers: int) -> None:
        self.say(f"{STARTED}{count(workers, 'worker')} running")

    def output(self, rank: int, lines: Sequence[str]) -> None:
        shown = (_CONTROL.sub("", line) for line in lines)
        self._print("".join(f"[rank {rank}] {line}\n" for line in shown), sys.stdout)

    def allocators(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        groups = defaultdict(list)
        for rank, settings in enumerate(by_rank):
            groups[allocator_text(settings)].append(rank)
        for text, ranks in groups.items():
            self.say(f"read back inside {ranks_text(ranks)}: {text}")

    def step(self, step: int, seconds: float, metrics: Mapping[str, Any]) -> None:
        self._recent_seconds.append(seconds)
        now = time.monotonic()
        if step != self._total_steps and now - self._shown_at < (
            _REDRAW_SECONDS if self._terminal else _PLAIN_LINE_SECONDS
        ):
            return
        self._shown_at = now
        line = self._progress_line(step, metrics)
        if self._terminal:
            self._progress = line
            self._print("", sys.stderr)
        else:
            self.say(line)

    def close(self) -> None:
        """Leave the progress line standing."""
        if line := self._progress:
            self._progress = ""
            self.say(line)

    def _progress_line(self, step: int, metrics: Mapping[str, Any]) -> str:
        # The median, so that neither a compile nor a save skews the rate.
        seconds = max(statistics.median_low(self._recent_seconds), 1e-9)
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        parts = [f"step {step}/{self._total_steps}" if self._total_steps else f"step {step}"]
        if "loss" in numbers:
            parts.append(f"loss {numbers['loss']:.3f}")
        parts.append(f"{numbers['tokens'] / seconds:,.0f} tokens/s" if "tokens" in numbers else f"{seconds:.3g} s/step")
        if "dropped" in numbers:
            parts.append(f"dropped {numbers['dropped']:.1%}")
        if self._total_steps and len(self._recent_seconds) > 1:
            parts.append(f"{clock(max(self._total_steps - step, 0) * seconds)} left")
        return "  ".join(parts)

    def _print(self, text: str, stream: TextIO) -> None:
        # A closed terminal or pipe is no reason to end a run.
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._terminal:
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            encoding = stream.encoding or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)
            if self._progress:
                print(self._progress[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
