"""A script that runs one command and lets none of its descendants outlive it or its owner.

The owner holds the other end of a socket. When that closes, for whatever reason, the whole tree is killed.
Orphans are reparented to the subreaper instead of init, so a new session or a double fork does not escape it.
The subreaper is two processes, a parent and its child, so that either can be killed and the other still cleans up.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GROUP_POLL_SECONDS = 0.1
_DIED_OF_SIGTERM = (-signal.SIGTERM, 128 + signal.SIGTERM)
_TRACKER_SECONDS = 2.0
_TRACKER_POLL_SECONDS = 0.01


def main() -> None:
    owner = socket.socket(fileno=int(sys.argv[1]))
    request = json.loads(owner.makefile("rb").readline() or "null")
    if request is None:
        return
    _reset_signals()
    # These get handlers that do nothing instead of SIG_IGN, which the command would inherit.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if inner := os.fork():
        for descriptor in request["pass_fds"]:
            os.close(descriptor)
        os.waitpid(inner, 0)
    else:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _run_command(owner, request)
    _kill_descendants()
    if not inner and request["remove"]:
        import shutil

        shutil.rmtree(request["remove"], ignore_errors=True)
    os._exit(0)


def _run_command(owner: socket.socket, request: dict[str, Any]) -> None:
    def reply(**fields: Any) -> None:
        with contextlib.suppress(OSError):
            owner.sendall(json.dumps(fields).encode() + b"\n")

    def prepare() -> None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if request["cpus"]:
            os.sched_setaffinity(0, request["cpus"])

    signalled, on_signal = os.pipe()
    os.set_blocking(on_signal, False)
    signal.set_wakeup_fd(on_signal)
    try:
        command = subprocess.Popen(
            request["command"],
            env=request["env"],
            pass_fds=request["pass_fds"],
            start_new_session=True,
            preexec_fn=prepare,
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return reply(error=getattr(error, "strerror", None) or str(error))
    for descriptor in request["pass_fds"]:
        os.close(descriptor)
    reply(pid=command.pid)

    returncode, terminating, orphaned = None, False, False
    followed, unread = None, b""
    while True:
        returncode = dict(_reap()).get(command.pid, returncode)
        # A wrapper script dies of SIGTERM at once, while the trainer behind it is still saving.
        if returncode in _DIED_OF_SIGTERM and followed and os.path.exists(f"/proc/{followed}"):
            if not (orphaned or terminating):
                reply(orphaned=True)
            orphaned = True
        elif returncode is not None and not (terminating and _signal_group(command.pid, 0)):
            break
        timeout = _GROUP_POLL_SECONDS if terminating or orphaned else None
        ready = select.select([owner.fileno(), signalled], [], [], timeout)[0]
        if signalled in ready:
            os.read(signalled, 4096)
        elif ready:
            if not (data := _receive(owner)):
                break
            *lines, unread = (unread + data).split(b"\n")
            for order in map(json.loads, lines):
                followed = order.get("follow", followed)
                if "terminate" in order:
                    terminating = _signal_group(command.pid, signal.SIGTERM)
    reply(returncode=returncode)
    _let_trackers_clean_up()
    _signal_group(command.pid, signal.SIGKILL)


def _reset_signals() -> None:
    """Keep from the command what its owner happens to block or ignore, as Ray's processes and background jobs do."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Python itself ignores these two, and `subprocess` resets them.
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def _receive(owner: socket.socket) -> bytes:
    """Empty once the owner has gone."""
    try:
        return owner.recv(4096)
    except OSError:
        return b""


def _reap() -> Iterator[tuple[int, int]]:
    """Each child that has ended, with its exit status."""
    with contextlib.suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            yield reaped[0], os.waitstatus_to_exitcode(reaped[1])


def _let_trackers_clean_up() -> None:
    """Kill all but `multiprocessing`'s resource trackers, which then remove the shared memory that the others leave."""
    deadline = time.monotonic() + _TRACKER_SECONDS
    while time.monotonic() < deadline:
        list(_reap())
        descendants = _descendants()
        others = [pid for pid in descendants if not _is_tracker(pid)]
        if others == descendants:
            return
        for pid in others:
            _kill(pid)
            # A process with much memory is slow to die, and a tracker waits for that.
            deadline = time.monotonic() + _TRACKER_SECONDS
        time.sleep(_TRACKER_POLL_SECONDS)


def _is_tracker(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
        return b".resource_tracker import main" in command.read()
    return False


def _signal_group(leader: int, number: int) -> bool:
    """Returns whether the group has any member."""
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def _kill_descendants() -> None:
    while True:
        for pid in _descendants():
            _kill(pid)
        try:
            os.wait()
        except ChildProcessError:
            return


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else []):
        with contextlib.suppress(OSError, ValueError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    main()
