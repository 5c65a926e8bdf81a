"""A JAX program without grug.Worker whose compile never ends. It prints a line each time its stacks are dumped."""

import os
import time
from pathlib import Path

import jax

# Every dump that the supervisor asks for is appended to this file.
DUMPS = Path(os.environ["GRUG_SUPERVISOR"]).with_name("stacks")


def trace_forever():
    # The step deadline begins with this line, so it cannot fire before the compile.
    print("step 1 loss=1")
    reported = 0
    while True:
        if DUMPS.read_text().count("in trace_forever") > reported:
            reported += 1
            print("my stacks were read")
        time.sleep(0.05)


jax.jit(trace_forever)()
