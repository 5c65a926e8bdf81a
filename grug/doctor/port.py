"""The coordinator's port. Any node may get rank 0, so each listens as the coordinator would, and dials the others."""

import contextlib
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from grug.doctor.findings import Finding, names_text
from grug.errors import LaunchError
from grug.supervisor.supervisor import COORDINATOR_PORTS, reserve_port

_SECONDS = 5
_DIALS_AT_ONCE = 128
_PORTS = f"TCP ports {COORDINATOR_PORTS[0]} to {COORDINATOR_PORTS[-1]}"


def listen(address: str) -> int | Finding:
    """A port that takes connections for as long as this process lives."""
    try:
        with reserve_port() as reserved:
            port: int = reserved.getsockname()[1]
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    except LaunchError as error:
        return Finding("port", "failed", str(error))
    except OSError as error:
        return Finding("port", "failed", f"cannot listen on {address}: {error}. Check Ray's --node-ip-address.")

    def accept_all() -> None:
        with listener, contextlib.suppress(OSError):
            while True:
                listener.accept()[0].close()

    threading.Thread(target=accept_all, daemon=True).start()
    return port


def dial(listeners: Mapping[str, tuple[str, int]]) -> Finding:
    """Connect to each node's address and port."""
    with ThreadPoolExecutor(_DIALS_AT_ONCE) as pool:
        errors = dict(zip(listeners, pool.map(_connect, listeners.values()), strict=True))
    if unreachable := [node for node, error in errors.items() if error]:
        return Finding(
            "port",
            "failed",
            f"cannot reach a coordinator on {names_text(unreachable)}: {errors[unreachable[0]]}. "
            f"Open {_PORTS} between the nodes, in the firewall or the network policy.",
        )
    reach = ", and reaches one on each other node" if len(listeners) > 1 else ""
    return Finding("port", "ok", f"binds one of {_PORTS}{reach}")


def _connect(listener: tuple[str, int]) -> str | None:
    try:
        socket.create_connection(listener, timeout=_SECONDS).close()
    except OSError as error:
        return error.strerror or str(error)
    return None
