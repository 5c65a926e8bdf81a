"""The verdict comes from what ended a process, and not from what it printed and outlived."""

import pytest
from support.controller import Driver

from grug import protocol
from grug.controller import effects

OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes."
RESET = "ConnectionResetError: [Errno 104] Connection reset by peer"
NATIVE = "{}0102 03:04:05.678901     123 {}.cc:45] {}"


def traceback(exception):
    return f'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    step()\n{exception}'


# One for each pattern that a failure's message is read with, in each form that a program logs it in.
OUTLIVED = [
    NATIVE.format("W", "bfc_allocator", "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB"),
    "Allocator ran out of memory trying to allocate 2GiB. The caller indicates that this is not a failure",
    "2026-01-02 03:04:05.678: E xla/cuda_driver.cc:45] failed to allocate 9GiB from device: CUDA_ERROR_OUT_OF_MEMORY",
    "node:12:34 [0] include/alloc.h:45 NCCL WARN Cuda failure 'out of memory'",
    "loader.py:12: RuntimeWarning: Cannot allocate memory for the cache\n  warnings.warn(text)",
    "2026-01-02 03:04:05,678 - loader - WARNING - MemoryError in the cache",
    f"Exception ignored in: <function Cache.__del__>\n{traceback('MemoryError')}",
    f"{traceback(f'JaxRuntimeError: {OUT_OF_MEMORY}')}\nINFO:train:halved the batch",
    NATIVE.format("W", "client", "the coordination service is slow"),
    "INFO:jax._src.xla_bridge:Unable to initialize backend 'tpu': Device or resource busy",
    "S3 said SlowDown, retrying",
]


def exit_with(code, output, uncaught=None):
    """The failure, and the gang, after the one rank of a command has printed `output` and ended."""
    gang = Driver(ranks=1, command=("train",))
    gang.tell(0, protocol.Exited(code, output.splitlines()[-30:], uncaught=uncaught))
    gang.wait(1)
    return gang.failure(), gang


@pytest.mark.parametrize("outlived", OUTLIVED)
@pytest.mark.parametrize(
    ("code", "ending", "message"),
    [
        (1, traceback(RESET), f"exited with code 1: {RESET}"),
        (2, "train: no such shard", "exited with code 2: train: no such shard"),
        (3, "", "exited with code 3"),
        (-6, "", "killed by SIGABRT"),
        (137, "Killed", "exited with code 137"),
    ],
)
def test_what_a_process_outlived_is_no_part_of_its_failure(outlived, code, ending, message):
    failure, gang = exit_with(code, f"{outlived}\n{ending}")
    assert (failure["message"], failure["memory"]) == (message, None)
    assert len(gang.of(effects.OpenAttempt)) == 2


@pytest.mark.parametrize(
    "output",
    [
        f"{traceback('MemoryError')}\nDuring handling of the above exception, another exception occurred:\n"
        + traceback(RESET),
        f"Process Loader-1:\n{traceback('MemoryError')}\n{traceback(RESET)}",
        f"{traceback(RESET)}\n{NATIVE.format('E', 'client', OUT_OF_MEMORY)}",
        f"{traceback(RESET)}\nException ignored in atexit callback: <function flush>\n{traceback('MemoryError')}",
    ],
)
def test_of_several_errors_the_one_that_ended_it_counts(output):
    assert exit_with(1, output)[0]["message"] == f"exited with code 1: {RESET}"


DEVICE_ERROR = traceback(f"jax.errors.JaxRuntimeError: {OUT_OF_MEMORY}")
BUFFERS = "\nBufferAssignment OOM Debugging.\nBufferAssignment stats:\n     parameter allocation: 1GiB\nPeak buffers:"
JAXS_REMARK = "\n--------------------\nFor simplicity, JAX has removed its internal frames from the traceback."
LEAK = "\nresource_tracker.py:254: UserWarning: resource_tracker: 1 leaked semaphore objects\n  warnings.warn("
STACK = "\n*** Check failure stack trace: ***\n    @     0x7f0  (unknown)\nFatal Python error: Aborted\nThread 0x7f:"


@pytest.mark.parametrize(
    ("code", "output", "memory"),
    [
        (1, DEVICE_ERROR, "device"),
        (1, DEVICE_ERROR + BUFFERS + "\n\tBuffer 1:" * 20, "device"),
        (1, DEVICE_ERROR + JAXS_REMARK + LEAK, "device"),
        (1, DEVICE_ERROR.replace("    step()\n", '    step()\n  File "step.py", line 1, in f\n' * 40), "device"),
        (1, DEVICE_ERROR + "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.", "device"),
        (1, f"{DEVICE_ERROR}\n{traceback('subprocess.CalledProcessError: Command returned 1.')}", "device"),
        (
            1,
            f"{DEVICE_ERROR}\nThe above exception was the direct cause of the following exception:\n"
            + traceback("RuntimeError: step 3 failed"),
            "device",
        ),
        (1, NATIVE.format("E", "pjrt_client", f"Execution of replica 0 failed: {OUT_OF_MEMORY}"), "device"),
        (1, f"{OUTLIVED[-3]}\n{traceback('MemoryError')}", "host"),
        (2, "sort: Cannot allocate memory", "host"),
        (-6, NATIVE.format("F", "statusor", OUT_OF_MEMORY) + STACK, "device"),
        (134, "terminate called after throwing an instance of 'std::bad_alloc'\nAborted (core dumped)", "host"),
    ],
)
def test_running_out_of_memory_is_recognised_whatever_follows_it(code, output, memory):
    failure, gang = exit_with(code, output)
    assert (failure["kind"], failure["memory"]) == ("oom", memory)
    assert len(gang.of(effects.OpenAttempt)) == 1


def test_a_rank_that_only_warned_of_a_peer_is_blamed_before_one_that_lost_it():
    gang = Driver(command=("train",))
    lost = NATIVE.format("F", "client", "Terminating process because the JAX distributed service detected fatal errors")
    gang.tell(0, protocol.Exited(-6, (lost + STACK).splitlines()))
    gang.tell(1, protocol.Exited(1, f"{OUTLIVED[-3]}\n{traceback(RESET)}".splitlines()))
    gang.wait(1)
    assert gang.failure()["rank"] == 1
