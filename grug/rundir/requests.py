"""Requests from the command line to a live launcher, and its answers.

A request lies under the number of the launch that it is for and names an attempt, so none acts on a later run.
"""

import contextlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from grug.errors import ConfigError, RunFailed, StorageError
from grug.rundir.directory import RunDirectory, encode
from grug.rundir.lease import live_owner

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Request:
    key: str
    kind: str
    attempt: int
    details: dict[str, Any]


def ask(directory: RunDirectory, kind: str, **details: Any) -> dict[str, Any]:
    """Send a request to the run's launcher, and wait for its answer. An answer with an `error` is raised."""
    owner = live_owner(directory)
    if owner is None:
        raise ConfigError(
            f"{directory.url} is not running. `grug status` says how it ended; `grug resume` continues it."
        )
    key = f"requests/{owner['number']:06d}/{time.time_ns()}-{secrets.token_hex(4)}"
    attempt = max(directory.attempts(), default=1)
    directory.store.create(f"{key}.json", encode({"kind": kind, "attempt": attempt, "details": details}))
    while True:
        # Asked first, since the launcher answers before it lets go of the run.
        alive = (live_owner(directory) or {}).get("number") == owner["number"]
        if (answer := directory.read(f"{key}.answer")) is not None:
            if "error" in answer:
                raise (ConfigError if answer.get("refused") else RunFailed)(answer["error"])
            return answer
        if not alive:
            raise RunFailed(f"the launcher of {directory.url} ended without an answer. See `grug status`.")
        time.sleep(_POLL_SECONDS / 2)


class Mailbox:
    """The launcher's side. Storage is read and written in a thread of its own."""

    def __init__(self, directory: RunDirectory, launch: int, deliver: Callable[[Request], None]) -> None:
        self._directory = directory
        self._prefix = f"requests/{launch:06d}"
        self._deliver = deliver
        self._seen: set[str] = set()
        self._answers: deque[tuple[str, Mapping[str, Any]]] = deque()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_polling, name="grug-requests", daemon=True)
        self._thread.start()

    def answer(self, key: str, answer: Mapping[str, Any]) -> None:
        self._answers.append((key, answer))

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep_polling(self) -> None:
        while True:
            closed = self._closed.wait(_POLL_SECONDS)
            with contextlib.suppress(StorageError):
                while self._answers:
                    key, answer = self._answers[0]
                    self._directory.store.create(f"{key}.answer", encode(answer))
                    self._answers.popleft()
                if not closed:
                    self._collect()
            if closed:
                return

    def _collect(self) -> None:
        for name in self._directory.store.list(self._prefix):
            key = f"{self._prefix}/{name}"
            if name.endswith(".json") and name not in self._seen and (request := self._directory.read(key)):
                self._seen.add(name)
                self._deliver(
                    Request(key.removesuffix(".json"), request["kind"], request["attempt"], request["details"])
                )
