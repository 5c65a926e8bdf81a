"""The variables with which grug's own processes reach storage and the Hugging Face Hub."""

import os
import re
from collections.abc import Mapping

_CLIENT_SETTING = re.compile("AWS_|GOOGLE_|GCSFS_|STORAGE_EMULATOR_|HF_")
_ROUTE_SETTING = re.compile("(https?|all|no)_proxy$", re.IGNORECASE)


def client_env(given: Mapping[str, str | None], *, on_node: bool) -> dict[str, str]:
    """This process's environment, with the credentials and endpoints that a config has `given` its workers.

    The config's proxies are those of the run's nodes, so a process that may be elsewhere keeps its own.
    """
    wanted = (_CLIENT_SETTING, _ROUTE_SETTING) if on_node else (_CLIENT_SETTING,)
    env = {**os.environ, **{name: text for name, text in given.items() if any(each.match(name) for each in wanted)}}
    return {name: text for name, text in env.items() if text is not None}
