"""`grug compare` on made-up runs of 704 ranks and a million steps, beside `grug report`, which only reads them."""

import argparse
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from measure import GRUG, cost_of, interleaved, median_cost

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.made_up_run import MadeUpRun, falling_loss

ATTEMPTS, FORK_STEPS = 10, 200


def metrics(step: int) -> dict[str, float]:
    noise = {name: random.random() for name in ("dropped", "grad_norm", "imbalance")}
    return {"loss": falling_loss(step)["loss"] + random.random() / 100, "tokens": 46_137_344, **noise}


def long_run(path: Path, steps: int) -> MadeUpRun:
    run = MadeUpRun(path).launch(preset="hero")
    for attempt in range(1, ATTEMPTS + 1):
        run.train(steps * attempt // ATTEMPTS, metrics, seconds=lambda step: random.gauss(17, 0.2))
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, at = Path(name), options.steps - 2 * FORK_STEPS
        hero, other = (long_run(folder / each, options.steps) for each in ("hero", "other"))
        fork = MadeUpRun(folder / "fork", parent=hero, at=at).launch(preset="hero").train(at + FORK_STEPS, metrics)
        for title, run in ((f"a fork of {FORK_STEPS} steps", fork), ("two whole runs", other)):
            page = folder / "page.html"
            commands = {
                "report": [*GRUG, "report", hero.url, run.url],
                "compare": [*GRUG, "compare", hero.url, run.url, "--json", "--html", str(page)],
            }
            runs = interleaved({key: partial(cost_of, command) for key, command in commands.items()}, options.repeats)
            report, compare = map(median_cost, runs.values())
            print(f"{title}: {compare.seconds:.1f} s, {compare.peak_mib:.0f} MiB, page {page.stat().st_size >> 10} KiB")
            time, memory = compare.seconds / report.seconds, compare.peak_mib / report.peak_mib
            print(f"  over grug report: {time:.2f}x the time, {memory:.2f}x the memory", flush=True)


if __name__ == "__main__":
    main()
