"""Reads a stored config as a worker does whose own script imports nothing of the recipe's."""

import json
import sys

from grug.worker.config import worker_config

print(worker_config(json.load(sys.stdin)).optimizer.schedule)
