"""`grug.main`: the whole command line, for a script that builds its config in Python."""

import shlex
import sys
from typing import NoReturn

from grug.cli.arguments import RECIPE, Recipe
from grug.cli.main import main as dispatch
from grug.config.schema import LaunchConfig
from grug.errors import EXIT_BAD_CONFIG


def main(config: LaunchConfig) -> NoReturn:
    """Does what `grug` does with this script's arguments, and exits with its code.

    `config` stands in for CONFIG. A file on the command line goes over it, and is read with its class.
    """
    if not isinstance(config, LaunchConfig):
        advice = "Call the recipe, as in grug.main(recipe())" if callable(config) else "Have the recipe return one"
        print(f"{sys.argv[0]}: grug.main takes a LaunchConfig, not {type(config).__name__}. {advice}.", file=sys.stderr)
        sys.exit(EXIT_BAD_CONFIG)
    token = RECIPE.set(Recipe(config, f"python {shlex.quote(sys.argv[0])}"))
    try:
        sys.exit(dispatch())
    finally:
        RECIPE.reset(token)
