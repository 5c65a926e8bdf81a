"""`grug schema`: the JSON Schema of a config, for an editor."""

import json

from grug.cli.arguments import Arguments, schema
from grug.config.reference import json_schema
from grug.errors import EXIT_FINISHED


def schema_command(arguments: Arguments) -> int:
    print(json.dumps(json_schema(schema()), indent=2))
    return EXIT_FINISHED
