"""grug's saves beside Levanter's, Orbax's and a plain write, and its expert layer beside Levanter's.

python benchmarks/saves [PART...] [--repeats N] [--chart FILE]
"""

import argparse
import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from cases import HERE, ON_FOUR_DEVICES, ROOT, call, levanter_python, run_case
from chart import chart
from measure import GRUG, interleaved, judge, spread

Results = dict[str, list[dict[str, float]]]

STATE_MIB, DECAY_SECONDS = 512, 10
COLUMNS = {
    "quiet_seconds": "Without saves, s",
    "added_seconds": "Added by saves, s",
    "worst_step_seconds": "Worst step, s",
    "peak_mib": "Peak extra, MiB",
    "page_faults": "Page faults",
    "restore_seconds": "Restore, s",
}


def median(results: Results, case: str, figure: str) -> float:
    return statistics.median(each[figure] for each in results[case])


def show(results: Results) -> None:
    print(f"| | {' | '.join(COLUMNS.values())} |\n|{'---|' * (len(COLUMNS) + 1)}")
    for case, runs in results.items():
        cells = [spread([each[figure] for each in runs]) if figure in runs[0] else "" for figure in COLUMNS]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


def peers(options: argparse.Namespace) -> None:
    cases = {
        "grug": partial(run_case, "grug", restore=True),
        "Levanter": partial(run_case, "levanter", restore=True),
        "Orbax": partial(run_case, "orbax"),
        "Plain write": partial(run_case, "plain"),
    }
    show(results := interleaved(cases, options.repeats))
    for figure, peer, target in [
        *(("added_seconds", "Levanter", 0.3), ("added_seconds", "Plain write", 1.25)),
        *(("worst_step_seconds", "Levanter", 0.1), ("worst_step_seconds", "Orbax", 0.5)),
        ("restore_seconds", "Levanter", 1),
    ]:
        judge(f"{figure} over {peer}'s", median(results, "grug", figure) / median(results, peer, figure), target)
    judge("peak over the state", median(results, "grug", "peak_mib") / STATE_MIB, 1.1)
    if options.chart:
        medians = {figure: {case: median(results, case, figure) for case in cases} for figure in list(COLUMNS)[1:4]}
        options.chart.write_text(chart({COLUMNS[figure]: values for figure, values in medians.items()}))


def policies(options: argparse.Namespace) -> None:
    overrides = {
        "The default": [],
        "`reuse_large=false`": ["allocator.reuse_large=false"],
        "`dirty_decay_ms=0`": ["allocator.dirty_decay_ms=0"],
        "`dirty_decay_ms=-1`": ["allocator.dirty_decay_ms=-1"],
    }
    cases = {name: partial(run_case, "grug", *words, saves=5) for name, words in overrides.items()}
    show(interleaved(cases, min(options.repeats, 3)))


def wrapped(options: argparse.Namespace) -> None:
    """Levanter's own writer, launched by grug."""
    overrides = {
        "`dirty_decay_ms=0`": "allocator.dirty_decay_ms=0",
        "`reuse_large=false`": "allocator.reuse_large=false",
        "The default": "allocator.reuse_large=true",
    }
    cases = {name: partial(run_case, "levanter", word, saves=5) for name, word in overrides.items()}
    show(interleaved(cases, min(options.repeats, 3)))


def memory(options: argparse.Namespace) -> None:
    long = run_case("grug", saves=50, linger=3 * DECAY_SECONDS)
    judge("kept three decay periods after 50 saves, over the state", long["kept_mib"] / STATE_MIB, 0.05)
    print(f"growth from the first ten saves to the last ten: {long['growth_mib']:.1f} MiB")
    limited = run_case("grug", "checkpoint.staging_per_process=128MiB")
    judge("peak over a staging limit of 128 MiB", limited["peak_mib"] / 128, 1.1)


def scaling(options: argparse.Namespace) -> None:
    cases = {f"{mib} MiB": partial(run_case, "grug", mib=mib, saves=2, restore=True) for mib in (200, 2048)}
    show(results := interleaved(cases, min(options.repeats, 3)))
    for figure in ("added_seconds", "worst_step_seconds", "peak_mib", "restore_seconds"):
        small, large = (median(results, case, figure) for case in cases)
        print(f"{figure} grows {large / small:.1f} times, and the state {2048 / 200:.1f} times")


def finish_step(options: argparse.Namespace) -> None:
    def slower_rank_ms() -> float:
        with tempfile.TemporaryDirectory() as folder:
            settings = [f"run.dir={folder}/run", "cluster.backend=local", "run.steps=99", "checkpoint.every_steps=null"]
            call([*GRUG, "run", "tiny", *settings, "--", sys.executable, HERE / "finish_step.py", folder])
            return 1000 * max(json.loads(path.read_text()) for path in Path(folder).glob("*.json"))

    milliseconds = [slower_rank_ms() for _ in range(options.repeats)]
    print(f"{spread(milliseconds)} ms")
    judge("finish_step over a step of 100 ms", statistics.median(milliseconds) / 100, 0.01)


def experts(options: argparse.Namespace) -> None:
    env = ON_FOUR_DEVICES | {"PYTHONPATH": str(ROOT)}
    seconds = json.loads(call([levanter_python(), HERE / "expert_layer.py", 3 * options.repeats], **env))
    print(", ".join(f"{name} {1000 * each:.0f} ms" for name, each in seconds.items()))
    ours, floor = seconds.pop("grug"), seconds.pop("matrix products")
    judge("expert layer over Levanter's fastest", ours / min(seconds.values()), 0.8)
    print(f"its matrix products alone: {floor / min(seconds.values()):.3f}")


def main() -> None:
    parts = {part.__name__: part for part in (peers, policies, wrapped, memory, scaling, finish_step, experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="write the peers' medians to this SVG file")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}. Use {', '.join(parts)}")
    for name in options.parts or parts:
        print(f"\n{name}", flush=True)
        parts[name](options)


if __name__ == "__main__":
    main()
