"""One live launcher owns a run directory.

The owner holds the highest-numbered record under owners/, created exclusively and renewed by heartbeat.
A newcomer watches that record change, so the two machines' clocks need not agree.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from grug.errors import LaunchError, RunFailed, StorageError
from grug.rundir.directory import RunDirectory, encode

LEASE_SECONDS = 20.0
_RENEW_SECONDS = 2.0
_WATCH_SECONDS = 0.25


class LeaseLostError(RunFailed):
    """Another launcher has taken the run over."""


class Lease:
    """This launcher's hold on a run directory, which a thread renews."""

    def __init__(self, directory: RunDirectory, waiting: Callable[[str], None]) -> None:
        """Take the run, waiting out the lease of an owner that may be dead."""
        self._directory = directory
        self._record = _describe_this_process()
        self._released = threading.Event()
        self.lost: LeaseLostError | None = None
        self.number = _wait_for_last_owner(directory, waiting) + 1
        if not directory.store.create(_key(self.number), self._renewal()):
            raise in_use(directory, directory.read(_key(self.number)) or {})
        self._heartbeat = threading.Thread(target=self._keep_renewing, name="grug-lease", daemon=True)
        self._heartbeat.start()

    def check(self) -> None:
        """Raise unless this process still owns the run."""
        if self.lost is None and self._directory.store.exists(_key(self.number + 1)):
            successor = self._directory.read(_key(self.number + 1)) or {}
            self.lost = LeaseLostError(
                f"{_name(successor)} has taken over {self._directory.url}, after this launcher failed to renew its "
                "lease. This launcher's workers are stopped; follow the run with `grug status`."
            )
        if self.lost is not None:
            raise self.lost

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with contextlib.suppress(StorageError):
            self._directory.store.write(_key(self.number), self._renewal(released=True))

    def _renewal(self, released: bool = False) -> bytes:
        return encode(self._record | {"renewed": time.time(), "released": released})

    def _keep_renewing(self) -> None:
        while self.lost is None and not self._released.wait(_RENEW_SECONDS):
            with contextlib.suppress(StorageError, LeaseLostError):
                self.check()
                self._directory.store.write(_key(self.number), self._renewal())


def live_owner(directory: RunDirectory) -> dict[str, Any] | None:
    """The owner's record if it seems alive. This answers at once, so across machines it trusts the clocks."""
    number, record = _newest(directory)
    if record is None or _known_dead(record) or time.time() - record.get("renewed", 0) > LEASE_SECONDS + 10:
        return None
    return record | {"number": number}


def _wait_for_last_owner(directory: RunDirectory, waiting: Callable[[str], None]) -> int:
    number, record = _newest(directory)
    if not number or _known_dead(record or {}):
        return number
    waiting(f"checking whether {_name(record or {})} still owns {directory.url} (up to {LEASE_SECONDS:.0f} s)")
    expiry = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < expiry:
        time.sleep(_WATCH_SECONDS)
        latest = directory.read(_key(number))
        if _known_dead(latest or {}):
            break
        if latest != record:
            raise in_use(directory, latest or {})
    return number


def _newest(directory: RunDirectory) -> tuple[int, dict[str, Any] | None]:
    number = max(directory.numbers("owners"), default=0)
    return number, directory.read(_key(number)) if number else None


def _known_dead(record: dict[str, Any]) -> bool:
    if record.get("released"):
        return True
    return record.get("machine") == _machine() and _start_time(record["pid"]) != record["born"]


def _describe_this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid(), "born": _start_time(os.getpid())}


def _machine() -> str:
    """Equal only where process ids mean the same: containers can share a host name."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _start_time(pid: int) -> float | None:
    """Tells a process from a later one with the same id. None if it is dead."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:
            # Ticks since boot. psutil's figure moves when the clock is set.
            return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
        return process.create_time()
    except (psutil.Error, OSError):
        return None


def _key(number: int) -> str:
    return f"owners/{number:06d}.json"


def _name(record: dict[str, Any]) -> str:
    return f"process {record.get('pid', '?')} on {record.get('host', '?')}"


def in_use(directory: RunDirectory, record: dict[str, Any]) -> LaunchError:
    return LaunchError(
        f"{directory.url} belongs to a live run ({_name(record)}). Stop that one first, or choose another run.dir."
    )
