"""Scenarios that print whether the worker holds buffers for its next save."""

import threading
import weakref

from support.loop import Loop

from grug.checkpoint.arrays import staging
from grug.worker.saving import Saver


class WatchBuffers(Loop):
    def on_start(self):
        self.buffers, allocate = [], staging.staging_buffer

        def watched(nbytes):
            buffer = allocate(nbytes)
            self.buffers.append(weakref.ref(buffer.base))
            return buffer

        staging.staging_buffer = watched

    def show(self):
        for thread in threading.enumerate():
            if thread.name == "grug-buffer-pool":
                thread.join()
        print("step", self.step, "holds", any(buffer() is not None for buffer in self.buffers))


class BeforeASave(WatchBuffers):
    def after_step(self):
        if self.step in (2, 19):
            self.show()
        if self.step == 19:
            self.worker.wait_for_save()
            self.show()


class AfterASave(WatchBuffers):
    def on_start(self):
        super().on_start()
        save = Saver.save

        # worker.wait_for_save() would also give up the buffers that the test looks for.
        def save_and_wait(saver, *arguments, **options):
            save(saver, *arguments, **options)
            saver.wait_quietly()

        Saver.save = save_and_wait

    def after_step(self):
        if self.step == 21:
            self.show()
