"""A worker's connection to its supervisor, and through it to the launcher."""

import importlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable

from grug.errors import EXIT_FAILED, LaunchError
from grug.process import SITE_FOLDER
from grug.process.channel import Channel
from grug.protocol import SUPERVISOR_SOCKET, Join, Message, WorkerSpec


class Link:
    """Joins the supervisor, and receives the worker spec. If the supervisor goes away, this process exits."""

    def __init__(self) -> None:
        path = os.environ.get(SUPERVISOR_SOCKET)
        if not path:
            raise LaunchError("grug.Worker needs a launcher. Start this with: grug run CONFIG -- python SCRIPT")
        _start_agent()
        self._jemalloc = importlib.import_module("_grug_jemalloc").Jemalloc.find()
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(path)
        self._channel = Channel(connection)
        self._handlers: dict[type[Message], Callable[..., None]] = {}
        self.send(Join(os.getpid()))
        spec = Message.from_json(next(iter(self._channel)))
        assert isinstance(spec, WorkerSpec)
        self.spec = spec
        threading.Thread(target=self._listen, name="grug-link", daemon=True).start()

    def send(self, message: Message) -> None:
        self._channel.send(message.to_json())

    def survive_sigterm(self) -> None:
        """The agent reports any SIGTERM that is handled, and the launcher then has the whole gang save and restart."""
        if threading.current_thread() is threading.main_thread() and not callable(signal.getsignal(signal.SIGTERM)):
            signal.signal(signal.SIGTERM, lambda *_: None)

    def release_freed_memory(self) -> None:
        if self._jemalloc is not None:
            self._jemalloc.purge()

    def large_buffer_decay_seconds(self) -> float:
        """How long jemalloc keeps freed large buffers, or 0 with purging off. `grug set` can change it."""
        settings = self._jemalloc.settings() if self._jemalloc is not None else {}
        return max(settings["dirty_decay_ms"], 0) / 1000 if settings.get("reuse_large") else 0.0

    def on(self, kind: type[Message], handler: Callable[..., None]) -> None:
        """Call `handler`, in the link's own thread, with each message of this kind."""
        self._handlers[kind] = handler

    def _listen(self) -> None:
        for data in self._channel:
            message = Message.from_json(data)
            if handler := self._handlers.get(type(message)):
                handler(message)
        os._exit(EXIT_FAILED)


def _start_agent() -> None:
    """Start the agent if sitecustomize has not, as happens under `python -I` and `-E`."""
    if "_grug_agent" not in sys.modules:
        sys.path.append(str(SITE_FOLDER))
    importlib.import_module("_grug_agent").start()
