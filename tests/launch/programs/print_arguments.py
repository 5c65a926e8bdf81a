"""Stands in for a trainer, and prints its arguments as JSON."""

import json
import sys

print(json.dumps(sys.argv[1:]))
