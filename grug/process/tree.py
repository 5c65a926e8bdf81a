"""The owner's side of a subreaper: start a command, wait for it, kill all that it started."""

import contextlib
import fcntl
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from grug.errors import LaunchError
from grug.process.channel import Channel

_SUBREAPER = str(Path(__file__).with_name("subreaper.py"))
_HELD_OUTPUT_BYTES = 1 << 20


class ProcessTree:
    """A command and all its descendants. `pid` is the command's, and `output` has its stdout and stderr."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        *,
        scratch: Path,
        pass_fds: Sequence[int] = (),
        cpus: Sequence[int] | None = None,
    ) -> None:
        """Start `command` with exactly `env`. The folder `scratch` is removed when it ends."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._subreaper = subprocess.Popen(
                [sys.executable, "-I", "-S", _SUBREAPER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[theirs.fileno(), *pass_fds],
                start_new_session=True,
            )
        assert self._subreaper.stdout is not None
        self.output = self._subreaper.stdout
        self._channel = Channel(self._socket)
        self._channel.send(
            {"command": command, "env": dict(env), "pass_fds": pass_fds, "cpus": cpus, "remove": str(scratch)}
        )
        answer = next(iter(self._channel), {"error": "its subreaper process did not start"})
        if "error" in answer:
            self.wait()
            self.output.close()
            raise LaunchError(f"cannot run {command[0]}: {answer['error']}. Check the command, and PATH on this node.")
        self.pid = int(answer["pid"])

    def wait(self, on_orphaned: Callable[[], None] = lambda: None) -> int | None:
        """Wait until the whole tree is gone. Returns the command's exit status, or None if `kill` ended it.

        `on_orphaned` is called if SIGTERM ends the command, and the process given to `follow` lives on.
        """
        returncode: int | None = -signal.SIGKILL
        for reply in self._channel:
            if "orphaned" in reply:
                on_orphaned()
            else:
                returncode = reply["returncode"]
        self._subreaper.wait()
        self._channel.close()
        return returncode

    def hold_output(self) -> None:
        """Make room for what the command prints while nobody reads `output`. Beyond that it waits for a reader."""
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self.output, fcntl.F_SETPIPE_SZ, _HELD_OUTPUT_BYTES)

    def follow(self, pid: int) -> None:
        """Name the process that the command wraps. If SIGTERM ends the command, the tree lasts until that exits."""
        self._channel.send({"follow": pid})

    def terminate(self) -> None:
        """Send the command's process group SIGTERM. The tree then lasts until that whole group has exited."""
        self._channel.send({"terminate": True})

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
