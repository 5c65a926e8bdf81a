"""`grug report`."""

import json
from collections.abc import Sequence
from typing import Any

from grug.cli import pages, run_dirs
from grug.config.units import Duration
from grug.errors import EXIT_FINISHED
from grug.report.cadence import DEFAULT_FAILURE_EVERY
from grug.report.history import read_history
from grug.report.html.run import run_article
from grug.report.summary import read_report, report_lines
from grug.rundir.directory import RunDirectory
from grug.soak.presentation import soak_article, soak_lines
from grug.soak.results import read_result

USAGE = """\
usage: grug report RUN_DIR... [--json] [--html FILE] [--failure-every DURATION]

Show each run's steps and saves, where its wall time went, the effect of each `grug set`, and a cadence to save at.
RUN_DIR may also be the folder of a soak.

  --json                     print it as JSON: for several runs, a list
  --html FILE                write one self-contained page, with charts
  --failure-every DURATION   the mean time between failures that the cadence assumes; 24h by default"""


def main(argv: Sequence[str]) -> int:
    kinds = {"--json": None, "--html": str, "--failure-every": _interval}
    urls, flags = run_dirs.split(argv, USAGE, kinds, several=True)
    file = pages.writable(flags.get("--html"))
    results: list[dict[str, Any]] = []
    texts, articles = [], []
    for url in urls:
        if (result := read_result(url)) is not None:
            texts.append(soak_lines(result))
            articles += [soak_article(result)] if file else []
        else:
            history = read_history(directory := RunDirectory.existing(url))
            result = read_report(directory, history, flags.get("--failure-every", DEFAULT_FAILURE_EVERY))
            texts.append(report_lines(result))
            articles += [run_article(directory, history, result)] if file else []
        results.append(result)
    if file:
        pages.write(file, ", ".join(str(result["name"]) for result in results), articles)
    if "--json" in flags:
        print(json.dumps(results if len(results) > 1 else results[0]))
    elif not file:
        print("\n\n".join("\n".join(lines) for lines in texts))
    return EXIT_FINISHED


def _interval(text: str) -> Duration:
    if not (seconds := Duration.parse(text)):
        raise ValueError("must be above 0")
    return seconds
