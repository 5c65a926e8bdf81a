"""`grug drill`: rehearses faults, and shows what they cost."""

from grug.cli import html_file
from grug.cli.arguments import Arguments, resolve
from grug.cli.printing import show, show_json
from grug.drill.presentation import drill_article, drill_lines
from grug.drill.results import has_passed
from grug.drill.runs import drill
from grug.errors import EXIT_FAILED, EXIT_FINISHED

_DEFAULT_FAULTS = 6


def drill_command(arguments: Arguments) -> int:
    flags = arguments.flags
    file = html_file.checked_path(flags.get("--html"))
    result = drill(resolve(arguments), flags.get("--faults", _DEFAULT_FAULTS), flags.get("--seed", 0))
    if "--json" in flags:
        show_json(result)
    else:
        show("\n".join(drill_lines(result)))
    if file:
        html_file.write(file, f"Drill of {result['name']}", [drill_article(result)])
    return EXIT_FINISHED if has_passed(result) else EXIT_FAILED
