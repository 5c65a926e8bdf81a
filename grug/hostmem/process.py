"""The memory of running processes, and of their node."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Memory:
    """One sample of the memory of a process, or of several together."""

    rss_bytes: int = 0
    peak_rss_bytes: int = 0
    page_faults: int = 0


def measure(pids: Iterable[int]) -> Memory:
    """The sum over those of `pids` that still run. The peak is that sum, or any one's own peak if that is higher."""
    each = [_measure_one(pid) for pid in pids]
    rss = sum(memory.rss_bytes for memory in each)
    return Memory(
        rss, max([rss, *(memory.peak_rss_bytes for memory in each)]), sum(memory.page_faults for memory in each)
    )


def _measure_one(pid: int) -> Memory:
    try:
        if not psutil.LINUX:
            return Memory(psutil.Process(pid).memory_info().rss)
        sizes = dict(re.findall(rb"(VmRSS|VmHWM):\s+(\d+)", Path(f"/proc/{pid}/status").read_bytes()))
        counters = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        minor_faults, major_faults = int(counters[7]), int(counters[9])
        return Memory(int(sizes[b"VmRSS"]) * 1024, int(sizes[b"VmHWM"]) * 1024, minor_faults + major_faults)
    except (OSError, KeyError, IndexError, psutil.Error):
        return Memory()


def node_memory() -> int:
    """The machine's memory, or the tightest limit of this process's cgroups if that is less."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                file = "memory.limit_in_bytes" if controllers else "memory.max"
                for folder in (Path(group), *Path(group).parents):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int(Path(f"/sys/fs/cgroup/{controllers}/{folder}/{file}").read_text()))
    return min(limits)


def kernel_kills() -> int:
    """How many processes the kernel has killed for memory since boot, in any cgroup."""
    try:
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    except (OSError, IndexError):
        return 0
