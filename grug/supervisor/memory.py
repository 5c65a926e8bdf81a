"""Samples the host memory of a worker, and recognises a kill by the kernel's OOM killer."""

import signal
import threading
from collections import deque
from collections.abc import Callable

from grug.hostmem import process
from grug.protocol import Usage

_SAMPLE_SECONDS = 1.0
# A process with hundreds of gigabytes can take this many samples to die after the kernel has killed it.
_OOM_KILL_SAMPLES = 60


class MemorySampler:
    """Reports the memory of the processes that `pids` gives, once a second from `start` to `stop`."""

    def __init__(self, pids: Callable[[], set[int]], report: Callable[[Usage], None]) -> None:
        self._pids = pids
        self._report = report
        self._stopped = threading.Event()
        self._peak_rss_bytes = 0
        self._faults_at_first_step: int | None = None
        # Only recent counts are kept: a kill long ago was of some other process, and does not explain this exit.
        self._oom_kill_counts = deque([process.kernel_kills()], maxlen=_OOM_KILL_SAMPLES)

    def start(self) -> None:
        threading.Thread(target=self._keep_sampling, name="grug-memory", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def sample(self) -> None:
        memory = process.measure(self._pids())
        if memory.rss_bytes:
            self._peak_rss_bytes = max(self._peak_rss_bytes, memory.peak_rss_bytes)
            training_faults = max(memory.page_faults - (self._faults_at_first_step or memory.page_faults), 0)
            self._report(Usage(memory.rss_bytes, self._peak_rss_bytes, memory.page_faults, training_faults))

    def note_step(self) -> None:
        """A step has ended. Page faults count as those of training from the end of the first."""
        if self._faults_at_first_step is None:
            self._faults_at_first_step = process.measure(self._pids()).page_faults

    def was_oom_killed(self, returncode: int | None) -> bool:
        """Whether the worker, or a process behind its shell, died of SIGKILL just as the OOM killer acted."""
        killed = returncode in (-signal.SIGKILL, 128 + signal.SIGKILL)
        return killed and process.kernel_kills() > self._oom_kill_counts[0]

    def _keep_sampling(self) -> None:
        while True:
            self.sample()
            self._oom_kill_counts.append(process.kernel_kills())
            if self._stopped.wait(_SAMPLE_SECONDS):
                return
