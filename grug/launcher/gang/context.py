"""What the attempts of one launch share."""

import queue
from dataclasses import dataclass

from grug.backends.base import Backend
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.launcher.console import Display
from grug.launcher.lineage import Source
from grug.launcher.lookout import Lookout
from grug.launcher.metrics import Export
from grug.launcher.settings import Settings
from grug.launcher.shelf import Shelf
from grug.launcher.stop import Stop
from grug.protocol import EVERY_RANK, Envelope, Message
from grug.rundir.directory import RunDirectory
from grug.rundir.lease import Lease
from grug.rundir.recorder import Recorder
from grug.rundir.requests import Mailbox, Request


@dataclass(frozen=True)
class Context:
    settings: Settings
    run_id: str
    directory: RunDirectory
    ownership: Lease
    recorder: Recorder
    export: Export
    shelf: Shelf
    lookout: Lookout
    display: Display
    backend: Backend
    mailbox: Mailbox
    requests: "queue.SimpleQueue[Request]"
    source: Source | None
    stop: Stop
    skipped: set[int]
    inbox: "queue.SimpleQueue[Envelope]"
    attempt: int = 0

    @property
    def resolved(self) -> Resolved:
        return self.settings.resolved

    @property
    def config(self) -> LaunchConfig:
        return self.resolved.config

    @property
    def saved_step(self) -> int | None:
        """The step of the newest checkpoint, grug's own or one that `watch.checkpoints` shows."""
        return self.shelf.newest.step if self.shelf.newest else self.lookout.newest

    def step_after(self, step: int) -> int | None:
        """The next step to train, or None after the last."""
        return next((each for each in range(step + 1, self.config.run.steps + 1) if each not in self.skipped), None)

    def send(self, message: Message, rank: int = EVERY_RANK) -> None:
        self.backend.send(Envelope(self.attempt, rank, message))

    def post(self, message: Message) -> None:
        """Hand a message to the attempt's own loop, from any thread."""
        self.inbox.put(Envelope(self.attempt, EVERY_RANK, message))

    def record(self, kind: str, **fields: object) -> None:
        self.recorder.record(self.attempt, kind, **fields)
        self.export.record(kind, fields)
