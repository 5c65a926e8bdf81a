"""Settings that the user gave and that a command of their own will never see."""

import re

from grug.config.parsing.sources import presets
from grug.config.resolved import Resolved
from grug.config.tree import DEFAULT

# Only grug.Worker and the built-in trainer act on these.
_FOR_WORKERS = (
    *("checkpoint.", "offload.", "mesh.", "trainer.", "faults.on_oom", "faults.max_skips"),
    *("run.steps", "run.seed", "run.init_from", "run.gc_every_steps"),
)


def unused_settings(resolved: Resolved) -> list[str]:
    """Their keys, for a command that does not use grug.Worker. A placeholder passes a setting or a section on."""
    config = resolved.config
    if config.run.command is None:
        return []
    texts = [*config.run.command, *filter(None, config.env.values())]
    passed = tuple(f"{key}." for text in texts for key in re.findall(r"\{grug\.config\.([\w.-]+)\}", text))
    without_steps = ("faults.step_timeout",) * (config.watch.step_pattern is None)
    return [
        key
        for key, origin in resolved.origins.items()
        if key.startswith(_FOR_WORKERS + without_steps) and not f"{key}.".startswith(passed) and _is_given(key, origin)
    ]


def unused_warning(keys: list[str]) -> str:
    return (
        f"{', '.join(keys)} cannot reach a command that does not use grug.Worker. Pass each to its own flag, as in "
        f"{{grug.config.{keys[0]}}}, or leave it out."
    )


def _is_given(key: str, origin: str) -> bool:
    """A preset's model is plainly the built-in trainer's, and `tiny` is only a stand-in for a cluster."""
    preset = origin.partition(".yaml:")[0]
    if preset in presets():
        return preset != "tiny" and key.startswith(("checkpoint.", "offload."))
    return origin != DEFAULT


def total_steps(resolved: Resolved) -> int | None:
    """`run.steps`, unless it says nothing about a watched command because it is never told."""
    config = resolved.config
    texts = [*(config.run.command or ()), *filter(None, config.env.values())]
    told = any(f"{{grug.config.{key}}}" in text for text in texts for key in ("run", "run.steps"))
    given = _is_given("run.steps", resolved.origins.get("run.steps", DEFAULT))
    return config.run.steps if config.watch.step_pattern is None or told or given else None
