"""Converts one value to the type that its setting has.

A bad value raises a ValueError whose message is written to follow the value, as in `is not a whole number`.
"""

import json
import math
import numbers
import re
from decimal import Decimal
from typing import Any

from grug.config.nearest import suggest
from grug.config.parsing.kinds import Kind
from grug.config.tree import NOT_UNICODE, is_unicode
from grug.config.units import ByteSize, Duration

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
NUMBER = re.compile(rf"[+-]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?[0-9]{{1,3}})?")
_JSON_LITERAL = re.compile(r"true|false|-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_scalar(value: Any, kind: Kind) -> Any:
    if kind.form == "choice":
        return _choice(value, kind.choices)
    result = _READERS[kind.cls](value)
    for bounds in kind.bounds:
        if bounds.at_least is not None and result < bounds.at_least:
            raise ValueError(f"is too small. It must be at least {bounds.at_least}")
        if bounds.above is not None and result <= bounds.above:
            raise ValueError(f"is too small. It must be above {bounds.above}")
        if bounds.at_most is not None and result > bounds.at_most:
            raise ValueError(f"is too large. It must be at most {bounds.at_most}")
    return result


def read_free_form(value: Any, *, unquoted: bool) -> Any:
    """Where no type is declared, only JSON's own spellings are numbers and booleans."""
    if isinstance(value, str):
        return json.loads(value) if unquoted and _JSON_LITERAL.fullmatch(value) else _str(value)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError("is not JSON data")


def _number(value: Any, what: str) -> Decimal:
    if isinstance(value, str) and NUMBER.fullmatch(value.strip()):
        if re.match(r"[+-]?0[0-9_]", value.strip()):
            raise ValueError("is ambiguous, since YAML reads a leading zero as octal. Drop the zero")
        return Decimal(value.strip())
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return Decimal(int(value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        return Decimal(float(value))
    raise ValueError(f"is not {what}")


def _int(value: Any) -> int:
    number = _number(value, "a whole number, such as 100, 100_000 or 1e5")
    if number.copy_abs() >= 2**63:
        raise ValueError("does not fit in 64 bits")
    if number != number.to_integral_value():
        raise ValueError("is not a whole number")
    return int(number)


def _float(value: Any) -> float:
    number = float(_number(value, "a finite number, such as 0.5 or 3e-4"))
    if not math.isfinite(number):
        raise ValueError("is too large for a number")
    return number


def _bool(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() in BOOLEANS:
        return BOOLEANS[value.lower()]
    raise ValueError("is not true or false")


def _str(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("is not text. Pass a str")
    if "\0" in value:
        raise ValueError("holds a NUL character, which no process can receive")
    if not is_unicode(value):
        raise ValueError(NOT_UNICODE)
    return value


def _duration(value: Any) -> Duration:
    seconds = Duration.parse(value) if isinstance(value, str) else Duration(_float(value))
    if seconds < 0:
        raise ValueError("is negative, which a duration cannot be")
    return seconds


def _size(value: Any) -> ByteSize:
    size = _int(ByteSize.parse(value) if isinstance(value, str) and not NUMBER.fullmatch(value) else value)
    if size < 0:
        raise ValueError("is negative, which a size cannot be")
    return ByteSize(size)


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    spellings = {choice if isinstance(choice, str) else json.dumps(choice): choice for choice in choices}
    for spelling, choice in spellings.items():
        if value == spelling or (type(value) is type(choice) and value == choice):
            return choice
    raise ValueError(f"is not a choice. {suggest(str(value), spellings)}")


_READERS: dict[type, Any] = {int: _int, float: _float, bool: _bool, str: _str, Duration: _duration, ByteSize: _size}
