"""Makes many requests to storage at once, since each spends its time waiting."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 32


def concurrently(
    read: Callable[[Item], Result], items: Iterable[Item], *, at_first: int = _AT_ONCE, at_most: int = _AT_ONCE
) -> Iterator[Result]:
    """Each result, in order. A caller that may stop early starts with few `at_first`, which grows with each result."""
    items, window = iter(items), at_first
    started: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(at_most, "grug-read")
    try:
        while True:
            started.extend(pool.submit(read, item) for item in islice(items, min(window, at_most) - len(started)))
            if not started:
                return
            yield started.popleft().result()
            window += 1
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
