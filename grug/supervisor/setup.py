"""Completes a worker's plan with what only its node knows, and checks the result before anything trains."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from grug.config.env.secrets import looks_secret
from grug.config.resolved import Resolved
from grug.config.sections.memory import AllocatorConfig
from grug.errors import ConfigError, LaunchError, StorageError
from grug.hostmem import allocator
from grug.hostmem.forecast import forecast
from grug.hostmem.process import node_memory
from grug.planning.pinned import pinned_warning
from grug.planning.plan import WorkerPlan, is_jemalloc_demanded, materialize
from grug.process.scratch import make_scratch
from grug.protocol import SUPERVISOR_SOCKET, EnvironmentRecord, Prepare, RankInfo, WorkerSpec
from grug.rundir.directory import RunDirectory
from grug.rundir.stored_config import open_directory
from grug.supervisor import devices

# -P keeps the working directory off sys.path, where a user's files could shadow what the trainer imports.
_BUILT_IN_TRAINER = (sys.executable, "-P", "-m", "grug.train")


@dataclass(frozen=True)
class Setup:
    """All that is needed to start one attempt's worker on this node."""

    resolved: Resolved
    rank_info: RankInfo
    spec: WorkerSpec
    directory: RunDirectory
    command: tuple[str, ...]
    env: dict[str, str] = field(repr=False)
    policy: AllocatorConfig
    """The allocator settings that the worker must read back."""
    scratch: Path
    """A private folder for the socket, the stack dumps and the decay file. It is removed when the worker exits."""
    record: EnvironmentRecord
    """The environment and its origins, safe to store."""
    warnings: tuple[str, ...]
    planned: WorkerPlan = field(repr=False)
    peer: int | None
    preloaded: Mapping[str, str]
    """The variables that put the allocator and the agent into the worker."""

    @property
    def secrets(self) -> list[str]:
        return [value for name, value in self.env.items() if looks_secret(name)]


def set_up(
    request: Prepare,
    on_retry: Callable[[StorageError], None],
    proven: Setup | None = None,
    changeable: Set[str] = frozenset(),
) -> Setup:
    """`proven` is the standby's. The result shares its scratch if their plans differ only in what is `changeable`."""
    spec = request.spec
    resolved = Resolved.from_json(spec.resolved, secrets=request.secrets)
    planned = materialize(resolved, request.rank, os.environ if request.node_env is None else request.node_env)
    directory = open_directory(resolved)
    if request.spare or not request.standby:
        _require_shared(RunDirectory(directory.store.within(request.storage_seconds, on_retry)), spec)
    cluster = resolved.config.cluster
    if problem := forecast(resolved.config, resolved.mesh, node_memory()).problem:
        raise ConfigError(problem)
    if proven is not None and (changes := _changes(proven.planned, planned, changeable)) is not None:
        env = {name: text for name, text in (proven.env | changes).items() if text is not None}
        record = _record(planned, proven.preloaded, proven.record["allocator"], proven.record["cpus"])
        for_worker = replace(spec, variables=changes)
        proven = replace(proven, resolved=resolved, rank_info=request.rank, spec=for_worker, directory=directory)
        return replace(proven, env=env, record=record, planned=planned, peer=request.peer)
    warnings = devices.platform_warnings(cluster, planned)
    if limited := pinned_warning(resolved, planned.env, planned.parts):
        warnings = [*warnings, limited]
    cpus = devices.nearby_cpus(planned.env) if cluster.profile.platform == "gpu" else None
    scratch = make_scratch()
    try:
        demanded = is_jemalloc_demanded(resolved, request.rank.groups)
        preload = allocator.preload(planned.allocator, planned.env, demanded=demanded, scratch=scratch)
        env = {"PYTHONUNBUFFERED": "1", **planned.env, **preload.env}
        probed = allocator.probe(preload.policy, env)
    except BaseException:
        shutil.rmtree(scratch)
        raise
    if resolved.config.recovery.compile_cache != "off":
        # The agent looks for it.
        (scratch / "compile-cache").touch()
    if request.standby:
        (scratch / "standby").touch()
    env |= {SUPERVISOR_SOCKET: str(scratch / "socket"), "GRUG_NODE_ADDRESS": request.address}
    command = planned.command or _BUILT_IN_TRAINER
    return Setup(
        resolved,
        request.rank,
        spec,
        directory,
        command,
        env,
        preload.policy,
        scratch,
        _record(planned, preload.env, probed | {"library": preload.library}, cpus),
        (*warnings, *preload.warnings),
        planned,
        request.peer,
        preload.env,
    )


def _changes(old: WorkerPlan, new: WorkerPlan, changeable: Set[str]) -> dict[str, str | None] | None:
    """The variables that would turn one into the other, or None if that takes a new process."""
    names = {name for name in old.env.keys() | new.env.keys() if old.env.get(name) != new.env.get(name)}
    is_enough = (old.command, old.allocator) == (new.command, new.allocator) and names <= changeable
    return {name: new.env.get(name) for name in names} if is_enough else None


def _record(
    planned: WorkerPlan, preloaded: Mapping[str, str], probed: Mapping[str, Any], cpus: list[int] | None
) -> EnvironmentRecord:
    record: dict[str, Any] = planned.to_json() | {"allocator": probed, "cpus": cpus}
    return cast(EnvironmentRecord, record | {"env": record["env"] | preloaded})


def _require_shared(directory: RunDirectory, spec: WorkerSpec) -> None:
    if not directory.shows_attempt(spec.attempt, spec.run_id):
        raise LaunchError(
            f"this node does not see the run directory {spec.run_dir}. "
            "Set run.dir to a filesystem that every node mounts at that path, or to s3:// or gs://."
        )
