"""`grug soak`: runs one config under several allocator policies, and compares them."""

from grug.cli import html_file
from grug.cli.arguments import Arguments, resolve
from grug.cli.printing import show, show_json
from grug.errors import EXIT_FAILED, EXIT_FINISHED, ConfigError
from grug.soak.policies import choose_policies
from grug.soak.presentation import soak_article, soak_lines
from grug.soak.trials import soak


def soak_command(arguments: Arguments) -> int:
    flags = arguments.flags
    repeats = flags.get("--repeats", "3")
    if not (repeats.isascii() and repeats.isdecimal() and len(repeats) < 5 and int(repeats)):
        raise ConfigError(f"--repeats takes a whole number from 1 to 9999, not {repeats!r}.")
    file = html_file.checked_path(flags.get("--html"))
    resolved = resolve(arguments)
    policies = choose_policies(resolved, arguments.flag_values.get("--policy", []), flags.get("--only"))
    result = soak(resolved, policies, int(repeats))
    if "--json" in flags:
        show_json(result)
    else:
        show("\n".join(soak_lines(result)))
    if file:
        html_file.write(file, f"Soak of {result['name']}", [soak_article(result)])
    return EXIT_FINISHED if result["state"] == "finished" else EXIT_FAILED
