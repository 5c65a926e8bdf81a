"""Event files under RUN_DIR/tensorboard. Each is written whole, since nothing in a run directory is appended to."""

import contextlib
import io
import time
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from grug.errors import StorageError
from grug.storage import open_store

# The time between files grows as a launch goes on, so that a long run does not write thousands of them a day.
_SHARE_OF_ELAPSED = 1 / 20
_SHORTEST_SECONDS = 5.0
_LONGEST_SECONDS = 300.0


class TensorBoard:
    """Collects events in memory, and stores them as a new file from time to time."""

    def __init__(self, run_dir: str) -> None:
        self._store = open_store(run_dir)
        self._began = self._flushed = time.monotonic()
        self._start_file()

    def begin(self, first_step: int) -> None:
        """Makes TensorBoard drop what an earlier attempt logged from this step on."""
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        self._write(step=step, summary=summary)
        now = time.monotonic()
        if now - self._flushed > min(max((now - self._began) * _SHARE_OF_ELAPSED, _SHORTEST_SECONDS), _LONGEST_SECONDS):
            # If storage is down, the events stay in memory and go out with the next flush.
            with contextlib.suppress(StorageError):
                self._flush()
            self._flushed = time.monotonic()

    def close(self, failed: bool) -> None:
        self._flush()

    def _flush(self) -> None:
        self._store.create(f"tensorboard/events.out.tfevents.{time.time():.6f}.grug", self._file.getvalue())
        self._start_file()

    def _start_file(self) -> None:
        self._file = io.BytesIO()
        self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
