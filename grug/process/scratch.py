"""Private folders for local sockets."""

import tempfile
from pathlib import Path

# A socket's path is limited to about 100 bytes, and Ray's file names take most of them.
_LONGEST_PARENT = 24


def make_scratch() -> Path:
    parent = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="grug-", dir=parent if len(parent) <= _LONGEST_PARENT else "/tmp"))
