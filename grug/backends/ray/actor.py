"""A supervisor as a Ray actor."""

import os
import socket
import threading
from typing import Any

import psutil
import ray

from grug.backends.ray.payload import PAD_VARIABLE
from grug.protocol import Envelope
from grug.supervisor import Supervisor

_BATCH_SECONDS = 0.25
_IDLE_SECONDS = 10
_SET_BY_RAY = (
    *("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"),
    *("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS"),
)


class SupervisorActor:
    """Hosts one rank's supervisor. The driver calls `deliver` with messages for it, and long-polls `collect`."""

    def __init__(self) -> None:
        if home := os.environ.get("GRUG_REAL_HOME"):
            os.environ["HOME"] = home
        self._gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        undo_rays_variables()
        self._outbox: list[Envelope] = []
        self._urgent = False
        self._changed = threading.Condition()
        self._supervisor = Supervisor(self._emit)

    def describe(self) -> dict[str, Any]:
        return {
            "host": socket.gethostname(),
            "address": ray.util.get_node_ip_address(),
            "id": ray.get_runtime_context().get_node_id(),
            "gpus": self._gpus,
        }

    def deliver(self, batch: list[list[Any]]) -> None:
        for data in batch:
            self._supervisor.deliver(Envelope.from_json(data))

    def collect(self) -> list[list[Any]]:
        """Wait for messages, and return all that have gathered."""
        with self._changed:
            self._changed.wait_for(lambda: self._outbox, _IDLE_SECONDS)
            self._changed.wait_for(lambda: self._urgent, _BATCH_SECONDS)
            batch, self._outbox, self._urgent = self._outbox, [], False
        return [envelope.to_json() for envelope in batch]

    def _emit(self, envelope: Envelope) -> None:
        with self._changed:
            self._outbox.append(envelope)
            self._urgent |= envelope.message.urgent
            self._changed.notify()


def undo_rays_variables() -> None:
    """This process's environment stands for the node's own, so take out what Ray set for the actor's sake."""
    original = psutil.Process().environ()
    for name in _SET_BY_RAY:
        if name not in original:
            os.environ.pop(name, None)
        else:
            os.environ[name] = original[name]
    os.environ.pop(PAD_VARIABLE, None)
