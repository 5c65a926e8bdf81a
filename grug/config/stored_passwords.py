"""A stored config has masks for the passwords in its URLs. A resume takes them from the shell."""

import shlex
from collections.abc import Mapping
from dataclasses import replace

from grug.config.env.passwords import find_passwords, restore_passwords
from grug.config.env.secrets import MASK
from grug.config.resolved import Resolved
from grug.config.tree import flatten
from grug.errors import ConfigError

# Like every GRUG_ variable of the launching shell, these never reach a worker.
_SUGGESTED = "GRUG_URL_"


def with_passwords(stored: Resolved, shell: Mapping[str, str]) -> Resolved:
    """Each password comes from a variable that has a URL with the same user and host: first the one of its own name."""
    texts = [shell[name] for name in sorted(shell, key=lambda name: (not name.startswith(_SUGGESTED), name))]
    environment = tuple(
        replace(setting, value=restore_passwords(setting.value, [shell.get(setting.name, ""), *texts]))
        for setting in stored.environment
    )
    restored = Resolved.from_json(restore_passwords(stored.to_json(), texts), secrets=stored.secrets)
    return replace(restored, environment=environment)


def require_passwords(resolved: Resolved) -> None:
    """Raises ConfigError, saying what to export, if the workers would be given a mask for a password."""
    problems = []
    variables: dict[str, str] = {}
    for key, value in flatten(resolved.plain_config()):
        for login in dict.fromkeys(login for login, password in find_passwords(value) if password == MASK):
            if key.startswith("env."):
                name, text = key.removeprefix("env."), value
            else:
                user, _, host = login.rpartition("@")
                name = variables.setdefault(login, f"{_SUGGESTED}{len(variables) + 1}")
                text = f"https://{user}:{MASK}@{host}"
            problems.append(
                f"{key} has a password for {login}, which is not stored. Give {key} again, or fill in the password "
                f"here and run: export {name}={shlex.quote(text)}"
            )
    if problems:
        raise ConfigError(*problems)
