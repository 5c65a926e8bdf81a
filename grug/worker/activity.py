"""Tells the launcher when this rank has a reason to be slow."""

import contextlib
import threading
from collections.abc import Iterator

import jax

from grug.protocol import Busy
from grug.worker.link import Link

_COMPILE_EVENTS = "/jax/core/compile/"


class Activity:
    """Reports when phases and compiles begin and end, so that the step deadline does not apply to them."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._compiles = 0
        self._lock = threading.RLock()
        # JAX reports a scalar as each stage of a compile begins, and a duration as it ends. Stages nest.
        jax.monitoring.register_scalar_listener(lambda event, *_, **__: self._count_compiles(event, +1))
        jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: self._count_compiles(event, -1))

    @contextlib.contextmanager
    def phase(self, name: str, seconds: float) -> Iterator[None]:
        self._link.send(Busy("phase", name=name, seconds=seconds))
        try:
            yield
        finally:
            self._link.send(Busy("phase", ended=True, name=name))

    def _count_compiles(self, event: str, change: int) -> None:
        # In a forked child the lock may be held for good, by a thread that is not there.
        if event.startswith(_COMPILE_EVENTS) and not self._link.is_inherited:
            with self._lock:
                was, self._compiles = self._compiles, max(self._compiles + change, 0)
                if bool(was) != bool(self._compiles):
                    self._link.send(Busy("compile", ended=not self._compiles))
