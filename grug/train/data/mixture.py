"""Which source each row of a run comes from, as a function of its position alone.

Rows are dealt down a binary tree of the sources, as evenly as whole numbers allow. So over any stretch, each source is
within a few rows of its share, and how many it has given so far is known without counting.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

Weights = list[tuple[str, Fraction]]


class Mixture:
    def __init__(self, stages: Mapping[int, Mapping[str, float]], batch: int) -> None:
        """`stages` has the weights above 0, by the first step of each stage. The first is 1."""
        self._firsts = [(step - 1) * batch for step in stages]
        # Through their text, so that 0.1 and 0.3 deal as 1 and 3 do.
        self._weights = [[(name, Fraction(str(weight))) for name, weight in each.items()] for each in stages.values()]
        self._before = [Counter[str]()]
        for weights, first, end in zip(self._weights, self._firsts, self._firsts[1:], strict=False):
            self._before.append(self._before[-1] + _counts(weights, end - first))

    def is_mixed(self, position: int) -> bool:
        return len(self._weights[bisect_right(self._firsts, position) - 1]) > 1

    def locate(self, position: int) -> tuple[str, int]:
        """The source of the run's row at `position`, from 0, and how many rows that source has given before it."""
        stage = bisect_right(self._firsts, position) - 1
        weights, place = self._weights[stage], position - self._firsts[stage]
        while len(weights) > 1:
            left, right = _halves(weights)
            earlier = _to_left(weights, place)
            weights, place = (left, earlier) if _to_left(weights, place + 1) > earlier else (right, place - earlier)
        name = weights[0][0]
        return name, self._before[stage][name] + place


def _halves(weights: Weights) -> tuple[Weights, Weights]:
    return weights[: len(weights) // 2], weights[len(weights) // 2 :]


def _to_left(weights: Weights, rows: int) -> int:
    """How many of the first `rows` go to the first half."""
    return rows * sum(weight for _, weight in _halves(weights)[0]) // sum(weight for _, weight in weights)


def _counts(weights: Weights, rows: int) -> Counter[str]:
    if len(weights) == 1:
        return Counter({weights[0][0]: rows})
    (left, right), taken = _halves(weights), _to_left(weights, rows)
    return _counts(left, taken) + _counts(right, rows - taken)
