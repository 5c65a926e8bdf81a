"""Records every rank's resident memory over time."""

from collections.abc import Sequence

from grug.launcher.gang.context import Context
from grug.launcher.gang.rank import Rank

# Samples thin out as an attempt goes on, so that a month of 704 ranks takes some tens of megabytes.
_SHARE_OF_ELAPSED = 1 / 300
_SHORTEST_SECONDS = 1.0
_LONGEST_SECONDS = 600.0


class Gauge:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._highest: dict[int, int] = {}
        self._began: float | None = None
        self._due = 0.0

    def hear(self, rank: int, rss_bytes: int) -> None:
        self._highest[rank] = max(rss_bytes, self._highest.get(rank, 0))

    def tick(self, ranks: Sequence[Rank], now: float) -> None:
        if not self._highest or now < self._due:
            return
        self._began = self._began or now
        self._due = now + min(max((now - self._began) * _SHARE_OF_ELAPSED, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        highest, self._highest = self._highest, {}
        self._context.record(
            "memory",
            mib=[highest.get(rank.rank, rank.usage.rss_bytes) >> 20 for rank in ranks],
            page_faults=sum(rank.usage.page_faults for rank in ranks),
        )
