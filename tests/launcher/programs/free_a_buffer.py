"""Once the file `check` exists, frees 128 MiB and prints how many went back to the system. Does not import grug."""

import os
import time
from pathlib import Path


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


print("step 1")
while not os.path.exists("check"):
    time.sleep(0.02)
buffer = b"x" * (128 << 20)
held = resident_bytes()
del buffer
print("returned", (held - resident_bytes()) >> 20)
