"""Imports the given module, and prints the name of every module that is then loaded."""

import importlib
import sys

importlib.import_module(sys.argv[1])
print(*sys.modules)
