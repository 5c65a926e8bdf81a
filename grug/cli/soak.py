"""`grug soak`."""

import json
from collections.abc import Sequence

from grug.cli import arguments, pages
from grug.errors import EXIT_FAILED, EXIT_FINISHED, ConfigError
from grug.soak.policies import choose_policies
from grug.soak.presentation import soak_article, soak_lines
from grug.soak.trials import soak

USAGE = """\
usage: grug soak CONFIG [OVERRIDE...] [--repeats N] [--policy TEXT] [--only NAMES]
                 [--json] [--html FILE] [-- COMMAND...]

Run the config from step 0 under each allocator policy in turn, and recommend one. The trials go into a new folder
under run.dir, and touch nothing else there.

  --repeats N     how often each policy runs; 3 by default
  --policy TEXT   one of your own, as 'NAME: OVERRIDE...'. Give it as often as you like
  --only NAMES    with commas between: no-saves, system, purge-at-once, plain-10s, default, purge-off
  --json          print the result as one JSON document
  --html FILE     write it as one self-contained page"""

_FLAGS = {"--repeats": True, "--policy": True, "--only": True, "--json": False, "--html": True}


def main(argv: Sequence[str]) -> int:
    given = arguments.parse(argv, flags=_FLAGS)
    repeats = str(given.flags.get("--repeats", 3))
    if not (repeats.isascii() and repeats.isdecimal() and len(repeats) < 5 and int(repeats)):
        raise ConfigError(f"--repeats takes a whole number from 1 to 9999, not {repeats!r}.")
    file = pages.writable(given.flags.get("--html"))
    resolved = arguments.resolve(given)
    only = given.flags.get("--only")
    policies = choose_policies(resolved, given.every.get("--policy", []), None if only is None else str(only))
    result = soak(resolved, policies, int(repeats))
    print(json.dumps(result) if "--json" in given.flags else "\n".join(soak_lines(result)))
    if file:
        pages.write(file, f"Soak of {result['name']}", [soak_article(result)])
    return EXIT_FINISHED if result["state"] == "finished" else EXIT_FAILED
