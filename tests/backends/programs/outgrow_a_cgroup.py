"""Rank 1 joins the given cgroup and fills 256 MiB. The other ranks wait to be killed."""

import os
import signal
import sys
from pathlib import Path

if os.environ["GRUG_RANK"] == "1":
    Path(sys.argv[1], "cgroup.procs").write_text(str(os.getpid()))
    filled = b"x" * (256 * 2**20)
    sys.exit("the limit did not hold")
while True:
    signal.pause()
