"""Creates the given file, to show that it ran."""

import sys
from pathlib import Path

Path(sys.argv[1]).touch()
