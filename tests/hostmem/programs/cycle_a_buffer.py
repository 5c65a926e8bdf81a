"""Fills and frees a large buffer in two threads, one after the other, and prints what the allocator did with it.

`faults` is the second thread's page faults over the first's. `kept` is the share of the buffer that is still resident
after the second free, and `later` the share once it has gone back, or after the given number of seconds.
"""

import ctypes
import json
import resource
import sys
import threading
import time

import psutil

SIZE = 256 << 20
PR_SET_THP_DISABLE = 41

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
# Huge pages would hide the faults.
libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
faults, base = [], psutil.Process().memory_info().rss


def resident_share():
    return (psutil.Process().memory_info().rss - base) / SIZE


def cycle():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    buffer = libc.malloc(SIZE)
    ctypes.memset(buffer, 1, SIZE)
    libc.free(buffer)
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)


for _ in range(2):
    thread = threading.Thread(target=cycle)
    thread.start()
    thread.join()
kept = resident_share()
deadline = time.monotonic() + float(sys.argv[1])
while resident_share() > 0.05 and time.monotonic() < deadline:
    time.sleep(0.1)
print("result", json.dumps({"faults": faults[1] / faults[0], "kept": kept, "later": resident_share()}))
