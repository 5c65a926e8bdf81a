"""Groups that are malformed, that disagree about a worker, or that do not do what their author thinks."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import combinations, groupby

from grug.config.env import malloc_conf
from grug.config.env.compilation import differences
from grug.config.env.layers import EnvSetting, Part, merge_settings, text_of
from grug.config.groups.selection import Selector, patterns_in, selectors, spans_in
from grug.config.groups.settings import for_groups, is_variable
from grug.config.resolved import Resolved
from grug.config.schema import workers_of
from grug.config.tree import DEFAULT


def group_problems(resolved: Resolved, *, has_cluster: bool) -> list[str]:
    """Unless it `has_cluster` that is valid, no workers are counted."""
    if problems := [problem for name in workers_of(resolved.config) for problem in _selector_problems(resolved, name)]:
        return problems
    if workers_of(resolved.config) and "workers" in resolved.extra:
        return ["command line: this run's config class has a `workers` of its own, so it can have no groups."]
    return [
        disagreement(resolved, pair, f"rank {rank}{where}")
        for pair, rank, where in (_overlaps(resolved) if has_cluster else ())
        if where is not None
    ]


def _selector_problems(resolved: Resolved, name: str) -> Iterator[str]:
    group = workers_of(resolved.config)[name]
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        yield f"{_origin(resolved, name)}: workers has the name {name!r}. Use letters, digits, - and _."
    elif (group.ranks, group.nodes, group.hosts) == (None, None, None):
        yield f"{_origin(resolved, name)}: workers.{name} does not say which workers. Give it ranks, nodes or hosts."
    for field, read in (("ranks", spans_in), ("nodes", spans_in), ("hosts", patterns_in)):
        try:
            read(getattr(group, field))
        except ValueError as error:
            key = f"workers.{name}.{field}"
            yield f"{resolved.origins[key]}: {key} {error}."


def _origin(resolved: Resolved, name: str) -> str:
    origins = (origin for key, origin in resolved.origins.items() if key.startswith(f"workers.{name}."))
    return next((origin for origin in origins if origin != DEFAULT), "config")


def _overlaps(resolved: Resolved) -> Iterator[tuple[tuple[str, str], int, str | None]]:
    """Each pair that disagrees and could share a rank, with that rank and its hosts, or None if placement decides."""
    by_name, cluster = selectors(resolved.config), resolved.config.cluster
    places = {name: set(each.places(cluster)) for name, each in by_name.items()}
    for pair in combinations(by_name, 2):
        one, other = (by_name[name] for name in pair)
        shared, where = places[pair[0]] & places[pair[1]], _shared_hosts(one, other)
        # Patterns that differ are how users tell hosts apart.
        if shared and (where is not None or None in (one.hosts, other.hosts)) and disputes(resolved.environment, pair):
            yield pair, min(shared), where


def _shared_hosts(one: Selector, other: Selector) -> str | None:
    """Words for hosts that both are sure to select."""
    if one.hosts is None or other.hosts is None:
        return "" if one.hosts == other.hosts else None
    pairs = [*((a, b) for a in one.hosts for b in other.hosts), *((b, a) for a in one.hosts for b in other.hosts)]
    # As a name, `gpu-*` would match the pattern `gpu-?`.
    covered = (a for a, b in pairs if a == b or (fnmatchcase(a, b) and not (re.search(r"[?\[]", b) and "*" in a)))
    return next((f" on {pattern}" for pattern in covered), None)


def disputes(settings: Sequence[EnvSetting], pair: tuple[str, str]) -> list[tuple[str, Part, Part]]:
    """The variables whose value would depend on which of two groups is applied last, with the part of each group."""
    names = [{setting.name for setting in settings if setting.group == name} for name in pair]
    if not (shared := names[0] & names[1]):
        return []
    relevant = [setting for setting in for_groups(settings, pair) if setting.name in shared]
    # Only within a layer is neither the stronger.
    layers = [list(run) for _, run in groupby(relevant, lambda each: each.group and each.level + 1)]
    first, second = (
        merge_settings(each for run in layers for each in sorted(run, key=lambda each: each.group == last))
        for last in pair
    )
    found = []
    for name in first:
        ones, others = ({part.key: part for part in merged[name]} for merged in (first, second))
        if ones.keys() != others.keys():
            # One removes the variable that the other adds to.
            found.append((name, _last_of(first[name], pair[0]), _last_of(second[name], pair[1])))
        else:
            found += [(name, ones[key], others[key]) for key in ones if ones[key].value != others[key].value]
    return found


def _last_of(parts: Sequence[Part], group: str) -> Part:
    return next((part for part in reversed(parts) if part.group == group), parts[-1])


def disagreement(resolved: Resolved, pair: tuple[str, str], worker: str) -> str:
    """The error for two groups that have `disputes`. It shows no value, which might hold a password."""
    found = disputes(resolved.environment, pair)
    keys = ", ".join(_key_text(name, one, other) for name, one, other in found)
    _, one, other = found[0]
    return (
        f"{other.origin}: workers.{pair[1]} and workers.{pair[0]} ({one.origin}) both select {worker}, and disagree "
        f"about {keys}. Select it in only one, or give both the same value."
    )


def _key_text(name: str, one: Part, other: Part) -> str:
    if name == "MALLOC_CONF" and one.key in malloc_conf.POLICY:
        return f"allocator.{malloc_conf.POLICY[one.key]}"
    return f"env.{name} {one.key if one.key == other.key else ''}".rstrip() if is_variable(name) else name


def group_warnings(resolved: Resolved) -> Iterator[str]:
    cluster = resolved.config.cluster
    for name, selector in selectors(resolved.config).items():
        places, at = selector.places(cluster), f"{_origin(resolved, name)}: workers.{name}"
        if not places:
            gang = f"ranks 0-{cluster.world_size - 1} on nodes 0-{cluster.nodes - 1}"
            both = ", and a worker must match both" if None not in (selector.ranks, selector.nodes) else ""
            yield f"{at} selects no worker: the run has {gang}{both}."
        elif (len(places) < cluster.world_size or selector.hosts) and (found := _compiler_changes(resolved, name)):
            yield (
                f"{at} sets {', '.join(found)}, which must be the same on all ranks. A grug.Worker takes rank 0's "
                "everywhere, and any other command can hang. Set it under `env`."
            )
    for (one, other), _, where in _overlaps(resolved):
        if where is None:
            keys = ", ".join(_key_text(*each) for each in disputes(resolved.environment, (one, other)))
            yield (
                f"{_origin(resolved, other)}: workers.{other} and workers.{one} disagree about {keys}. If a start or "
                "a restart puts one's ranks on the other's hosts, the run ends there."
            )


def _compiler_changes(resolved: Resolved, name: str) -> list[str]:
    general, own = (merge_settings(for_groups(resolved.environment, groups)) for groups in ([], [name]))
    return differences(*({key: text_of(key, parts) for key, parts in each.items()} for each in (general, own)))
