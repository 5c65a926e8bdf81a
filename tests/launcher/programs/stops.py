"""Scenarios for test_stops.py."""

import time

from support.loop import Loop, forever


class Slow(Loop):
    """Paced so that the run is far from its end when it is stopped."""

    def before_step(self):
        time.sleep(0.01)

    def on_end(self):
        print("went on")


class StuckInStep2(Loop):
    def before_step(self):
        if self.step == 2:
            forever()
