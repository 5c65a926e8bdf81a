"""`grug doctor`: whether the nodes and the storage are ready for a run."""

from grug.cli.arguments import Arguments, names_config, resolve
from grug.cli.printing import show, show_json
from grug.config.loading import load_layers
from grug.config.schema import LaunchConfig
from grug.doctor.findings import render
from grug.doctor.process import examine
from grug.errors import EXIT_FINISHED, EXIT_NOT_LAUNCHED


def doctor_command(arguments: Arguments) -> int:
    if names_config(arguments):
        resolved = resolve(arguments)
    else:
        resolved = load_layers([LaunchConfig()], arguments.overrides, command=arguments.worker_command)
    report = examine(resolved)
    if "--json" in arguments.flags:
        show_json(report)
    else:
        show(render(report))
    return EXIT_FINISHED if report["ok"] else EXIT_NOT_LAUNCHED
