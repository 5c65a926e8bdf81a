"""What a launcher's parent does in the run directory while it has no launcher.

It keeps the dead one's lease, so that the run shows as live and takes requests. If no launcher is to follow, it stores
the verdict and answers `grug stop` itself.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from grug.checkpoint import manager
from grug.controller.failures import Failure
from grug.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_STOPPED, StorageError
from grug.rundir.directory import RunDirectory, encode
from grug.rundir.lease import RENEW_SECONDS, leases_of_children, renew_for_child
from grug.rundir.requests import stop_requests
from grug.rundir.reserve import Reserve

_EXIT_CODES = {"finished": EXIT_FINISHED, "stopped": EXIT_STOPPED, "failed": EXIT_FAILED}


class Gap:
    """Lasts from a launcher's death until the next has a lease of its own, or until `close`."""

    def __init__(self, directory: RunDirectory, outage_seconds: float, say: Callable[[str], None]) -> None:
        self._directory = directory.patient(outage_seconds, lambda text: say(f"warning: {text}"))
        self.launches = leases_of_children(self._directory)
        """Those of this process's children. With none, the run is not this process's to write to."""
        self._launch = max(self.launches, default=0)
        self._status = status_of(self._directory, self._launch) if self._launch else {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_lease, args=[directory], name="grug-gap", daemon=True)
        self._thread.start()

    def exit_code(self) -> int | None:
        """That of the verdict which the launcher stored before it died, if it did."""
        return _EXIT_CODES.get(self._status.get("state", ""))

    def had_started(self) -> bool:
        return self._status.get("state") == "running"

    def is_taken_over(self) -> bool:
        return bool(self._launch) and self._directory.newest_owner() > self._launch

    def is_asked_to_stop(self) -> bool:
        return bool(stop_requests(self._directory, self._launch))

    def announce(self, message: str) -> None:
        warning = {"kind": "launcher_restarting", "message": message, "since": round(time.time(), 3)}
        # With no status of its own the launch shows as pending, and the stored one stays that of the last attempt.
        if self._status:
            _store_status(self._directory, self._launch, {"warnings": [warning]})

    def end(self, state: str, cause: str) -> None:
        self.close()
        if self._launch:
            _store_verdict(self._directory, self._launch, state, cause)
        self.release()

    def release(self) -> None:
        self.close()
        if self._launch:
            _release(self._directory, self._launch)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep_lease(self, directory: RunDirectory) -> None:
        while self._launch:
            with contextlib.suppress(StorageError):
                if (newest := directory.newest_owner()) > self._launch:
                    self._pass_on_stops(directory, newest)
                    return
                renew_for_child(directory, self._launch)
            if self._closed.is_set():
                return
            self._closed.wait(RENEW_SECONDS)

    def _pass_on_stops(self, directory: RunDirectory, launch: int) -> None:
        """One that came while the next launcher was starting is addressed to the dead one."""
        if launch in leases_of_children(directory):
            for key, request in stop_requests(directory, self._launch).items():
                directory.store.create(f"{_requests(launch)}/{key.rpartition('/')[2]}.json", encode(request))


def end_job(directory: RunDirectory, error: str | None) -> None:
    """Release the run after a launcher's verdict. `error` becomes the run's, if that launcher stored none."""
    if (launch := directory.newest_owner()) in leases_of_children(directory):
        if error is not None and status_of(directory, launch).get("state") not in _EXIT_CODES:
            _store_verdict(directory, launch, "failed", error)
        _release(directory, launch)


def status_of(directory: RunDirectory, launch: int) -> dict[str, Any]:
    """The last status of that launch. Empty if it stored none."""
    status = directory.status() or {}
    reserved = Reserve(directory, launch).get("status")
    if reserved and reserved["updated"] > status.get("updated", 0):
        status |= reserved
    return status if status.get("launch") == launch else {}


def _store_verdict(directory: RunDirectory, launch: int, state: str, cause: str) -> None:
    failure = Failure("killed", cause, host=socket.gethostname()).to_json()
    _store_status(directory, launch, {"state": state, "failure": failure, "warnings": []})


def _store_status(directory: RunDirectory, launch: int, changes: dict[str, Any]) -> None:
    """What `changes` leaves out stays as the last launcher to store a status had it. Its workers are gone."""
    status = (status_of(directory, launch) or directory.status() or {}) | changes
    status |= {"launch": launch, "workers": [], "snapshot": None, "updated": time.time()}
    try:
        directory.write_status(status)
    except StorageError:
        Reserve(directory, launch).put("status", status)


def _release(directory: RunDirectory, launch: int) -> None:
    """Answers come first, since whoever waits for one gives up at the release."""
    status = status_of(directory, launch)
    unanswered = [key for key in stop_requests(directory, launch) if not directory.store.exists(f"{key}.answer")]
    if unanswered and status.get("state") in _EXIT_CODES:
        answer = {"state": status["state"], "checkpoint": _saved_step(directory, status)}
        for key in unanswered:
            try:
                directory.store.create(f"{key}.answer", encode(answer))
            except StorageError:
                Reserve(directory, launch).put("answer", {"key": key, "answer": answer})
    renew_for_child(directory, launch, released=True)


def _saved_step(directory: RunDirectory, status: dict[str, Any]) -> int | None:
    newest = manager.read_catalog(directory).newest
    return newest.step if newest else max((marker["step"] for marker in status.get("watched", [])), default=None)


def _requests(launch: int) -> str:
    return f"requests/{launch:06d}"
