"""What a killed worker costs, beside an earlier release, and what a snapshot costs, beside a plain copy and a disk.

python benchmarks/recovery [PART...] [--released DIR] [--repeats N] [--chart FILE]
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from chart import chart
from measure import interleaved, judge, spread
from trials import built_in_trial, loop_trial, snapshot_trial

Figures = dict[str, float]


def medians(cases: Mapping[str, Callable[[], Figures]], repeats: int) -> dict[str, Figures]:
    results = interleaved(cases, repeats)
    for case, runs in results.items():
        print(case, *(f"{name} {spread([run[name] for run in runs])}" for name in runs[0]), sep="; ", flush=True)
    return {
        case: {name: statistics.median(run[name] for run in runs) for name in runs[0]} for case, runs in results.items()
    }


def built_in(options: argparse.Namespace) -> None:
    # Each repeat has its kill at another distance from the save and from the snapshot before it.
    phases = {case: iter(range(options.repeats)) for case in ("grug", "before")}

    def trial(case: str, checkout: Path | None) -> Figures:
        return built_in_trial(checkout, (next(phases[case]) + 0.5) / options.repeats)

    cases = {"grug": partial(trial, "grug", None), "before": partial(trial, "before", options.released)}
    found = medians(cases, options.repeats)
    judge("from a kill to the next step", found["grug"]["restart"] / found["before"]["restart"], 0.2)
    judge("the share of the time that is lost", 1 - found["grug"]["goodput"], 0.15)
    if options.chart:
        titles = {"restart": "From a kill to the next step, s", "lost": "Time lost to a kill, s", "goodput": "Goodput"}
        labels = {"grug": "grug", "before": "Cold restart"}
        panels = {title: {labels[case]: found[case][name] for case in found} for name, title in titles.items()}
        options.chart.write_text(chart(panels))


def loop(options: argparse.Namespace) -> None:
    found = medians(
        {"grug": partial(loop_trial, None), "before": partial(loop_trial, options.released)}, options.repeats
    )
    judge("from a kill to the next step", found["grug"]["restart"] / found["before"]["restart"], 0.35)


def snapshots(options: argparse.Namespace) -> None:
    found = medians({"512 MiB": snapshot_trial}, options.repeats)["512 MiB"]
    judge("the wait for a snapshot over a plain copy", found["snapshot_ms"] / found["copy_ms"], 1.2)
    judge("a restore from memory over one from a cold disk", found["memory_ms"] / found["disk_ms"], 0.3)


def main() -> None:
    parts = {part.__name__: part for part in (built_in, loop, snapshots)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--released", type=lambda text: Path(text).resolve(), help="a checkout of an earlier release")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="write the built-in trainer's medians to this SVG file")
    options = parser.parse_args()
    names = options.parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {min(unknown)}. Use {', '.join(parts)}")
    if names != ["snapshots"] and not (options.released and (options.released / "grug").is_dir()):
        parser.error("give --released a checkout to compare with, as `git worktree add DIR bbf61dc` makes")
    for name in names:
        print(f"\n{name}", flush=True)
        parts[name](options)


if __name__ == "__main__":
    main()
