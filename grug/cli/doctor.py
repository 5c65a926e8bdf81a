"""`grug doctor`: whether the nodes and the storage are ready for a run."""

import json
from collections.abc import Sequence

from grug.cli.arguments import RECIPE, parse, resolve
from grug.config.loading import load_layers
from grug.config.schema import LaunchConfig
from grug.doctor.findings import render
from grug.doctor.process import examine
from grug.errors import EXIT_FINISHED, EXIT_NOT_LAUNCHED

USAGE = """\
usage: grug doctor [CONFIG] [OVERRIDE...] [--json] [-- COMMAND...]

Check versions, the allocator, devices, memory, the coordinator's port and storage on every node, and estimate the
time of a save. It is safe beside a live run. Exits 3 if a check fails.

  CONFIG      a preset's name, a path or a URL. Without one, or without cluster.address, this machine is checked
  OVERRIDE    --a.b=v, --a.b v or a.b=v
  --json      print the findings as one JSON document
  COMMAND     what each worker would run instead of the built-in trainer. It is not started
"""


def main(argv: Sequence[str]) -> int:
    arguments = parse(argv, flags={"--json": False})
    if arguments.positionals or RECIPE.get():
        resolved = resolve(arguments)
    else:
        resolved = load_layers([LaunchConfig()], arguments.overrides, command=arguments.command)
    report = examine(resolved)
    print(json.dumps(report) if "--json" in arguments.flags else render(report))
    return EXIT_FINISHED if report["ok"] else EXIT_NOT_LAUNCHED
