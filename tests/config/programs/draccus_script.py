"""A recipe whose workers print what they were given."""

import os
import sys

from support.draccus_recipe import Recipe

import grug

if "GRUG_RANK" in os.environ:
    with grug.Worker.start() as worker:
        state = worker.restore_or_init(lambda: {"zero": 0})
        things = worker.config.things
        print("given", worker.config.optimizer, things.precision, repr(things.cache), things.version.parts)
        for _ in worker.steps():
            worker.finish_step(state)
else:
    grug.main(Recipe(run=grug.RunConfig(command=(sys.executable, __file__))))
