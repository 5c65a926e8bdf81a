"""What a launcher prints. Workers' output goes to stdout, and grug's own words to stderr.

No call waits for the reader. What it does not take is queued, and beyond a limit it is dropped and counted.
"""

import contextlib
import shutil
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from grug.launcher.output import BackgroundWriter, is_same_file
from grug.text import clock, count, loss_text, number, only_colours, printable, share_text

_REDRAW_SECONDS = 0.2
_PLAIN_LINE_SECONDS = 5.0
# In characters. grug's own words have more room, so that workers' output cannot crowd them out.
_MOST_QUEUED_OUTPUT = 4 << 20
_MOST_QUEUED = 5 << 20
_CLEAR_LINE = "\r\x1b[K"


class Console:
    """Any thread may print."""

    def __init__(self, total_steps: int | None, stdout: TextIO | None = None, stderr: TextIO | None = None) -> None:
        self._total_steps = total_steps
        self._stdout, self._stderr = stdout or sys.stdout, stderr or sys.stderr
        for stream in (self._stdout, self._stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        self._terminal = self._stderr.isatty()
        # One writer keeps the order of two streams that end in one place. Two keep a stalled one from the other.
        self._errors = BackgroundWriter()
        self._output = self._errors if is_same_file(self._stdout, self._stderr) else BackgroundWriter()
        self._dropped_lines = 0
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._recent_mfu: deque[float] = deque(maxlen=20)
        self._has_just_validated = False
        self._progress = ""
        self._last_warning = ""
        self._shown_at = float("-inf")
        self._lock = threading.RLock()

    def say(self, text: str) -> None:
        self._print(f"{printable(text)}\n", self._stderr, self._errors, _MOST_QUEUED)

    def warn(self, text: str) -> None:
        # Every rank tends to have the same complaint.
        if text != self._last_warning:
            self._last_warning = text
            self.say(f"warning: {text}")

    def output(self, rank: int, lines: Sequence[str]) -> None:
        text = only_colours("".join(f"[rank {rank}] {line}\n" for line in lines))
        self._print(text, self._stdout, self._output, _MOST_QUEUED_OUTPUT)

    def step(self, step: int, seconds: float, metrics: Mapping[str, Any]) -> None:
        self._recent_seconds.append(seconds)
        if isinstance(mfu := metrics.get("mfu"), int | float):
            self._recent_mfu.append(mfu)
        self._show_validation(step, metrics)
        now = time.monotonic()
        if step != self._total_steps and now - self._shown_at < (
            _REDRAW_SECONDS if self._terminal else _PLAIN_LINE_SECONDS
        ):
            return
        self._shown_at = now
        line = self._progress_line(step, metrics)
        if self._terminal:
            self._progress = line
            self._print("", self._stderr, self._errors, _MOST_QUEUED_OUTPUT)
        else:
            self.say(line)

    def _show_validation(self, step: int, metrics: Mapping[str, Any]) -> None:
        """A loop that reports one in every step gets a line only for its first and its last."""
        loss, bits = metrics.get("eval_loss"), metrics.get("eval_bits_per_byte")
        if isinstance(loss, int | float) and (not self._has_just_validated or step == self._total_steps):
            per_byte = f", {loss_text(bits)} bits per byte" if isinstance(bits, int | float) else ""
            self.say(f"validation at step {step}: loss {loss_text(loss)}{per_byte}")
        self._has_just_validated = loss is not None

    def end_progress(self) -> None:
        """Leave the progress line standing."""
        if line := self._progress:
            self._progress = ""
            self.say(line)

    def close(self) -> None:
        """Write what is queued, for as long as the reader takes any."""
        self.end_progress()
        if self._output is not self._errors:
            self._dropped_lines += self._output.close()
        self._report_dropped()
        self._errors.close()

    def _progress_line(self, step: int, metrics: Mapping[str, Any]) -> str:
        # The median, so that neither a compile nor a save skews the rate.
        seconds = max(statistics.median_low(self._recent_seconds), 1e-9)
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        parts = [f"step {step}/{self._total_steps}" if self._total_steps else f"step {step}"]
        if "loss" in numbers:
            parts.append(f"loss {loss_text(numbers['loss'])}")
        parts.append(
            f"{number(numbers['tokens'] / seconds)} tokens/s" if "tokens" in numbers else f"{seconds:.3g} s/step"
        )
        if self._recent_mfu:
            parts.append(f"MFU {share_text(statistics.median(self._recent_mfu))}")
        if (dropped := numbers.get("dropped")) is not None:
            parts.append(f"dropped {share_text(dropped)}")
        if self._total_steps and len(self._recent_seconds) > 1:
            parts.append(f"{clock(max(self._total_steps - step, 0) * seconds)} left")
        return "  ".join(parts)

    def _print(self, text: str, stream: TextIO, writer: BackgroundWriter, limit: int) -> None:
        with self._lock:
            if writer.backlog > limit:
                self._dropped_lines += text.count("\n")
                return
            if max(self._output.backlog, self._errors.backlog) < _MOST_QUEUED_OUTPUT // 2:
                self._report_dropped()
            redraws = self._terminal and writer is self._errors
            if redraws:
                writer.write(self._stderr, _CLEAR_LINE)
            writer.write(stream, text)
            if redraws and self._progress:
                writer.write(self._stderr, self._progress[: shutil.get_terminal_size().columns - 1])

    def _report_dropped(self) -> None:
        if lines := self._dropped_lines:
            self._dropped_lines = 0
            notice = f"dropped {count(lines, 'line')} that nothing was reading"
            start = _CLEAR_LINE if self._terminal else ""
            self._errors.write(self._stderr, f"{start}warning: {notice}. `grug logs` has the workers' output.\n")
