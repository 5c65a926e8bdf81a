"""The policies to compare, each as overrides of the user's config."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from grug.config.loading import load
from grug.config.nearest import suggest
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig, workers_of
from grug.config.sections.memory import AllocatorConfig
from grug.errors import ConfigError

NO_SAVES = "no-saves"
AS_CONFIGURED = "as-configured"

_ALLOCATOR_KEYS = ("dirty_decay_ms", "muzzy_decay_ms", "arenas", "background_thread", "reuse_large")
_DEFAULT = AllocatorConfig()
_BUILT_IN = {
    "system": replace(_DEFAULT, kind="system"),
    "purge-at-once": replace(_DEFAULT, dirty_decay_ms=0),
    "plain-10s": replace(_DEFAULT, dirty_decay_ms=10_000, reuse_large=False),
    "default": _DEFAULT,
    "purge-off": replace(_DEFAULT, dirty_decay_ms=-1),
}
_WITHOUT_SAVES = ("checkpoint.every_steps=null", "checkpoint.every_time=null", "checkpoint.keep_every_steps=null")


@dataclass(frozen=True)
class Policy:
    """One of the settings to compare, such as an allocator that purges at once."""

    name: str
    overrides: tuple[str, ...]
    """Empty for the policy that the config has already."""


def choose_policies(resolved: Resolved, own: Sequence[str], only: str | None) -> list[Policy]:
    """The built-in policies that `only` names, with commas between, and the user's `own`, each `NAME: OVERRIDE...`."""
    policies = [Policy(name, _overrides(resolved.config, wanted)) for name, wanted in _BUILT_IN.items()]
    if all(policy.overrides for policy in policies):
        policies.append(Policy(AS_CONFIGURED, ()))
    policies.insert(0, Policy(NO_SAVES, _WITHOUT_SAVES))
    added = [_parse(text, resolved) for text in own]
    names = [policy.name for policy in (*policies, *added)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"--policy: {repeated[0]} is taken. Choose another name.")
    wanted = names if only is None else [name.strip() for name in only.split(",")]
    if unknown := [name for name in wanted if name not in names]:
        raise ConfigError(f"--only: there is no policy {unknown[0]!r}. {suggest(unknown[0], names)}")
    return [policy for policy in policies if policy.name in wanted] + added


def _overrides(config: LaunchConfig, wanted: AllocatorConfig) -> tuple[str, ...]:
    """They put every worker under the policy, so they include what a group of workers has of its own."""

    def differs(name: str) -> bool:
        own = [getattr(group.allocator, name) for group in workers_of(config).values()]
        return any(each not in (None, getattr(wanted, name)) for each in (getattr(config.allocator, name), *own))

    kind = (f"allocator.kind={wanted.kind}",) if differs("kind") else ()
    if wanted.kind == "system":
        return kind
    differing = list(filter(differs, _ALLOCATOR_KEYS))
    return (*kind, *(f"allocator.{name}={json.dumps(getattr(wanted, name))}" for name in differing))


def _parse(text: str, resolved: Resolved) -> Policy:
    name, _, rest = text.partition(":")
    try:
        words = shlex.split(rest)
    except ValueError:
        words = []
    if not (words and name.replace("-", "").replace("_", "").isalnum() and name.isascii() and len(name) <= 40):
        raise ConfigError(
            "--policy takes a name of letters, digits and dashes, a colon and overrides, "
            "as in --policy 'short: allocator.dirty_decay_ms=1000'."
        )
    try:
        changed = load(resolved, words)
    except ConfigError as error:
        raise ConfigError(*(f"--policy {name}: {problem}" for problem in error.problems)) from None
    if changed.secrets != resolved.secrets:
        raise ConfigError(f"--policy {name}: a policy is printed and stored, so give secrets outside it.")
    if (changed.config.run, changed.config.watch) != (resolved.config.run, resolved.config.watch):
        raise ConfigError(f"--policy {name}: all policies do the same work, so give run and watch settings outside it.")
    return Policy(name, tuple(words))
