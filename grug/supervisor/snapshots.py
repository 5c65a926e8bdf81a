"""Owns one rank's snapshots, sends each to a peer on another node, and keeps that node's in turn."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from grug.checkpoint.snapshot import Snapshot, write_at
from grug.config.units import size
from grug.hostmem.forecast import forecast, snapshot_slots
from grug.hostmem.process import node_memory
from grug.protocol import (
    Message,
    OpenSlot,
    OpenSnapshot,
    Retrying,
    SnapshotCopied,
    SnapshotStored,
    SnapshotTaken,
    StoreSnapshot,
    snapshot_name,
)
from grug.storage.notices import RetryNotices
from grug.supervisor.setup import Setup
from grug.supervisor.slots import NoRoom, Slot, Slots

# Calls a method of the `Copies` in another rank's supervisor. It raises PeerError if that cannot be reached.
CallPeer = Callable[..., Any]

_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 3


class PeerError(Exception):
    """A copy between two nodes has failed."""


def no_peers(rank: int, *_: object) -> None:
    raise PeerError(f"rank {rank} cannot be reached")


class Copies:
    """Another node's snapshots. That node's supervisor calls these methods, through the backend."""

    def __init__(self) -> None:
        self._slots, self._lock = Slots(), threading.Lock()

    def begin(self, what: tuple[str, int], length: int, previous: str | None, sharers: int) -> None:
        with self._lock:
            slot = self._slots.free(lambda slot: slot.holds is not None and slot.holds[0] == previous)
            slot.clear(length, sharers)
            slot.filling, slot.size = what, length

    def write(self, what: tuple[str, int], offset: int, data: bytes) -> None:
        # Under the lock, so that a late part cannot land in a slot that has been given to a newer snapshot.
        with self._lock:
            write_at(self._require(lambda slot: slot.filling == what).descriptor, data, offset)

    def end(self, what: tuple[str, int]) -> None:
        with self._lock:
            slot = self._require(lambda slot: slot.filling == what)
            slot.holds, slot.filling = what, None

    def length(self, what: tuple[str, int]) -> int:
        return self._require(lambda slot: slot.holds == what).size

    def read(self, what: tuple[str, int], offset: int) -> bytes:
        slot = self._require(lambda slot: slot.holds == what)
        return os.pread(slot.descriptor, min(_PART_BYTES, slot.size - offset), offset)

    def find(self, what: tuple[str, int]) -> Slot | None:
        return self._slots.find(lambda slot: slot.holds == what)

    def drop(self) -> None:
        self._slots = Slots()

    def _require(self, is_wanted: Callable[[Slot], bool]) -> Slot:
        if (slot := self._slots.find(is_wanted)) is None:
            raise PeerError("it has no such copy")
        return slot


class SnapshotKeeper:
    """Lasts as long as its supervisor. Any thread may use it."""

    def __init__(self, call_peer: CallPeer) -> None:
        self.copies = Copies()
        self._call_peer = call_peer
        self._slots, self._lock = Slots(), threading.Lock()
        self._copying = threading.Lock()

    def open(self, request: OpenSlot | OpenSnapshot, setup: Setup) -> Slot:
        """Raises NoRoom, PeerError or LookupError."""
        sharers = setup.resolved.config.cluster.ranks_per_node
        if isinstance(request, OpenSlot):
            _require_room(request.size, setup)
            with self._lock:
                slot = self._slots.free(lambda slot: slot.number in request.keep)
                slot.clear(request.size, sharers)
            return slot
        what = request.name, setup.rank_info.rank
        if request.holder is not None:
            return self._fetch(what, request.holder, sharers)
        if (found := self._slots.find(lambda slot: slot.holds == what)) is None:
            raise LookupError(f"rank {what[1]}'s node does not have it")
        return found

    def taken(self, taken: SnapshotTaken, setup: Setup, emit: Callable[[Message], None]) -> None:
        """Pass the worker's news on, and then send the copy."""
        what = snapshot_name(setup.spec.attempt, taken.step), setup.rank_info.rank
        slot = self._slots.find(lambda slot: slot.number == taken.slot)
        if taken.error is not None or slot is None:
            emit(replace(taken, error=taken.error or "its memory has been released"))
            return
        slot.holds, slot.size = what, taken.bytes
        emit(taken)

        def copy(peer: int) -> None:
            try:
                self._send(slot, what, taken.previous, peer, setup.resolved.config.cluster.ranks_per_node)
            except (PeerError, OSError) as error:
                emit(SnapshotCopied(what[0], f"rank {peer}'s node did not take it: {error}"))
            else:
                emit(SnapshotCopied(what[0]))

        if setup.peer is not None:
            threading.Thread(target=copy, args=(setup.peer,), name="grug-snapshot-copy", daemon=True).start()

    def store(self, order: StoreSnapshot, setup: Setup | None, emit: Callable[[Message], None]) -> None:
        def write() -> None:
            what = order.name, order.owner
            try:
                slot = self._slots.find(lambda slot: slot.holds == what) or self.copies.find(what)
                if slot is None or setup is None:
                    raise LookupError("this node does not have it")
                store = setup.directory.store.within(order.seconds, RetryNotices(lambda text: emit(Retrying(text))))
                written = Snapshot(slot.descriptor, *what).store(store, order.key, verify=True)
            except Exception as error:
                # The launcher waits for an answer, so even a bug here must give one.
                emit(SnapshotStored(order.owner, order.key, error=str(error) or repr(error)))
            else:
                emit(SnapshotStored(order.owner, order.key, written))

        threading.Thread(target=write, name="grug-snapshot-store", daemon=True).start()

    def drop(self) -> None:
        self._slots = Slots()
        self.copies.drop()

    def _send(self, slot: Slot, what: tuple[str, int], previous: str | None, peer: int, sharers: int) -> None:
        def require_intact() -> None:
            if slot.holds != what:
                raise PeerError("a newer snapshot has taken its place")

        def send_part(offset: int) -> None:
            data = os.pread(slot.descriptor, min(_PART_BYTES, length - offset), offset)
            require_intact()
            self._call_peer(peer, "write", what, offset, data)

        with self._copying:
            length = slot.size
            require_intact()
            self._call_peer(peer, "begin", what, length, previous, sharers)
            _for_each_part(send_part, length)
            self._call_peer(peer, "end", what)

    def _fetch(self, what: tuple[str, int], holder: int, sharers: int) -> Slot:
        try:
            length = self._call_peer(holder, "length", what)
            with self._lock:
                # Its own part of this snapshot has failed its checksum. That of another may be wanted next.
                slot = self._slots.find(lambda slot: slot.holds == what)
                slot = slot or self._slots.free(lambda slot: slot.holds is not None)
                slot.clear(length, sharers)
            _for_each_part(lambda at: write_at(slot.descriptor, self._call_peer(holder, "read", what, at), at), length)
        except PeerError as error:
            raise PeerError(f"rank {holder}'s node did not give its copy: {error}") from None
        slot.holds, slot.size = what, length
        return slot


def _for_each_part(move: Callable[[int], None], length: int) -> None:
    pool = ThreadPoolExecutor(_PARTS_AT_ONCE, "grug-snapshot-copy")
    try:
        list(pool.map(move, range(0, length, _PART_BYTES)))
    finally:
        pool.shutdown(cancel_futures=True)


def _require_room(length: int, setup: Setup) -> None:
    """The forecast could only guess at the size of a user's own state."""
    config = setup.resolved.config
    needed = length * snapshot_slots(config.cluster) * config.cluster.ranks_per_node
    if needed > (limit := forecast(config, setup.resolved.mesh, node_memory()).limit or needed):
        raise NoRoom(f"snapshots would take {size(needed)} of this node's {size(limit)}")
