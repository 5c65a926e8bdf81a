"""With this folder on PYTHONPATH, importing Ray fails as if it were not installed."""

import sys

sys.modules["ray"] = None
