"""Virtual time."""

import heapq
import itertools


class Clock:
    def __init__(self):
        self.now = 0.0
        self._due = []
        self._order = itertools.count()

    def after(self, seconds, action, *args):
        self.at(self.now + seconds, action, *args)

    def at(self, time, action, *args):
        """Actions that are due at the same time run in the order in which they were given."""
        heapq.heappush(self._due, (time, next(self._order), action, args))

    def advance(self):
        self.now, _, action, args = heapq.heappop(self._due)
        action(*args)
