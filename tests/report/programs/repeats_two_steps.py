"""A trainer whose first attempt fails after step 4, and whose second begins again at step 3."""

import sys
from pathlib import Path

again = Path("once").exists()
Path("once").touch()
for step in range(3, 7) if again else range(1, 5):
    print("step", step, "loss", step + (0.5 if again else 0.0))
sys.exit(0 if again else 1)
