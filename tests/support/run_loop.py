"""The workers' command for support/loop.py: `run_loop.py [FILE SCENARIO [ARG ...]]`."""

import runpy
import sys
from pathlib import Path


def main(file=None, name=None, *args):
    # Not through PYTHONPATH, which is part of what the tests observe.
    sys.path.append(str(Path(__file__).parents[1]))
    # Before the scenario's own imports, so that JAX is imported with the collector off.
    from support.loop import Loop

    scenario = runpy.run_path(file)[name] if file else Loop
    scenario(*args).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
