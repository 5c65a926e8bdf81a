"""The NaN and infinities that a state starts with, such as a mask or a best loss so far. They are no divergence.

A leaf may hold as many of each kind as `init_state` gave it. Counts suit any mesh, let a sentinel come back after a
reset, and let a buffer shift its entries.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from grug.checkpoint.arrays import non_finite
from grug.checkpoint.arrays.manifest import Limits, Receipt, ResumeInfo
from grug.worker.exchange import exchange

Counts = Mapping[str, Mapping[str, int]]


def limits_of(leaves: Mapping[str, Any], topic: str = "sentinels") -> dict[str, Limits]:
    """The limits of each leaf of a new state that is not finite. All ranks call it together, once a topic."""
    found = non_finite.count_own(leaves)
    spread = {name for name, leaf in leaves.items() if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable}
    if spread:
        found |= _total(exchange(topic, {name: found[name] for name in spread & found.keys()}))
    # A leaf that holds one kind throughout has no limit on it, since it may yet be broadcast to a larger shape.
    return {
        name: {kind: None if count >= np.size(leaves[name]) else count for kind, count in counts.items()}
        for name, counts in found.items()
    }


def diverged_in_save(step: int, receipt: Receipt, resume: ResumeInfo | None) -> list[str]:
    """The leaves over their limits, in this rank's share or in it and those that other ranks have finished."""
    if resume is None or not receipt.partial_counts:
        return list(receipt.non_finite)
    total = _total(exchange(f"save/{step}", receipt.partial_counts, wait=False))
    return sorted({*receipt.non_finite, *_over(total, resume.sentinels)})


def diverged_now(leaves: Mapping[str, Any], sentinels: Mapping[str, Limits]) -> list[str]:
    """The leaves over their limits in this rank's part alone. As in a save, a Python number may be anything."""
    return _over(
        non_finite.count_own({name: each for name, each in leaves.items() if hasattr(each, "dtype")}), sentinels
    )


def _over(counts: Counts, sentinels: Mapping[str, Limits]) -> list[str]:
    return [name for name in counts if non_finite.exceeds(counts[name], sentinels.get(name, {}))]


def _total(parts: Iterable[Counts]) -> dict[str, Counter[str]]:
    total: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for part in parts:
        for name, counts in part.items():
            total[name].update(counts)
    return total
