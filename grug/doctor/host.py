"""A node's versions, allocator and memory. The `judge_` functions are pure, and the others run on the node."""

import importlib.metadata
import os
import platform
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import psutil

from grug.backends.ray.versions import is_too_old, too_old, untested
from grug.config.groups.selection import host_groups, selectors
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.config.units import size
from grug.doctor.findings import Finding
from grug.errors import GrugError
from grug.hostmem import allocator
from grug.hostmem.forecast import Forecast, forecast
from grug.hostmem.process import node_memory
from grug.planning.plan import RankInfo, WorkerPlan, is_jemalloc_demanded, materialize, without_launching_shell
from grug.text import allocator_text

Versions = Mapping[str, str | None]


def versions() -> Versions:
    found: dict[str, str | None] = {"Python": platform.python_version()}
    for name in ("Ray", "JAX", "jaxlib"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = None
    return found


def judge_versions(config: LaunchConfig, by_node: Mapping[str, Versions]) -> dict[str, Finding]:
    """Where nodes disagree, the most common version counts as the right one."""
    needed = ["Ray"] if config.cluster.backend == "ray" else []
    if config.run.command is None:
        needed += ["JAX", "jaxlib"]

    def most_common(name: str) -> str | None:
        counts = Counter(found[name] for found in by_node.values() if found[name])
        return max(counts, key=counts.__getitem__, default=None)

    wanted = {name: most_common(name) for name in next(iter(by_node.values()), {})}

    def judge(found: Versions) -> Finding:
        shown = ", ".join(f"{name} {version}" if version else f"no {name}" for name, version in found.items())
        if odd := [f"{name} {version}" for name, version in wanted.items() if found[name] != version]:
            advice = "Install that here, or start every node from one image."
            return Finding("versions", "failed", f"{shown}, but other nodes have {', '.join(odd)}. {advice}")
        if missing := [name for name in needed if not found[name]]:
            return Finding("versions", "failed", f"{shown}. Install {' and '.join(missing)} in the node's Python.")
        if "Ray" in needed and (ray := found["Ray"]):
            if is_too_old(ray):
                return Finding("versions", "failed", f"{shown}. {too_old('That Python', ray)}")
            if warning := untested(ray):
                return Finding("versions", "ok", f"{shown}\n{warning}")
        return Finding("versions", "ok", shown)

    return {node: judge(found) for node, found in by_node.items()}


def first_worker(resolved: Resolved, gpus: str | None = None, groups: tuple[str, ...] = ()) -> WorkerPlan:
    """What rank 0 would be given on this node, if it were in these groups."""
    cluster = resolved.config.cluster
    env = without_launching_shell(os.environ, resolved) if cluster.on_this_machine else os.environ
    return materialize(resolved, RankInfo(0, cluster.world_size, 0, 0, gpus=gpus, groups=groups), env)


def check_allocator(resolved: Resolved, address: str = "") -> Finding:
    """Also that of each group of workers that a start or a restart could put on this node."""
    here = {name: each for name, each in selectors(resolved.config).items() if each.has_host(platform.node(), address)}
    always = host_groups(here, platform.node(), address)
    lines: list[str] = []
    for groups in [always, *((*always, name) for name in here if name not in always)]:
        label = f"{', '.join(f'workers.{name}' for name in groups)}: " if groups else ""
        try:
            planned = first_worker(resolved, groups=groups)
            with tempfile.TemporaryDirectory(prefix="grug-") as scratch:
                demanded = is_jemalloc_demanded(resolved, groups)
                preload = allocator.preload(planned.allocator, planned.env, demanded=demanded, scratch=Path(scratch))
                settings = allocator.probe(preload.policy, planned.env | preload.env)
        except GrugError as error:
            return Finding("allocator", "failed", f"{label}{error}")
        lines += [label + allocator_text(settings), *preload.warnings]
    return Finding("allocator", "ok", "\n".join(dict.fromkeys(lines)))


def check_memory(resolved: Resolved) -> Finding:
    return judge_memory(forecast(resolved.config, resolved.mesh), psutil.virtual_memory().total, node_memory())


def judge_memory(expected: Forecast, machine: int, allowed: int) -> Finding:
    """`allowed` is the machine's memory under its cgroup limits."""
    limited = allowed < machine
    has = f"a cgroup limit of {size(allowed)} on a machine of {size(machine)}" if limited else size(machine)
    if expected.peak is None:
        return Finding("memory", "skipped", f"the node has {has}. Set memory.checkpoint to forecast your command.")
    detail = f"the forecast is {size(expected.peak)}, and the node has {has}"
    if expected.peak > allowed:
        first = "Raise the container's memory limit" if limited and expected.peak <= machine else "Use more nodes"
        return Finding("memory", "failed", f"{detail}. {first}, lower checkpoint.staging_per_process or offload less.")
    if expected.problem:
        return Finding("memory", "failed", f"{detail}, but the config allows less. {expected.problem}")
    return Finding("memory", "ok", detail)
