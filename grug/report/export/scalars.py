"""The numbers of an event that other tools get."""

from collections.abc import Mapping
from typing import Any


def scalars(event: Mapping[str, Any]) -> dict[str, float]:
    match event["event"]:
        case "step":
            values = {"train/step_seconds": event["seconds"]}
            for name, value in event["metrics"].items():
                if not isinstance(value, list):
                    values[f"train/{name}"] = float(value)
                elif value and not isinstance(value[0], list):
                    values |= {f"train/{name}_min": float(min(value)), f"train/{name}_max": float(max(value))}
            return values
        case "save":
            return {f"save/{name}": event[name] for name in ("blocked_seconds", "total_seconds", "bytes")}
        case "memory":
            return {"host/highest_rank_mib": max(event["mib"])}
    return {}
