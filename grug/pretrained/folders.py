"""Opens the model folder that a name stands for."""

import os
import re
from collections.abc import Mapping

from grug.errors import ConfigError
from grug.pretrained.base import CONFIG, INDEX, WEIGHTS, Folder
from grug.pretrained.stores import StoreFolder
from grug.storage import open_store
from grug.storage.retry import PATIENCE_SECONDS, OnRetry, Policy

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^@\s]+)?")
_WEB = re.compile(r"https?://", re.IGNORECASE)
# People give the path of a model's file as readily as that of its folder.
_OWN_FILE = re.compile(rf"(^|/)({'|'.join(map(re.escape, (CONFIG, WEIGHTS, INDEX)))})(?=$|\?)")


def is_on_hub(name: str) -> bool:
    """OWNER/NAME is a path if OWNER is a folder here, or is where runs go, so that a typo is not sent to the Hub."""
    if name.startswith("hf://"):
        return True
    owner = name.partition("/")[0]
    return bool(_REPOSITORY.fullmatch(name)) and owner != "runs" and not os.path.lexists(owner)


def is_on_web(name: str) -> bool:
    return bool(_WEB.match(name))


def open_folder(
    name: str, env: Mapping[str, str], seconds: float = PATIENCE_SECONDS, on_retry: OnRetry | None = None
) -> Folder:
    """`env` gives credentials and endpoints. A request that meets a passing fault is retried for `seconds`."""
    if is_on_hub(name):
        from grug.pretrained.hub import HubFolder

        return HubFolder(name, env, Policy(seconds, on_retry))
    name = _OWN_FILE.sub(lambda match: "" if match[1] else ".", name)
    if is_on_web(name):
        from grug.pretrained.web import WebFolder

        return WebFolder(name, env, Policy(seconds, on_retry))
    scheme, is_url, _ = name.partition("://")
    if is_url and scheme.lower() not in ("file", "s3", "gs"):
        raise ConfigError(f"{name}: grug reads no model from {scheme}://. Use a path, s3://, gs://, https:// or hf://.")
    return StoreFolder(open_store(name, env).patient(seconds, on_retry))
