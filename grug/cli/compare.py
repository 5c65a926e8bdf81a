"""`grug compare`: each later run against the first, as text, JSON or a page."""

from grug.cli import html_file
from grug.cli.arguments import Arguments
from grug.cli.printing import show, show_json
from grug.errors import EXIT_FINISHED
from grug.report.compare.comparison import compare
from grug.report.compare.page import comparison_article, page_title
from grug.report.compare.runs import read_runs
from grug.report.compare.text import comparison_lines


def compare_command(arguments: Arguments) -> int:
    file = html_file.checked_path(arguments.flags.get("--html"))
    runs = read_runs(arguments.positionals)
    result = compare(runs)
    if file:
        html_file.write(file, page_title(runs), [comparison_article(runs, result)])
    if "--json" in arguments.flags:
        show_json(result)
    elif not file:
        show("\n".join(comparison_lines(runs, result)))
    return EXIT_FINISHED
