"""A soak's result, which its folder holds as soak.json."""

import statistics
from typing import Any

from grug.errors import ConfigError
from grug.report.history import Row
from grug.rundir.directory import RunDirectory, encode
from grug.soak.figures import spreads
from grug.soak.policies import NO_SAVES
from grug.soak.verdict import recommend
from grug.storage import Store, open_store

_FILE = "soak.json"
_FORMAT = 1


def store_result(store: Store, head: dict[str, Any], rows: list[Row]) -> dict[str, Any]:
    resident = {r["name"]: statistics.median(t["resident_bytes"] for t in r["trials"]) for r in rows if r["trials"]}
    floor = resident.get(NO_SAVES, min(resident.values(), default=0))
    policies = [row | spreads(row["trials"], floor) for row in rows]
    result = {"format": _FORMAT, "path": store.url, **head, "policies": policies, "recommendation": recommend(policies)}
    store.write(_FILE, encode(result))
    return result


def read_result(url: str) -> dict[str, Any] | None:
    """None if `url` is not a soak's folder."""
    folder = RunDirectory(open_store(url))
    if folder.store.exists("run.json") or (result := folder.read(_FILE)) is None:
        return None
    if result.get("format") != _FORMAT:
        raise ConfigError(f"{folder.store.path(_FILE)} is not grug's, or is from a later release. Upgrade grug.")
    return result | {"path": folder.url}
