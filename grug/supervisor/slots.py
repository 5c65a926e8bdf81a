"""Blocks of memory that outlive a worker. They have no name, so the kernel frees them when their holders are gone."""

import itertools
import os
import tempfile
from collections.abc import Callable

import psutil

from grug.config.units import size

_numbers = itertools.count(1)


class NoRoom(Exception):
    """The node cannot spare the memory."""


class Slot:
    """It holds one rank's part of one snapshot, or nothing that counts."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        if hasattr(os, "memfd_create"):
            self._file = os.fdopen(os.memfd_create("grug-snapshot"), "r+b", buffering=0)
        else:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lasts as long as the slot.
        self.holds: tuple[str, int] | None = None
        """The name of the snapshot, and the rank whose part it is."""
        self.filling: tuple[str, int] | None = None
        """The same, while it is being copied here."""
        self.size = 0

    def __del__(self) -> None:
        # Not sooner, since a thread that is still copying from it must not find another file under its descriptor.
        self._file.close()

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def clear(self, wanted: int, sharers: int) -> None:
        """Make it empty and large enough. `sharers` is the number of slots that grow like this at once on the node."""
        self.holds = self.filling = None
        if (growth := wanted - os.fstat(self.descriptor).st_size) <= 0:
            return
        # Beyond what is available, the kernel would not refuse. It would kill a process.
        if growth * sharers > (available := psutil.virtual_memory().available):
            raise NoRoom(f"this node needs {size(growth * sharers)} more memory, and has {size(available)} available")
        os.ftruncate(self.descriptor, wanted)


class Slots:
    """As many slots as have been needed at once. The caller holds a lock."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []

    def find(self, is_wanted: Callable[[Slot], bool]) -> Slot | None:
        return next(filter(is_wanted, self._slots), None)

    def free(self, is_needed: Callable[[Slot], bool]) -> Slot:
        if (slot := self.find(lambda slot: not is_needed(slot))) is None:
            self._slots.append(slot := Slot())
        return slot
