"""Writes its arguments and environment to `seen<rank>`, and prints a secret."""

import json
import os
import sys
from pathlib import Path

Path(f"seen{os.environ['GRUG_RANK']}").write_text(json.dumps([sys.argv[1:], dict(os.environ)]))
print("the key is", os.environ["WANDB_API_KEY"])
