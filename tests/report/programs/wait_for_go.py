"""Ends once the file `go` exists."""

import time
from pathlib import Path

while not Path("go").exists():
    time.sleep(0.02)
