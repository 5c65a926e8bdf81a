"""Forks children that use the store and exit, while a thread writes and reads without a single retry."""

import atexit
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from grug.storage import open_store

store = open_store(sys.argv[1])
began, ended = threading.Event(), threading.Event()
retried = []


def write_and_read():
    view = store.patient(60, retried.append)
    while not ended.is_set():
        data = os.urandom(1000)
        view.write("parent", data)
        began.set()
        assert view.read("parent") == data


pool = ThreadPoolExecutor(1)
writing = pool.submit(write_and_read)
began.wait()
statuses = []
for n in range(3):
    # This leaves a connection and a thread idle, neither of which the child may use.
    store.list("")
    if (pid := os.fork()) == 0:
        store.within(0).write(f"child-{n}", b"child")
        sys.exit(store.read(f"child-{n}") != b"child")
    statuses.append(os.waitpid(pid, 0)[1])
ended.set()
writing.result()
assert (statuses, retried) == ([0, 0, 0], []), (statuses, retried)
atexit.register(store.write, "at-exit", b"")
