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
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GROUP_POLL_SECONDS = 0.1


def main() -> None:
    owner = socket.socket(fileno=int(sys.argv[1]))
    request = json.loads(owner.makefile("rb").readline() or "null")
    if request is None:
        return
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

    returncode, terminating = None, False
    while True:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == command.pid:
                    returncode = os.waitstatus_to_exitcode(reaped[1])
        # A wrapper script dies of SIGTERM at once, while the trainer behind it is still saving.
        if returncode is not None and not (terminating and _signal_group(command.pid, 0)):
            break
        ready = select.select([owner.fileno(), signalled], [], [], _GROUP_POLL_SECONDS if terminating else None)[0]
        if signalled in ready:
            os.read(signalled, 4096)
        elif ready and _is_terminate_request(owner):
            terminating = _signal_group(command.pid, signal.SIGTERM)
        elif ready:
            break
    reply(returncode=returncode)
    _signal_group(command.pid, signal.SIGKILL)


def _is_terminate_request(owner: socket.socket) -> bool:
    """Read from the owner. Any data is a request to terminate, and the end of the stream means that it has gone."""
    try:
        return bool(owner.recv(4096))
    except OSError:
        return False


def _signal_group(leader: int, number: int) -> bool:
    """Returns whether the group has any member."""
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _kill_descendants() -> None:
    while True:
        for pid in _children():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        try:
            os.wait()
        except ChildProcessError:
            return


def _children() -> list[int]:
    me = os.getpid()
    with contextlib.suppress(OSError), open(f"/proc/{me}/task/{me}/children") as listing:
        return [int(pid) for pid in listing.read().split()]
    # Some kernels are built without that file.
    children = []
    for name in os.listdir("/proc") if os.path.isdir("/proc") else []:
        with contextlib.suppress(OSError, ValueError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == me:
                children.append(int(name))
    return children


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    main()
