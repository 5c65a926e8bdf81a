"""Writes one file to the store in its argument, and fails if that draws from the global generator."""

import random
import sys

from grug.storage import open_store

before = random.getstate()
open_store(sys.argv[1]).patient(100).write("a", b"")
assert random.getstate() == before
