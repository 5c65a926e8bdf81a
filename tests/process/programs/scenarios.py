"""Scenarios for the tests of this folder."""

import atexit
import concurrent.futures
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from multiprocessing import shared_memory
from pathlib import Path

from support.loop import Loop, forever, once, until

FORK = multiprocessing.get_context("fork")


class ForkedLoader(Loop):
    """Runs for ever, and can do without its loader."""

    def on_start(self):
        self.loader = FORK.Process(target=forever)
        self.loader.start()
        atexit.register(self.say_goodbye)

    def before_step(self):
        time.sleep(0.01)

    def say_goodbye(self):
        self.loader.join()
        print("the loader ended with", self.loader.exitcode)


class PoolThatBreaks(Loop):
    """In the first attempt, the whole group is sent SIGTERM while a step waits for its batch."""

    def before_step(self):
        if self.step == 3 and once("preempted"):
            with concurrent.futures.ProcessPoolExecutor(1, FORK) as pool:
                pool.submit(os.killpg, 0, signal.SIGTERM).result()


class OwnHandler(Loop):
    def train(self):
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"my own handler\n"))
        super().train()

    def before_step(self):
        time.sleep(0.01)


class RaiseWithExitHandler(Loop):
    """Rank 1 raises just after a save has begun. With an argument, its exit handler never returns."""

    def on_start(self):
        self.pool = concurrent.futures.ProcessPoolExecutor(1, FORK)
        self.pool.submit(int).result()
        atexit.register(forever if self.args else self.flush)

    def flush(self):
        # Long enough to lose a race with the launcher's kill.
        time.sleep(0.5)
        Path(f"flushed{self.rank}").touch()

    def before_step(self):
        if (self.rank, self.step) == (self.worker.world_size - 1, 3):
            raise ValueError("boom")


class InForkedChild(Loop):
    """The parent has imported JAX, and only waits. Rank 1 has work left when rank 0 is done."""

    def train(self):
        child = FORK.Process(target=super().train)
        child.start()
        child.join()
        sys.exit(child.exitcode)

    def on_start(self):
        print("pid", self.rank, os.getpid())

    def on_teardown(self):
        if self.rank == 0:
            Path("done").touch()
        else:
            until("done")
            time.sleep(1)


class SecondWorker(Loop):
    def on_start(self):
        for misuse in (type(self.worker).start, lambda: self.worker.finish_step(None)):
            child = FORK.Process(target=misuse)
            child.start()
            child.join()


class DefaultSocketTimeout(Loop):
    def train(self):
        socket.setdefaulttimeout(0.05)
        super().train()

    def before_step(self):
        time.sleep(0.2)


class KilledWithSharedMemory(Loop):
    def before_step(self):
        self.batch = shared_memory.SharedMemory(create=True, size=1024)
        FORK.Process(target=forever).start()
        Path("segment").write_text(self.batch.name)
        os.kill(os.getpid(), signal.SIGKILL)


class SetsItsOwnProxy(Loop):
    """The arguments are NAME=VALUE."""

    def train(self):
        os.environ.update(word.split("=", 1) for word in self.args)
        super().train()

    def on_start(self):
        print("downloaded:", urllib.request.urlopen(os.environ["DOWNLOAD"]).read().decode())
        print("a child's grpc_proxy:", subprocess.getoutput("echo ${grpc_proxy-unset}"))
