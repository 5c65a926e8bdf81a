"""Turns the retries of many requests into a few notices."""

import math
import time
from collections.abc import Callable

from grug.errors import StorageError


class RetryNotices:
    """An `on_retry` that passes on the first failure, and then at most one in `every_seconds`."""

    def __init__(self, notify: Callable[[str], None], every_seconds: float = 2.0) -> None:
        self._notify = notify
        self._every_seconds = every_seconds
        self._last = -math.inf

    @property
    def has_retried(self) -> bool:
        return self._last > -math.inf

    def __call__(self, error: StorageError) -> None:
        if (now := time.monotonic()) - self._last >= self._every_seconds:
            self._last = now
            self._notify(str(error))
