"""Reads a worker's output: hides its secrets, passes it to the log, and reports the lines and steps in it."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO

from grug.config.env.passwords import mask_passwords
from grug.process.tree import ProcessTree
from grug.protocol import Failed, Message, Output, Preempted
from grug.supervisor.log import Log
from grug.supervisor.setup import Setup
from grug.supervisor.steps import StepReader
from grug.text import count

_LAST_LINES = 30
_DRAIN_SECONDS = 5
_MOST_RANKS_ECHOED = 8
_ECHO_BYTES_PER_SECOND = 256 << 10
_ECHO_BURST_BYTES = 10 << 20
_ECHO_BYTES_FOR_EACH_LINE = 32
_LONGEST_LINE = 1 << 20
# Hiding a value such as "1" would garble the log, and protect nothing.
_SHORTEST_SECRET = 4
# On CPUs every thread of every collective prints this, in pieces. It is stored, but not shown.
_GLOO_GREETING = re.compile(r"^\[Gloo\] Rank|Expected number of connected peer ranks")
# JAX's own SIGTERM handler is in C++, where the agent cannot see it. It prints this.
_JAX_CAUGHT_SIGTERM = "SIGTERM caught at"


class Redactor:
    """Replaces the values of secrets with `***`, and masks the password of any URL."""

    def __init__(self, secrets: Iterable[str]) -> None:
        # Output is read by line, so each line of a secret is hidden by itself.
        parts = {line.strip() for secret in secrets for line in secret.splitlines()}
        self._parts = sorted((part for part in parts if len(part) >= _SHORTEST_SECRET), key=len, reverse=True)
        self.longest = len(self._parts[0].encode(errors="surrogateescape")) if self._parts else 0

    def text(self, text: str) -> str:
        for part in self._parts:
            text = text.replace(part, "***")
        return mask_passwords(text)

    def bytes(self, data: bytes) -> bytes:
        if not self._parts and b"@" not in data:
            return data
        return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def whole_lines(stream: IO[bytes], redactor: Redactor) -> Iterator[bytes]:
    """Redacted pieces of `stream` that end where a line does, or where a progress bar redraws."""
    rest = b""
    while chunk := stream.read(1 << 16):
        rest += chunk
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        if not end and len(rest) > _LONGEST_LINE:
            rest = redactor.bytes(rest)
            end = max(len(rest) - redactor.longest, 0)
        if end:
            yield redactor.bytes(rest[:end])
            rest = rest[end:]
    if rest:
        yield redactor.bytes(rest)


def _shown_lines(data: bytes) -> list[str]:
    lines = re.split(r"\r\n|[\r\n]", data.decode(errors="replace").removesuffix("\n").removesuffix("\r"))
    return [line for line in lines if line.strip() and not _GLOO_GREETING.search(line)]


def last_line(tree: ProcessTree, redactor: Redactor) -> str:
    """Of a process that has ended with its output unread."""
    with tree.output as stream:
        lines = _shown_lines(b"".join(whole_lines(stream, redactor)))
    return lines[-1][:1000] if lines else ""


class _Echo:
    """Sends lines for the launcher to show, at a rate that cannot crowd out the messages that control the run."""

    def __init__(self, report: Callable[[Message], None]) -> None:
        self._report = report
        self._allowance = float(_ECHO_BURST_BYTES)
        self._counted_at = time.monotonic()
        self._left_out = 0

    def send(self, lines: list[str]) -> None:
        now = time.monotonic()
        earned, self._counted_at = (now - self._counted_at) * _ECHO_BYTES_PER_SECOND, now
        self._allowance = min(self._allowance + earned, _ECHO_BURST_BYTES)
        # Once lines are left out, a second's allowance is saved up, so that the notes about them stay few.
        if self._allowance < (_ECHO_BYTES_PER_SECOND if self._left_out else 0):
            self._left_out += len(lines)
            return
        self._allowance -= sum(map(len, lines)) + _ECHO_BYTES_FOR_EACH_LINE * len(lines)
        self.note_left_out()
        self._report(Output(lines))

    def note_left_out(self) -> None:
        if left_out := self._left_out:
            self._left_out = 0
            self._report(Output([f"[grug: {count(left_out, 'line')} came too fast to show. See `grug logs`.]"]))


class OutputReader:
    """Follows one worker's stdout and stderr on a thread of its own, from `start` until they end."""

    def __init__(
        self, setup: Setup, redactor: Redactor, report: Callable[[Message], None], has_joined: Callable[[], bool]
    ) -> None:
        """`has_joined` says whether the command has started a `grug.Worker`, which reports its own steps."""
        self._setup = setup
        self._redactor = redactor
        self._report = report
        self._has_joined = has_joined
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)

    def start(self, tree: ProcessTree) -> None:
        setup, info = self._setup, self._setup.rank_info
        self._log = Log(info, self._report, partial(setup.directory.write_bulk_output, setup.spec.attempt, info.rank))
        self._reader = threading.Thread(target=self._read, args=(tree,), name="grug-output", daemon=True)
        self._reader.start()

    def add_to_log(self, text: str) -> None:
        """Store grug's own `text` among the worker's output, without showing it."""
        self._log.add(self._redactor.bytes(text.encode()))

    def close(self) -> list[str]:
        """Wait until the rest of the output is read and sent, and return its last lines."""
        self._reader.join(_DRAIN_SECONDS)
        self._log.close()
        return list(self._last_lines)

    def _read(self, tree: ProcessTree) -> None:
        info, pattern = self._setup.rank_info, self._setup.resolved.config.watch.step_pattern
        steps = StepReader(pattern) if pattern else None
        echo = _Echo(self._report)
        with tree.output as stream:
            for data in whole_lines(stream, self._redactor):
                self._log.add(data)
                lines = _shown_lines(data)
                self._last_lines.extend(line[:1000] for line in lines[-_LAST_LINES:])
                if lines and (info.rank == 0 or info.world_size <= _MOST_RANKS_ECHOED):
                    echo.send(lines)
                if steps is not None and not self._has_joined():
                    for seen in steps.read(lines):
                        if failure := _missed_checkpoint(seen.step, self._setup.spec.marked_step):
                            # By the time that the launcher could answer, it might have saved over a checkpoint.
                            self._report(failure)
                            tree.kill()
                            steps = None
                            break
                        self._report(seen)
                if any(_JAX_CAUGHT_SIGTERM in line for line in lines):
                    self._report(Preempted("was sent SIGTERM"))
        echo.note_left_out()


def _missed_checkpoint(step: int, marked_step: int | None) -> Failed | None:
    """The failure to report if a watched command prints a step below its newest checkpoint."""
    if marked_step is None or step >= marked_step:
        return None
    message = (
        f"it began at step {step}, below its checkpoint of step {marked_step}, so it has not resumed. It was killed "
        "before it could overwrite anything. Check that the command restores from where watch.checkpoints looks."
    )
    return Failed("error", message, final=True)
