"""Reads a worker's output: hides its secrets, stores it as log segments, and reports the lines and steps in it."""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO

from grug.config.env.passwords import mask_passwords
from grug.errors import StorageError
from grug.process.tree import ProcessTree
from grug.protocol import Failed, Message, Output, Preempted
from grug.supervisor.setup import Setup
from grug.supervisor.steps import StepReader

_LAST_LINES = 30
_DRAIN_SECONDS = 5
_FLUSH_SECONDS = 10
_MOST_RANKS_ECHOED = 8
_LONGEST_LINE = 1 << 20
_MOST_UNWRITTEN = 32 << 20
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


class Log:
    """Keeps the last lines, and stores everything in numbered segments. Storage never holds up the worker."""

    def __init__(self, write_segment: Callable[[int, bytes], None], every_seconds: float) -> None:
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._write_segment = write_segment
        self._every_seconds = every_seconds
        self._unwritten = bytearray()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="grug-log", daemon=True)
        self._writer.start()

    def add(self, data: bytes) -> list[str]:
        """Take the worker's own output, and return it as lines."""
        self.store(data)
        lines = re.split(r"\r\n|[\r\n]", data.decode(errors="replace").removesuffix("\n").removesuffix("\r"))
        lines = [line for line in lines if line.strip() and not _GLOO_GREETING.search(line)]
        self.last_lines.extend(line[:1000] for line in lines[-_LAST_LINES:])
        return lines

    def store(self, data: bytes) -> None:
        with self._lock:
            self._unwritten += data
            if len(self._unwritten) > _MOST_UNWRITTEN:
                self._unwritten[: _MOST_UNWRITTEN // 2] = b"[grug: output came faster than storage took it]\n"

    def close(self) -> None:
        self._closed.set()
        # The wait is limited, so that a storage outage does not delay the report of the worker's exit.
        self._writer.join(_FLUSH_SECONDS)

    def _keep_writing(self) -> None:
        number, segment = 1, b""
        while True:
            closed = self._closed.wait(self._every_seconds)
            try:
                # A segment that failed is tried again as it was: the first try may have reached storage.
                for _ in range(2 if segment else 1):
                    if segment := segment or self._take():
                        self._write_segment(number, segment)
                        number, segment = number + 1, b""
            except StorageError:
                pass
            if closed:
                return

    def _take(self) -> bytes:
        with self._lock:
            data, self._unwritten = self._unwritten, bytearray()
        return bytes(data)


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

    def start(self, tree: ProcessTree) -> None:
        setup, info = self._setup, self._setup.rank_info
        # The more ranks, the less often each one writes, so that the gang's rate of new objects stays flat.
        every_seconds = max(1.0, info.world_size / 32) if info.rank else 1.0
        self._log = Log(partial(setup.directory.write_log, setup.spec.attempt, info.rank), every_seconds)
        self._reader = threading.Thread(target=self._read, args=(tree,), name="grug-output", daemon=True)
        self._reader.start()

    def add_to_log(self, text: str) -> None:
        """Store grug's own `text` among the worker's output, without showing it."""
        self._log.store(self._redactor.bytes(text.encode()))

    def close(self) -> list[str]:
        """Wait until the rest of the output is read and stored, and return its last lines."""
        self._reader.join(_DRAIN_SECONDS)
        self._log.close()
        return list(self._log.last_lines)

    def _read(self, tree: ProcessTree) -> None:
        info, pattern = self._setup.rank_info, self._setup.resolved.config.watch.step_pattern
        steps = StepReader(pattern) if pattern else None
        with tree.output as stream:
            for data in whole_lines(stream, self._redactor):
                lines = self._log.add(data)
                if info.rank == 0 or info.world_size <= _MOST_RANKS_ECHOED:
                    self._report(Output(lines))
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


def _missed_checkpoint(step: int, marked_step: int | None) -> Failed | None:
    """The failure to report if a watched command prints a step below its newest checkpoint."""
    if marked_step is None or step >= marked_step:
        return None
    message = (
        f"it began at step {step}, below its checkpoint of step {marked_step}, so it has not resumed. It was killed "
        "before it could overwrite anything. Check that the command restores from where watch.checkpoints looks."
    )
    return Failed("error", message, final=True)
