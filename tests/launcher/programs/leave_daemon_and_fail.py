"""Every rank leaves a daemon behind. Rank 1 then fails, and rank 0 stays."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

# A daemon in a session of its own, whose parent is gone.
subprocess.run(["sh", "-c", "setsid sleep 1000 >/dev/null 2>&1 &"])
print("up")
if os.environ["GRUG_RANK"] == "0":
    Path("up").touch()
    while True:
        signal.pause()
while not os.path.exists("up"):
    time.sleep(0.05)
print("giving up")
sys.exit(7)
