"""Runs a script as it is, except that the last rank is killed after one step of the first attempt."""

import os
import runpy
import signal
import sys

import grug

script, fatal_step = sys.argv[1], int(sys.argv[2])
steps = grug.Worker.steps


def steps_until_killed(worker):
    for step in steps(worker):
        yield step
        if step == fatal_step and worker.rank == worker.world_size - 1 and not os.path.exists("killed"):
            worker.wait_for_save()
            open("killed", "x").close()
            os.kill(os.getpid(), signal.SIGKILL)


grug.Worker.steps = steps_until_killed
runpy.run_path(script, run_name="__main__")
