"""Calls `grug.run()` with a SIGUSR1 handler of its own, and forks while the run is under way: `... RUN_DIR`."""

import multiprocessing
import os
import signal
import sys
import threading
import time

import grug


def sleep(ready):
    ready.set()
    while True:
        time.sleep(0.02)


def fork_a_child():
    while not os.path.exists("up"):
        time.sleep(0.02)
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    child = context.Process(target=sleep, args=(ready,))
    child.start()
    ready.wait()
    child.terminate()
    child.join()
    print("the child ended with", child.exitcode, flush=True)


signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"my own handler\n"))
threading.Thread(target=fork_a_child, daemon=True).start()
command = ["sh", "-c", "touch up; until [ -e done ]; do sleep 0.05; done"]
print(grug.run(grug.load("tiny", [f"run.dir={sys.argv[1]}", "cluster.backend=local"], command=command)).state)
