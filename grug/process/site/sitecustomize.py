"""Runs first in every Python process of a worker, whichever environment that Python belongs to.

This folder is on the worker's PYTHONPATH. Its modules use the standard library alone, and no syntax
newer than Python 3.8.
"""

import importlib.machinery
import importlib.util
import os
import sys

import _grug_agent


def _run_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if not os.path.exists(os.path.join(entry, "_grug_agent.py"))]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_grug_agent.start()
_run_hidden_sitecustomize()
