"""Starting processes so that none outlives its owner, and talking to them."""

from pathlib import Path

# On every worker's PYTHONPATH. Its modules use only the standard library, since that Python may have no grug.
SITE_FOLDER = Path(__file__).with_name("site")
