"""`observe.py FILE [worker]` writes what becomes of its children and its signals. With `worker`, from inside a step."""

import atexit
import concurrent.futures
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

METHODS = ("fork", "spawn", "forkserver")
PATIENCE = 60


def idle(ready=None):
    if ready is not None:
        ready.set()
    while True:
        time.sleep(0.02)


def idle_with_handler(ready):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
    idle(ready)


def fail():
    sys.stderr = sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    raise MemoryError


def exit_code(child):
    child.join(PATIENCE)
    code = child.exitcode
    child.kill()
    return code


def terminated(context, target=idle, wait=True):
    ready = context.Event()
    child = context.Process(target=target, args=(ready,))
    child.start()
    if wait:
        ready.wait()
    child.terminate()
    return exit_code(child)


def ended(context, target, *args):
    child = context.Process(target=target, args=args)
    child.start()
    return exit_code(child)


def own_state():
    handlers = [str(signal.getsignal(number)) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)]
    return handlers, sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])), gc.isenabled()


def children_of(method):
    context = multiprocessing.get_context(method)
    seen = {
        "terminated": terminated(context),
        "terminated as it starts": terminated(context, wait=False),
        "terminated, with a handler": terminated(context, idle_with_handler),
        "exits": ended(context, sys.exit, 3),
        "raises": ended(context, fail),
    }
    if seen["terminated"] is None:
        return seen
    with context.Pool(1) as pool:
        seen["in a pool"] = pool.apply(own_state)
        # Leaving the block terminates a process that is busy.
        pool.apply_async(idle)
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        seen["in an executor"] = executor.submit(own_state).result()
        seen["breaks an executor"] = type(executor.submit(os._exit, 1).exception()).__name__
    return seen


def subprocesses():
    def output(*command, **options):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
            return process.wait(), process.stdout.read()

    with subprocess.Popen(["sleep", "1000"]) as sleeper:
        sleeper.terminate()
    # An orphan with a handler, and with an allocator that is not the plan's.
    script = (
        "import os, signal; signal.signal(15, lambda *_: print('handled')); os.kill(os.getpid(), 15); print('done')"
    )
    orphan = '(while [ -e /proc/$$ ]; do sleep 0.02; done; exec env -u LD_PRELOAD "$0" -c "$1") &'
    masks = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    return {
        "terminated": sleeper.returncode,
        "masks": output(*masks),
        "masks after preexec_fn": output(*masks, preexec_fn=os.getpid),
        "descriptors": output("ls", "/proc/self/fd", close_fds=False),
        "orphan": output("sh", "-c", orphan, sys.executable, script),
    }


def own_handler():
    """It chains to the one that it replaced, as libraries do, and a forked child inherits it."""

    def handler(number, frame):
        if callable(replaced):
            replaced(number, frame)
        else:
            signal.signal(number, replaced)
            signal.raise_signal(number)

    replaced = signal.signal(signal.SIGTERM, handler)
    return {
        "is looked up": signal.getsignal(signal.SIGTERM) is handler,
        "child": terminated(multiprocessing.get_context("fork")),
        "is given back": signal.signal(signal.SIGTERM, replaced) is handler,
    }


def raw_fork(ending):
    """The child leaves through every frame of its parent's, and runs its own exit handler."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        atexit.register(os.write, writing, b"its exit handler ran")
        raise ending
    os.close(writing)
    with open(reading) as pipe:
        return pipe.read(), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def observe(file):
    seen = {"subprocesses": subprocesses(), "own handler": own_handler()}
    seen |= {method: children_of(method) for method in METHODS}
    seen["os.fork"] = [raw_fork(SystemExit(4)), raw_fork(MemoryError())]
    Path(file).write_text(json.dumps(seen))


def observe_in_a_step(file):
    import grug

    with grug.Worker.start() as worker:
        for step in worker.steps():
            if step == 1:
                observe(file)
            worker.finish_step(None)


if __name__ == "__main__":
    (observe_in_a_step if sys.argv[2:] else observe)(sys.argv[1])
