"""A trainer that knows nothing of grug. Every second step takes a buffer of 64 MiB, as a save would."""

import os
import sys

if os.environ.get("BREAK"):
    sys.exit(7)
for step in range(1, 9):
    if step % 2 == 0:
        len(b"x" * (64 << 20))
    print("step", step)
