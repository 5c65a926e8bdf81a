"""Threads for calls that may never return.

A `ThreadPoolExecutor` would not do: a stuck call takes one of its workers for good, and Python waits for it at exit.
"""

import os
import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 1.0

_Job = tuple[Callable[[], None], "threading.Lock"]
_idle: list["queue.SimpleQueue[_Job]"] = []
os.register_at_fork(after_in_child=_idle.clear)


def run_in_thread(work: Callable[[], None]) -> threading.Lock:
    """Begin `work`, which must not raise, and return a lock that is released when it has ended.

    An idle thread is used if there is one, because starting one is a large part of what a small request costs.
    """
    running = threading.Lock()
    running.acquire()
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name="grug-request", daemon=True).start()
    jobs.put((work, running))
    return running


def _serve(jobs: "queue.SimpleQueue[_Job]") -> None:
    work, running = jobs.get()
    while True:
        work()
        del work  # It may refer to a checkpoint's buffers.
        _idle.append(jobs)
        running.release()
        try:
            work, running = jobs.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            try:
                _idle.remove(jobs)
                return
            except ValueError:  # A caller has just taken this thread.
                work, running = jobs.get()
