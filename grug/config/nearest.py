"""Suggestions for an error message: the nearest name to a misspelt one, and the numbers that would fit."""

import math
from collections.abc import Iterable, Sequence


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The most similar choice, ignoring case, or None if no similarity reaches `cutoff` (0 to 1)."""
    import difflib

    folded = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower()[:200], folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them when none is near."""
    choices = list(choices)
    match = nearest(word, choices)
    return f"Did you mean {match}?" if match else f"Use one of: {', '.join(choices)}."


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def either(numbers: Sequence[int]) -> str:
    """Such as `1, 2 or 4`."""
    *rest, last = map(str, numbers)
    return f"{', '.join(rest)} or {last}" if rest else last
