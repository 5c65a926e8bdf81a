"""A scenario for test_live_run.py."""

import time

from support.loop import Loop


class PacedParent(Loop):
    """The run named `parent` steps slowly, so that it saves all the time and is far from its end."""

    def after_step(self):
        if self.worker.config.run.name == "parent":
            time.sleep(0.1)
