"""Ray's driver: places the gang, and relays batches of messages between the launcher and the actors."""

import contextlib
import os
import queue
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import ray

from grug.backends.ray import cluster_state, versions
from grug.backends.ray.connection import connect
from grug.backends.ray.placement import Placement, PlacementTimeout, place, repair
from grug.config.resolved import Resolved
from grug.errors import ConfigError, GrugError
from grug.process.channel import Channel
from grug.protocol import (
    EVERY_RANK,
    Envelope,
    Failed,
    Lost,
    Message,
    MustMove,
    Offer,
    Place,
    Placed,
    Preempted,
    Prepare,
    Waiting,
)

_DRAIN_POLL_SECONDS = 1.0
# Ray's own ids come before the cause, and a dump of its object store comes after it.
_RAY_BOILERPLATE = re.compile(
    r"The actor died unexpectedly before finishing this task\."
    r"|^\s*(class_name|actor_id|pid|namespace|ip): \S+$|(, ID|Node Id): [0-9a-f]+"
    r"|Object store memory usage:.*|; to see more information about memory usage.*",
    re.MULTILINE | re.DOTALL,
)


class Driver:
    """Holds the placement and the actors. Only the main thread touches its state, in tasks that others queue."""

    def __init__(self, launcher: Channel, resolved: Resolved, scratch: Path) -> None:
        self._launcher = launcher
        self._resolved = resolved
        self._cluster = resolved.config.cluster
        self._scratch = scratch
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._placement: Placement | None = None
        self._lost: set[int] = set()
        self._attempt = 0
        # An actor's calls may run in any order, so each has one delivery under way, and the rest wait here.
        self._backlog: dict[int, list[Envelope]] = {}

    def serve(self) -> None:
        threading.Thread(target=self._read_launcher, daemon=True).start()
        while True:
            self._tasks.get()()

    def _read_launcher(self) -> None:
        for data in self._launcher:
            if data is None:
                break
            self._tasks.put(partial(self._dispatch, Envelope.from_json(data)))
        # Ray takes back the placement group and the actors of a driver that disconnects.
        ray.shutdown()
        os._exit(0)

    def _report(self, message: Message, rank: int = EVERY_RANK) -> None:
        self._launcher.send([Envelope(self._attempt, rank, message).to_json()])

    def _dispatch(self, envelope: Envelope) -> None:
        if isinstance(envelope.message, Place):
            self._attempt = envelope.attempt
            self._place(envelope.message)
        elif self._placement is not None:
            for rank in range(self._cluster.world_size) if envelope.rank == EVERY_RANK else [envelope.rank]:
                idle = rank not in self._backlog
                self._backlog.setdefault(rank, []).append(envelope._replace(rank=rank))
                if idle:
                    self._deliver(rank)

    def _place(self, order: Place) -> None:
        placed_before, new = self._placement is not None, list[int]()
        try:
            if self._placement is None:
                connect(self._resolved.config, self._scratch)
                threading.Thread(target=self._watch_for_drains, daemon=True).start()
            elif (must_move := order.afresh or self._draining_nodes(cluster_state.draining())) or self._lost:
                if not order.keep_memory:
                    self._placement.release()
                    self._placement = None
                elif must_move or (repaired := repair(self._resolved, self._placement, self._lost)) is None:
                    self._report(MustMove())
                    return
                else:
                    self._placement, new = repaired, sorted(self._lost)
            if self._placement is None:
                timeout = PlacementTimeout(
                    self._resolved, lambda why: self._report(Waiting(why)), placed_before=placed_before
                )
                self._placement, new = place(self._resolved, timeout), list(range(self._cluster.world_size))
        except (GrugError, ray.exceptions.RayError) as error:
            message = versions.replaced(str(error), ray.__version__) or str(error)
            self._report(Failed("config" if isinstance(error, ConfigError) else "launch", message))
            return
        self._lost = set()
        for rank in new:
            self._backlog.pop(rank, None)
            self._collect(rank)
        self._report(Placed(self._placement.nodes, self._placement.warnings, new))

    def _draining_nodes(self, ids: set[str]) -> list[str]:
        return [node.host for node in self._placement.nodes if node.id in ids] if self._placement else []

    def _watch_for_drains(self) -> None:
        def warn(ids: set[str]) -> None:
            if hosts := self._draining_nodes(ids):
                self._report(Preempted(f"Ray is draining {', '.join(hosts)}"))

        while True:
            time.sleep(_DRAIN_POLL_SECONDS)
            with contextlib.suppress(ray.exceptions.RayError):
                if ids := cluster_state.draining():
                    self._tasks.put(partial(warn, ids))

    def _deliver(self, rank: int) -> None:
        assert self._placement is not None
        if batch := self._backlog.pop(rank):
            self._backlog[rank] = []
            named = {_peer_in(envelope.message) for envelope in batch}
            peers = {peer: self._placement.actors[peer] for peer in named if peer is not None}
            self._call(rank, "deliver", [each.to_json() for each in batch], peers, then=lambda _: self._deliver(rank))

    def _collect(self, rank: int) -> None:
        def relay(batch: list[Any]) -> None:
            self._collect(rank)
            self._launcher.send(batch)

        self._call(rank, "collect", then=relay)

    def _call(self, rank: int, method: str, *arguments: Any, then: Callable[[Any], None]) -> None:
        assert self._placement is not None
        actor = self._placement.actors[rank]

        def finish(future: Future[Any]) -> None:
            if self._placement is None or actor is not self._placement.actors[rank]:
                return
            if error := future.exception():
                self._lost.add(rank)
                self._report(Lost(_short_reason(error)), rank)
            else:
                then(future.result())

        # Callbacks cost the same for any number of actors, where each ray.wait would scan them all.
        call = getattr(actor, method).remote(*arguments)
        call.future().add_done_callback(lambda future: self._tasks.put(partial(finish, future)))


def _peer_in(message: Message) -> int | None:
    """The rank that a supervisor is told to call."""
    return message.peer if isinstance(message, Prepare) else message.holder if isinstance(message, Offer) else None


def _short_reason(error: BaseException) -> str:
    return " ".join((_RAY_BOILERPLATE.sub("", str(error)).strip() or str(error)).split())[:600]


def main() -> None:
    launcher = Channel(socket.socket(fileno=int(sys.argv[1])))
    os.set_inheritable(int(sys.argv[1]), False)
    request = next(iter(launcher))
    Driver(launcher, Resolved.from_json(request["resolved"]), Path(request["scratch"])).serve()


if __name__ == "__main__":
    main()
