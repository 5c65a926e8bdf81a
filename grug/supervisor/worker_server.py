"""The Unix socket that a worker's Python processes connect to.

There are two kinds of client. The agent in `grug/process/site` runs in every Python of the worker, and opens a
connection for each message. A `grug.Worker` sends `Join`, and keeps its connection for the whole attempt.
"""

import contextlib
import json
import socket
import threading
from collections.abc import Callable
from dataclasses import replace

import psutil

from grug.hostmem import allocator
from grug.process.channel import Channel
from grug.protocol import (
    SUPERVISOR_SOCKET,
    AllocatorChanged,
    AllocatorReport,
    AllocatorSettings,
    DecaySettings,
    Failed,
    ForWorker,
    Join,
    Message,
    Preempted,
    Proceed,
    Running,
    Signalled,
)
from grug.supervisor.output import Redactor
from grug.supervisor.setup import Setup

_DRAIN_SECONDS = 5


class WorkerServer:
    """Checks each Python's allocator, and relays messages between a `grug.Worker` and the launcher."""

    def __init__(self, setup: Setup, redactor: Redactor, report: Callable[[Message], None]) -> None:
        self._setup = setup
        self._redactor = redactor
        self._report = report
        self._readers: list[threading.Thread] = []
        self._worker: Channel | None = None
        self.worker_pid: int | None = None
        """The process that has joined as a `grug.Worker`, if one has."""
        # By pid. Readers take no lock, so a writer replaces `_initial_settings` instead of changing it.
        self._initial_settings: dict[int, AllocatorSettings] = {}
        self._changed_settings: dict[int, AllocatorSettings] = {}
        self._settings_lock = threading.Lock()
        self._verified_pid: int | None = None
        self._decay: DecaySettings = {}

    def listen(self) -> None:
        """Call this before the command starts. Its connections then wait until `start`."""
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._setup.env[SUPERVISOR_SOCKET])
        self._listener.listen(128)

    def start(self, command_pid: int) -> None:
        self._command_pid = command_pid
        threading.Thread(target=self._keep_accepting, name="grug-server", daemon=True).start()

    def close(self) -> None:
        """Accept no more connections, and wait until what the open ones have sent is reported."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for reader in self._readers:
            reader.join(_DRAIN_SECONDS)

    def python_pids(self) -> list[int]:
        """The worker's Python processes, oldest first. Some may have exited."""
        return list(self._initial_settings)

    def send_to_worker(self, message: ForWorker) -> None:
        if self._worker is not None:
            self._worker.send(message.to_json())

    def publish_decay(self, decay: DecaySettings) -> None:
        """Agents keep no connection, so they poll a file beside the socket. Those that start later read it too."""
        self._decay |= decay
        draft = self._setup.scratch / "decay.draft"
        # The folder is removed when the worker exits.
        with contextlib.suppress(FileNotFoundError):
            draft.write_text(json.dumps(self._decay))
            draft.replace(draft.with_suffix(""))

    def _keep_accepting(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                channel = Channel(self._listener.accept()[0])
                reader = threading.Thread(target=self._serve, args=(channel,), name="grug-connection", daemon=True)
                reader.start()
                self._readers = [*(other for other in self._readers if other.is_alive()), reader]

    def _serve(self, channel: Channel) -> None:
        for data in channel:
            self._handle(Message.from_json(data), channel)
        channel.close()

    def _handle(self, message: Message, channel: Channel) -> None:
        match message:
            case AllocatorReport(pid, settings):
                with self._settings_lock:
                    living = {p: each for p, each in self._initial_settings.items() if psutil.pid_exists(p)}
                    self._initial_settings = living | {pid: settings}
                # A process that gets no answer runs none of its own code, and waits to be killed.
                if not self._is_outermost(pid) or self._verify_allocator(pid):
                    channel.send(Proceed().to_json())
            case AllocatorChanged(pid, settings):
                with self._settings_lock:
                    known = {p: each for p, each in self._changed_settings.items() if p in self._initial_settings}
                    self._changed_settings = known | {pid: settings}
                if pid == self._verified_pid:
                    self._report(Running(pid, settings))
            case Signalled(pid, in_gang):
                if in_gang or pid == self.worker_pid or self._is_outermost(pid):
                    self._report(Preempted("was sent SIGTERM"))
                channel.send(Proceed().to_json())
            case Join(pid):
                if self._verify_allocator(pid):
                    self._worker, self.worker_pid = channel, pid
                    self._report(message)
                    channel.send(self._setup.spec.to_json())
            case Failed():
                self._report(replace(message, message=self._redactor.text(message.message)))
            case _:
                self._report(message)

    def _is_outermost(self, pid: int) -> bool:
        """Whether no other Python of this worker started it. The others are the trainer's own, such as data loaders."""
        try:
            return self._initial_settings.keys().isdisjoint(parent.pid for parent in psutil.Process(pid).parents())
        except psutil.Error:
            return pid == self._command_pid

    def _verify_allocator(self, pid: int) -> bool:
        """Report `pid` as the rank's process. Returns whether it started with the planned allocator settings."""
        settings = self._initial_settings[pid]
        self._verified_pid = pid
        self._report(Running(pid, self._changed_settings.get(pid, settings)))
        if problem := allocator.mismatch(self._setup.policy, settings):
            self._report(Failed("launch", problem))
        return problem is None
