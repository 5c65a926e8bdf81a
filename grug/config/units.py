"""Durations and sizes that are numbers in code and read as `30m` or `16GiB` in files."""

import re
from decimal import Decimal

_NUMBER = r"[0-9]{1,30}(?:_[0-9]{3}){0,9}(?:\.[0-9]{1,30})?"
_SECONDS = {"d": Decimal(86400), "h": Decimal(3600), "m": Decimal(60), "s": Decimal(1), "ms": Decimal("0.001")}
_TERM = rf"({_NUMBER}) *(ms|[dhms]) *"
_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgtp", start=1):
    _BYTES |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}

DURATION_PATTERN = f"0|(?:{_TERM})+"
SIZE_PATTERN = f"{_NUMBER} *(?:[KkMmGgTtPp][Ii]?)?[Bb]"


class Duration(float):
    """Seconds."""

    @classmethod
    def parse(cls, text: str) -> "Duration":
        """Reads `90s`, `30m` or `1h30m`. A bare number is a ValueError, since it could be in any unit."""
        text = text.strip()
        if text == "0":
            return cls(0)
        if not re.fullmatch(f"(?:{_TERM})+", text):
            raise ValueError("is not a duration. Give a unit (ms, s, m, h or d), as in 90s, 30m or 1h30m")
        return cls(sum(Decimal(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, text)))

    def text(self) -> str:
        """The form that `parse` reads back."""
        for unit, seconds in (("h", 3600), ("m", 60), ("s", 1)):
            if self and self % seconds == 0:
                return f"{int(self // seconds)}{unit}"
        return f"{Decimal(repr(float(self))):f}s"

    def written(self) -> str:
        """As a person would write it, such as `1h30m` or `250ms`. `parse` reads this back too."""
        rest, terms = Decimal(repr(float(self))), []
        if rest > 10**15:
            return self.text()
        if 0 < rest < 1:
            return f"{(rest * 1000).normalize():f}ms"
        for unit in "dhm":
            # One day is 24h to most people.
            if rest >= _SECONDS[unit] and (unit != "d" or rest % _SECONDS[unit] == 0 < rest - _SECONDS[unit]):
                number, rest = int(rest // _SECONDS[unit]), rest % _SECONDS[unit]
                terms.append(f"{number}{unit}")
        return "".join([*terms, f"{rest.normalize():f}s" if rest or not terms else ""])


class ByteSize(int):
    """Bytes."""

    @classmethod
    def parse(cls, text: str) -> "ByteSize":
        """Reads `16GiB`, `16 GB` or a count of bytes. `16G` is a ValueError, since it could be either."""
        match = re.fullmatch(rf"({_NUMBER}) *([A-Za-z]*)", text.strip())
        if match and match[2].lower() in _BYTES and (match[2] or "." not in match[1]):
            return cls(Decimal(match[1]) * _BYTES[match[2].lower()])
        if match and match[2].lower() in ("k", "m", "g", "t", "p"):
            stem = match[1] + match[2].upper()
            raise ValueError(f"is ambiguous. Write {stem}iB for powers of 1024 or {stem}B for powers of 1000")
        raise ValueError("is not a size. Write it as 16GiB, 16 GB or a whole number of bytes")

    def written(self) -> str | int:
        """In the shortest exact form that `parse` reads back, such as `1.5GiB` or `890GB`, or else a count of bytes."""
        texts = [
            f"{(Decimal(self) / _BYTES[unit.lower()]).normalize():f}{unit}"
            for unit in ("PiB", "PB", "TiB", "TB", "GiB", "GB", "MiB", "MB", "KiB", "KB")
            if self >= _BYTES[unit.lower()] and self * 100 % _BYTES[unit.lower()] == 0
        ]
        return min(texts, key=lambda text: len(text.rstrip("KMGTPiB")), default=int(self))


def size(count: float) -> str:
    """A number of bytes for people to read, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
