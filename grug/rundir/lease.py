"""One live launcher owns a run directory.

The owner holds the highest-numbered record under owners/, created exclusively and renewed by heartbeat.
A newcomer watches that record change, so the two machines' clocks need not agree. While the disk is full,
the heartbeat goes to the launch's reserve.

A submitted launcher has a parent that starts it again. Its record names that parent, which renews the lease in the
gap and releases it at the end. So the run has an owner for as long as either process lives.

A command that changes a run which is not live, as a rollback does, takes a brief lease. A newcomer waits for its end.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil

from grug.errors import LaunchError, RunFailed, StorageError
from grug.rundir.concurrent_reads import concurrently
from grug.rundir.directory import RunDirectory, encode
from grug.rundir.reserve import Reserve

LEASE_SECONDS = 20.0
RENEW_SECONDS = 2.0
_WATCH_SECONDS = 0.25

# Set at most once, since it describes this process.
_parent: dict[str, Any] | None = None


class LeaseLostError(RunFailed):
    """Another launcher has taken the run over."""


class Lease:
    """This launcher's hold on a run directory, which a thread renews."""

    def __init__(
        self,
        directory: RunDirectory,
        waiting: Callable[[str], None],
        patient: RunDirectory | None = None,
        *,
        brief: bool = False,
    ) -> None:
        """Take the run, waiting out the lease of an owner that may be dead. `patient` also waits out an outage."""
        self._directory, patient = directory, patient or directory
        self._record = _describe_this_process() | ({"brief": True} if brief else {})
        self._released = threading.Event()
        self.lost: LeaseLostError | None = None
        while True:
            self.number = _wait_for_last_owner(patient, waiting) + 1
            if patient.store.create(_key(self.number), encode(self._renewal())):
                break
            if not (winner := patient.read(_key(self.number)) or {}).get("brief"):
                raise in_use(directory, winner)
        self.reserve = Reserve(directory, self.number)
        if not brief:
            self.reserve.make()
        self._heartbeat = threading.Thread(target=self._keep_renewing, name="grug-lease", daemon=True)
        self._heartbeat.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def check(self, directory: RunDirectory | None = None) -> None:
        """Raise unless this process still owns the run. `directory` has a deadline of the caller's."""
        directory = directory or self._directory
        if self.lost is None and directory.store.exists(_key(self.number + 1)):
            successor = directory.read(_key(self.number + 1)) or {}
            self.lost = LeaseLostError(
                f"{process_name(successor)} has taken over {self._directory.url}, after this launcher failed to "
                "renew its lease. This launcher's workers are stopped; follow the run with `grug status`."
            )
        if self.lost is not None:
            raise self.lost

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        # After a fallback the reserve may hold the run's last status, or the answer to a stop.
        # A launcher that crashes comes here too, and only its parent knows whether another will follow.
        if self._renew(released=_parent is None) and not self.reserve.is_in_use():
            self.reserve.remove()

    def _renewal(self, released: bool = False) -> dict[str, Any]:
        return self._record | {"renewed": time.time(), "released": released}

    def _renew(self, released: bool = False) -> bool:
        """Returns whether the record itself was written."""
        try:
            self._directory.store.write(_key(self.number), encode(self._renewal(released)))
        except StorageError:
            self.reserve.put("lease", self._renewal(released))
            return False
        return True

    def _keep_renewing(self) -> None:
        while self.lost is None and not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(StorageError, LeaseLostError):
                self.check()
                self._renew()


def share_with_parent() -> None:
    """Name this process's parent in every lease that it takes, and leave their release to that parent."""
    global _parent
    _parent = _identity(os.getppid())


def leases_of_children(directory: RunDirectory) -> list[int]:
    """The numbers of the leases that name this process as the parent."""
    numbers, parent = directory.numbers("owners"), _identity(os.getpid())
    records = concurrently(directory.read, list(map(_key, numbers)))
    return [number for number, record in zip(numbers, records, strict=True) if _has_parent(record or {}, parent)]


def renew_for_child(directory: RunDirectory, number: int, *, released: bool = False) -> None:
    """Keep the lease of a child that has ended, or give it up."""
    if record := _read(directory, number):
        record |= {"renewed": time.time(), "released": released}
        try:
            directory.store.write(_key(number), encode(record))
        except StorageError:
            Reserve(directory, number).put("lease", record)


def is_restart_of(owner: dict[str, Any], earlier: dict[str, Any]) -> bool:
    """Whether one parent has started both launchers."""
    return "parent" in owner and all(owner[name] == earlier.get(name) for name in ("machine", "parent"))


def last_owner(directory: RunDirectory) -> dict[str, Any] | None:
    """The newest owner's record, unless it has released the run or is known to be dead.

    Its `silent` says that it has not renewed its lease in time. That trusts the machines' clocks.
    """
    number, record = _newest(directory)
    if record is None or _known_dead(record):
        return None
    return record | {"number": number, "silent": time.time() - record.get("renewed", 0) > LEASE_SECONDS + 10}


def live_owner(directory: RunDirectory) -> dict[str, Any] | None:
    """The owner's record if it seems alive. On its own machine, it is seen to be even if storage refuses its writes."""
    owner = last_owner(directory)
    return owner if owner and (not owner["silent"] or _runs_here(owner)) else None


def live_launcher(directory: RunDirectory) -> dict[str, Any] | None:
    """As `live_owner`, but None for a command that holds the run briefly."""
    owner = live_owner(directory)
    return None if owner and owner.get("brief") else owner


def _runs_here(record: dict[str, Any]) -> bool:
    with contextlib.suppress(psutil.Error):
        return record.get("machine") == _machine() and psutil.Process(record["pid"]).status() != psutil.STATUS_STOPPED
    return False


def _wait_for_last_owner(directory: RunDirectory, waiting: Callable[[str], None]) -> int:
    number, record = _newest(directory)
    # A parent starts a launcher only once the one before has ended.
    if not number or _known_dead(record or {}) or _has_parent(record or {}, _parent):
        return number
    waiting(f"checking whether {process_name(record or {})} still owns {directory.url} (up to {LEASE_SECONDS:.0f} s)")
    expiry = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < expiry:
        time.sleep(_WATCH_SECONDS)
        latest = _read(directory, number)
        if _known_dead(latest or {}):
            break
        if latest != record:
            if not (latest or {}).get("brief"):
                raise in_use(directory, latest or {})
            record, expiry = latest, time.monotonic() + LEASE_SECONDS
    return number


def _newest(directory: RunDirectory) -> tuple[int, dict[str, Any] | None]:
    number = directory.newest_owner()
    return number, _read(directory, number) if number else None


def _read(directory: RunDirectory, number: int) -> dict[str, Any] | None:
    records = filter(None, [directory.read(_key(number)), Reserve(directory, number).get("lease")])
    return max(records, key=lambda record: record.get("renewed", 0), default=None)


def _known_dead(record: dict[str, Any]) -> bool:
    if record.get("released"):
        return True
    holders = [record, record["parent"]] if "parent" in record else [record]
    return record.get("machine") == _machine() and all(_start_time(each["pid"]) != each["born"] for each in holders)


def _has_parent(record: dict[str, Any], parent: dict[str, Any] | None) -> bool:
    return is_restart_of(record, {"machine": _machine(), "parent": parent})


def _describe_this_process() -> dict[str, Any]:
    record = {"host": socket.gethostname(), "machine": _machine(), **_identity(os.getpid())}
    return record if _parent is None else record | {"parent": _parent}


def _identity(pid: int) -> dict[str, Any]:
    return {"pid": pid, "born": _start_time(pid)}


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


def process_name(record: dict[str, Any]) -> str:
    return f"process {record.get('pid', '?')} on {record.get('host', '?')}"


def in_use(directory: RunDirectory, record: dict[str, Any]) -> LaunchError:
    return LaunchError(
        f"{directory.url} belongs to a live run ({process_name(record)}). "
        "Stop that one first, or choose another run.dir."
    )
