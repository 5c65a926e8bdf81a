"""`grug report`: the history of runs, soaks and drills, as text, JSON or a page."""

from typing import Any

from grug.cli import html_file
from grug.cli.arguments import Arguments
from grug.cli.printing import show, show_json
from grug.drill.presentation import drill_article, drill_lines
from grug.drill.results import read_drill
from grug.errors import EXIT_FINISHED
from grug.report.cadence import DEFAULT_FAILURE_EVERY
from grug.report.html.run import run_article
from grug.report.summary import read_history_and_report, report_lines
from grug.rundir.directory import RunDirectory
from grug.soak.presentation import soak_article, soak_lines
from grug.soak.results import read_result
from grug.storage import open_store


def report_command(arguments: Arguments) -> int:
    flags = arguments.flags
    file = html_file.checked_path(flags.get("--html"))
    results: list[dict[str, Any]] = []
    texts, articles = [], []
    for store in map(open_store, arguments.positionals):
        if (result := read_result(store)) is not None:
            texts.append(soak_lines(result))
            if file:
                articles.append(soak_article(result))
        elif (result := read_drill(store)) is not None:
            texts.append(drill_lines(result))
            if file:
                articles.append(drill_article(result))
        else:
            directory = RunDirectory.existing(store)
            history, result = read_history_and_report(directory, flags.get("--failure-every", DEFAULT_FAILURE_EVERY))
            texts.append(report_lines(result))
            if file:
                articles.append(run_article(directory, history, result))
        results.append(result)
    if file:
        html_file.write(file, ", ".join(str(result["name"]) for result in results), articles)
    if "--json" in flags:
        show_json(results if len(results) > 1 else results[0])
    elif not file:
        show("\n\n".join("\n".join(lines) for lines in texts))
    return EXIT_FINISHED
