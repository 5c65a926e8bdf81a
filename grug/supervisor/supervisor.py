"""Serves one rank for a whole launch: each attempt gets a fresh child, so a restart needs no new placement."""

import queue
import random
import socket
import threading
import traceback
from collections.abc import Callable
from functools import partial

from grug.errors import ConfigError, GrugError, LaunchError, StorageError
from grug.protocol import (
    Envelope,
    Exited,
    Failed,
    Kill,
    Message,
    PortReserved,
    Prepare,
    Prepared,
    ReservePort,
    Retrying,
    Start,
)
from grug.storage.notices import RetryNotices
from grug.supervisor.child import Child
from grug.supervisor.setup import set_up
from grug.supervisor.source import starts_worker

# Above Ray's worker ports and below the ephemeral range, where any outgoing connection could take the port.
COORDINATOR_PORTS = range(20000, 32000)


class Supervisor:
    """Handles the launcher's messages for one rank, in order, on a thread of its own. Any thread may call `emit`."""

    def __init__(self, emit: Callable[[Envelope], None]) -> None:
        self._emit = emit
        self._inbox: queue.SimpleQueue[Envelope | None] = queue.SimpleQueue()
        self._child: Child | None = None
        self._reserved: socket.socket | None = None
        self._thread = threading.Thread(target=self._serve, name="grug-supervisor", daemon=True)
        self._thread.start()

    def deliver(self, envelope: Envelope) -> None:
        self._inbox.put(envelope)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while (envelope := self._inbox.get()) is not None:
            reply = partial(self._reply, envelope.attempt, envelope.rank)
            try:
                self._dispatch(envelope.message, reply)
            except GrugError as error:
                reply(Failed("config" if isinstance(error, ConfigError) else "launch", str(error)))
            except Exception:
                # The launcher waits for an answer to each request, so even a bug here must give one.
                reply(Failed("launch", f"the supervisor failed:\n{traceback.format_exc()}"))
        self._end_child()

    def _reply(self, attempt: int, rank: int, message: Message) -> None:
        self._emit(Envelope(attempt, rank, message))

    def _dispatch(self, message: Message, reply: Callable[[Message], None]) -> None:
        match message:
            case ReservePort():
                self._reserved = reserve_port()
                reply(PortReserved(self._reserved.getsockname()[1]))
            case Prepare():
                setup = set_up(message, self._on_retry(reply))
                self._child = Child(setup, reply)
                looks = message.rank.rank == 0 and setup.resolved.config.run.command is not None
                reply(Prepared(setup.record, list(setup.warnings), looks and starts_worker(setup.command, setup.env)))
            case Start() if self._child is not None:
                self._release_port()
                self._child.start()
            case Kill():
                if not self._end_child():
                    reply(Exited(None, []))
            case _ if self._child is not None:
                self._child.handle(message)

    def _on_retry(self, reply: Callable[[Message], None]) -> Callable[[StorageError], None]:
        notices = RetryNotices(lambda text: reply(Retrying(text)))

        def on_retry(error: StorageError) -> None:
            # The launcher sends nothing during `Prepare` unless it has given the attempt up.
            if not self._inbox.empty():
                raise LaunchError(str(error))
            notices(error)

        return on_retry

    def _end_child(self) -> bool:
        """End the attempt's child. Returns whether it had started, and so has reported its own exit."""
        self._release_port()
        child, self._child = self._child, None
        return child is not None and child.end()

    def _release_port(self) -> None:
        if self._reserved is not None:
            self._reserved.close()
            self._reserved = None


def reserve_port() -> socket.socket:
    """A socket that holds a free port for JAX's coordinator until it is closed."""
    for port in random.SystemRandom().sample(COORDINATOR_PORTS, 200):
        reserved = socket.socket()
        try:
            reserved.bind(("", port))
            return reserved
        except OSError:
            reserved.close()
    first, last = COORDINATOR_PORTS[0], COORDINATOR_PORTS[-1]
    raise LaunchError(f"no port from {first} to {last} is free for the coordinator. Free some on this node.")
