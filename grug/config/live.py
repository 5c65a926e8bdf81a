"""The settings that `grug set` can change while a run goes on."""

from collections.abc import Sequence
from dataclasses import fields, replace

from grug.config.env.layers import EnvSetting, Layer
from grug.config.loading import load
from grug.config.nearest import nearest
from grug.config.parsing.overrides import split_overrides
from grug.config.resolved import Resolved
from grug.config.sections.cluster import EXCLUDE_KEY
from grug.config.sections.faults import FaultsConfig
from grug.errors import ConfigError

GRUG_SET = "grug set"
DECAY_KEYS = ("allocator.dirty_decay_ms", "allocator.muzzy_decay_ms")
CADENCE_KEYS = tuple(f"checkpoint.{name}" for name in ("every_steps", "every_time", "keep_last", "keep_every_steps"))
SNAPSHOT_KEY = "recovery.snapshot_every_steps"
FAULTS_KEYS = tuple(f"faults.{field.name}" for field in fields(FaultsConfig))
LIVE_KEYS = (*DECAY_KEYS, *CADENCE_KEYS, SNAPSHOT_KEY, EXCLUDE_KEY, *FAULTS_KEYS)


def live_overrides(words: Sequence[str]) -> dict[str, str]:
    """Each key with its text. Other keys are refused here, before their values, which may be secrets, are stored."""
    problems: list[str] = []
    given = {key.replace("-", "_"): text for key, text in split_overrides(words, problems)}
    for key in given:
        if key not in LIVE_KEYS:
            match = DECAY_KEYS[0] if key == "env.MALLOC_CONF" else nearest(key, LIVE_KEYS, 0.85)
            advice = f"Did you mean {match}?" if match else "For others, use `grug stop` and then `grug resume`."
            problems.append(f"{key} cannot change in a live run. These can: {', '.join(LIVE_KEYS)}. {advice}")
    if problems:
        raise ConfigError(*problems)
    return given


def with_live(resolved: Resolved, given: dict[str, str], *, is_inherited: bool = False) -> Resolved:
    """The config with these overrides applied, and `grug set` as their origin.

    If they are inherited from an earlier launch, what this one's command line gives a group of workers stays over them.
    """
    changed = load(resolved, [f"{key}={text}" for key, text in given.items()], shell={})
    # Loading appends one option of MALLOC_CONF for each decay that was given.
    first_new = len(changed.environment) - sum(key in DECAY_KEYS for key in given)
    environment = tuple(
        replace(setting, origin=GRUG_SET)
        if setting.policy and setting.layer == Layer.COMMAND_LINE and index >= first_new
        else setting
        for index, setting in enumerate(changed.environment)
    )
    if is_inherited and any(map(_is_typed_for_group, environment)):
        changed = load(replace(changed, environment=tuple(sorted(environment, key=_is_typed_for_group))), shell={})
        environment = changed.environment
    return replace(changed, origins={**changed.origins, **dict.fromkeys(given, GRUG_SET)}, environment=environment)


def _is_typed_for_group(setting: EnvSetting) -> bool:
    return setting.group is not None and setting.layer == Layer.COMMAND_LINE
