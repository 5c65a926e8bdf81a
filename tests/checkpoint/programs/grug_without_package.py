"""The `grug` command, as if the package in the first argument were not installed."""

import runpy
import sys

sys.modules[sys.argv.pop(1)] = None
runpy.run_module("grug", run_name="__main__")
