"""Recognises running out of memory, and whose memory it was."""

import re

from grug.config.units import ByteSize

_HOST = re.compile(
    r"MemoryError|std::bad_alloc|Cannot allocate memory|(pinned|host).{0,30}out of memory|out of.{0,12} host memory"
    r"|RESOURCE_EXHAUSTED.{0,200}(pinned|memory space host)",
    re.IGNORECASE,
)
# gRPC and cloud quotas say RESOURCE_EXHAUSTED too.
_DEVICE = re.compile(r"RESOURCE_EXHAUSTED.{0,300}(memory|alloc)|out of memory|OUT_OF_MEMORY", re.IGNORECASE | re.DOTALL)
_SIZE = re.compile(r"(?:allocat\w+|Used|\bfor) ([0-9]+(?:\.[0-9]*)?) ?(bytes|B|[KMGTP](?:i?B)?)\b")


def exhausted_memory(text: str) -> str | None:
    """`device` or `host`, if the text of an error says that one ran out."""
    if "OutOfMemoryError" not in text and _HOST.search(text):
        return "host"
    return "device" if _DEVICE.search(text) else None


def requested_bytes(text: str) -> int | None:
    """The size of the allocation that failed, where the error gives it."""
    if (match := _SIZE.search(text)) is None:
        return None
    number, unit = match[1].rstrip("."), match[2]
    try:
        return int(ByteSize.parse(number + ("B" if unit in ("bytes", "B") else f"{unit[0]}iB")))
    except ValueError:
        return None
