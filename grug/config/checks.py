"""The errors and warnings that depend on more than one setting. They are found after the layers are merged."""

from collections.abc import Iterator, Mapping, Set
from typing import Any

from grug.config import hardware, size_checks
from grug.config.env import placeholders
from grug.config.env.layers import Layer
from grug.config.env.secrets import looks_secret
from grug.config.groups.settings import is_variable
from grug.config.hardware import Problem
from grug.config.resolved import Resolved
from grug.config.schema import recovery_of
from grug.config.slurm_options import slurm_problems
from grug.config.tree import COMMAND_LINE, DEFAULT

MAX_WORKERS = 100_000
MAX_DEVICES = 1_000_000


def config_problems(resolved: Resolved, invalid_sections: Set[str]) -> list[str]:
    """Skips the checks that depend on `invalid_sections`, whose values are not what the user meant."""
    found = [
        *_run_problems(resolved),
        *_cluster_problems(resolved, invalid_sections),
        *resolved.config.watch.problems(),
        *recovery_of(resolved.config).problems(),
    ]
    problems = [f"{resolved.origins.get(key, DEFAULT)}: {message}" for key, message in found]
    known = placeholders.config_values(resolved.plain_config())
    texts = [(resolved.origins["run.command"], "run.command", word) for word in resolved.config.run.command or ()]
    texts += [(resolved.origins["watch.checkpoints"], "watch.checkpoints", resolved.config.watch.checkpoints or "")]
    texts += [
        (each.origin, f"{f'workers.{each.group}.' if each.group else ''}env.{each.name}", each.value)
        for each in resolved.environment
        if each.value and each.layer != Layer.SHELL and is_variable(each.name)
    ]
    for origin, key, text in texts:
        problems += [f"{origin}: {key} {problem}" for problem in placeholders.placeholder_problems(text, known)]
    return problems


def _run_problems(resolved: Resolved) -> Iterator[Problem]:
    run = resolved.config.run
    if not run.name.strip():
        yield "run.name", "run.name is empty. Give the run a name."
    elif resolved.origins["run.dir"] == DEFAULT and {".", ".."} & set(run.name.split("/")):
        yield "run.name", f"run.name={run.name} cannot name a folder under runs/. Change it, or set run.dir."
    scheme, remote, path = (run.dir or "").partition("://")
    if not (run.dir or "").strip():
        yield "run.dir", "run.dir is empty. Give a path, or null for runs/NAME."
    elif remote and scheme not in ("s3", "gs"):
        yield "run.dir", f"run.dir cannot be on {scheme}://. Use a local path, s3:// or gs://."
    elif remote and not path.partition("/")[0]:
        yield "run.dir", f"run.dir names no bucket. Write {scheme}://BUCKET/PATH."
    elif not remote and scheme.startswith(("s3:", "gs:")):
        yield "run.dir", f"run.dir={run.dir} would be a local folder. Write {scheme[:2]}://BUCKET/PATH."
    if run.init_step and run.init_step >= run.steps:
        yield (
            "run.init_step",
            f"run.steps={run.steps} leaves no step after run.init_step={run.init_step}. Raise run.steps.",
        )
    if resolved.config.faults.on_non_finite == "continue" and run.command is None:
        message = "faults.on_non_finite=continue is for a loop that drops such updates"
        yield "faults.on_non_finite", f"{message}, and the built-in trainer does not. Use rollback or stop."
    if run.init_from is not None and not run.init_from.strip():
        yield "run.init_from", "run.init_from is empty. Give a path, or null to initialise the state."
    if run.command is not None and not (run.command and run.command[0]):
        yield "run.command", "run.command names no program. Give one, or null for the built-in trainer."


def _cluster_problems(resolved: Resolved, invalid_sections: Set[str]) -> Iterator[Problem]:
    config, cluster = resolved.config, resolved.config.cluster
    if problems := list(hardware.profile_problems(cluster)):
        yield from problems
        return
    if "cluster" not in invalid_sections:
        yield from hardware.slice_problems(cluster)
        yield from _runtime_env_problems(cluster.runtime_env)
        yield from slurm_problems(cluster.slurm)
        if not all(name.strip() for name in cluster.exclude_nodes):
            yield "cluster.exclude_nodes", "cluster.exclude_nodes has an empty name. For none, write []."
    if cluster.backend == "local" and cluster.nodes > 1:
        yield "cluster.nodes", f"cluster.nodes={cluster.nodes} needs cluster.backend=ray. `local` is one machine."
    if cluster.world_size > MAX_WORKERS or cluster.devices > MAX_DEVICES:
        limits = f"{MAX_WORKERS:,} workers and {MAX_DEVICES:,} devices"
        yield "cluster.nodes", f"cluster asks for {cluster.devices:,} devices. The limits are {limits}."
    elif not invalid_sections & {"cluster", "mesh"}:
        problems = hardware.mesh_problems(config.mesh, cluster.devices)
        # When several axes are at fault together, blame the one that was set on the command line.
        overridden = [key for axis in config.mesh if resolved.origins[key := f"mesh.{axis}"] == COMMAND_LINE]
        for fault, message in problems:
            yield next((key for key in overridden if key in message), fault), message
        if not problems:
            yield from hardware.layout_problems(cluster, resolved.mesh)
        if not problems and config.run.command is None and not invalid_sections & {"trainer", "run"}:
            yield from config.trainer.problems(resolved.mesh)


def _runtime_env_problems(runtime_env: Mapping[str, Any]) -> Iterator[Problem]:
    if "env_vars" in runtime_env:
        names = runtime_env["env_vars"] if isinstance(runtime_env["env_vars"], Mapping) else {}
        for name in filter(looks_secret, names):
            key = f"cluster.runtime_env.env_vars.{name}"
            yield key, f"{key} is a secret, and Ray would show it with the job. Name it in env_from_shell."


def config_warnings(resolved: Resolved) -> Iterator[str]:
    config, cluster = resolved.config, resolved.config.cluster

    def at(key: str, message: str) -> str:
        return f"{resolved.origins[key]}: {message}"

    yield from (at(key, message) for key, message in hardware.layout_warnings(cluster, resolved.mesh))
    yield from (at(key, message) for key, message in size_checks.size_warnings(resolved))
    if config.run.init_only and config.run.init_from is None:
        yield at("run.init_only", "run.init_only is not used without run.init_from.")
    if cluster.backend == "local" and cluster.address is not None:
        yield at("cluster.address", "cluster.address is not used, since cluster.backend is local.")
    for name, value in vars(config.watch).items():
        if value is not None and config.run.command is None:
            yield at(f"watch.{name}", f"watch.{name} is not used: it is for run.command.")
    if config.allocator.kind == "system":
        if config.env.get("MALLOC_CONF") and "jemalloc" not in (config.env.get("LD_PRELOAD") or ""):
            yield at("env.MALLOC_CONF", "only jemalloc reads MALLOC_CONF, and allocator.kind is system.")
    elif any(name in (config.env.get("LD_PRELOAD") or "") for name in ("tcmalloc", "mimalloc")):
        yield at("env.LD_PRELOAD", "LD_PRELOAD names an allocator besides jemalloc. For it, set allocator.kind=system.")
    if cluster.profile.platform == "cpu":
        count = str(cluster.devices_per_process)
        if config.env.get("JAX_NUM_CPU_DEVICES", count) != count:
            message = f"JAX_NUM_CPU_DEVICES differs from cluster.devices_per_process={count}, which sizes the mesh."
            yield at("env.JAX_NUM_CPU_DEVICES", message)
        if "--xla_force_host_platform_device_count" in (config.env.get("XLA_FLAGS") or ""):
            message = f"cluster.devices_per_process={count} sets the CPU devices, not XLA_FLAGS' device count."
            yield at("env.XLA_FLAGS", message)
