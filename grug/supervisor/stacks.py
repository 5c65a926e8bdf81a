"""Collects the Python stacks of a worker that may be stuck."""

import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

_ANSWER_SECONDS = 2.0
_POLL_SECONDS = 0.05
_MOST_PROCESSES = 4
_FROZEN = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def collect(pids: Sequence[int], file: Path) -> tuple[str, bool]:
    """The stacks that the processes append to `file` when signalled, and whether one of them could not."""
    texts, frozen = [], False
    for pid in pids[:_MOST_PROCESSES]:
        try:
            text = "" if psutil.Process(pid).status() in _FROZEN else _request_dump(pid, file)
        except (OSError, psutil.Error):
            continue
        texts.append(text)
        frozen |= not text
    return "\n".join(filter(None, texts)), frozen


def _request_dump(pid: int, file: Path) -> str:
    start = size = file.stat().st_size
    os.kill(pid, signal.SIGURG)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        before, size = size, file.stat().st_size
        # A dump has no end marker, so it is complete when the file stops growing.
        if size == before > start:
            break
    return file.read_bytes()[start:].decode(errors="replace")
