"""What the benchmarks share."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

GRUG = (sys.executable, "-P", "-m", "grug")

Result = TypeVar("Result")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


def cost_of(command: Sequence[str]) -> Cost:
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} exited with {process.returncode}")
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def interleaved(cases: Mapping[str, Callable[[], Result]], repeats: int) -> dict[str, list[Result]]:
    """Run the cases in turn, so that a slow moment of the machine falls on all of them."""
    results: dict[str, list[Result]] = {name: [] for name in cases}
    for _ in range(repeats):
        for name, case in cases.items():
            results[name].append(case())
    return results


def median_cost(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def spread(values: list[float]) -> str:
    text = "{:,.0f}".format if max(values) >= 100 else "{:.2f}".format
    return f"{text(statistics.median(values))} ({text(min(values))} to {text(max(values))})"


def judge(figure: str, ratio: float, target: float) -> None:
    print(f"{figure}: {ratio:.3f}, target {target:g}: {'met' if ratio <= target else 'MISSED'}", flush=True)
