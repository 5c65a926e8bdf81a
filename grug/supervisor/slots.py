"""Blocks of memory that outlive a worker. They have no name, so the kernel frees them when their holders are gone."""

import ctypes
import itertools
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import BinaryIO

import psutil

from grug.config.units import size

_CLOSE_ON_EXEC = 1

_numbers = itertools.count(1)


class NoRoom(Exception):
    """The node cannot spare the memory."""


class Slot:
    """It holds one rank's part of one snapshot, or nothing that counts."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self._file = _unnamed_memory()
        # Not sooner, since a thread that is still copying from it must not find another file under its descriptor.
        weakref.finalize(self, self._file.close)
        self.holds: tuple[str, int] | None = None
        """The name of the snapshot, and the rank whose part it is."""
        self.filling: tuple[str, int] | None = None
        """The same, while it is being copied here."""
        self.size = 0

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


def _unnamed_memory() -> BinaryIO:
    if sys.platform != "linux":
        return tempfile.TemporaryFile(buffering=0)
    # A Python that was built against an old C library, as conda's are, lacks os.memfd_create.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"grug-snapshot", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b", buffering=0)
