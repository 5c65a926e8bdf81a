"""What each worker would run, and with what environment. Pure functions of a resolved config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from grug.config.env import malloc_conf, placeholders
from grug.config.env.layers import EnvSetting, Layer, Part, is_banned, is_captured, merge_settings, text_of
from grug.config.env.profiles import entries_for
from grug.config.env.secrets import MASK, looks_secret
from grug.config.groups.selection import planned_groups, selectors
from grug.config.groups.settings import allocator_of, for_groups, is_variable
from grug.config.rank_info import RankInfo as RankInfo
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig, alerts_of
from grug.config.sections.cluster import ClusterConfig
from grug.config.sections.memory import AllocatorConfig
from grug.config.sizes import spare_nodes
from grug.config.tree import DEFAULT
from grug.hostmem.forecast import Forecast, forecast
from grug.planning.pinned import with_pinned_limit
from grug.planning.proxies import direct_grpc
from grug.planning.sizes import Size, sizes_of

# The rest of a node's environment reaches the worker too, but is not grug's to record.
_RECORDED_PREFIXES = ("XLA_", "JAX_", "NCCL_", "MALLOC_", "TPU_", "CUDA_", "LD_PRELOAD", "LIBTPU")
MEGASCALE_VARIABLES = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_PORT", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")
_MEGASCALE_PORT = "8081"
_EXPANDED_LAYERS = (Layer.DEFAULT, Layer.PROFILE, Layer.CONFIG, Layer.COMMAND_LINE)


@dataclass(frozen=True)
class WorkerPlan:
    """The command and the environment of one rank."""

    seat: RankInfo
    """Its place in the gang."""
    env: dict[str, str] = field(repr=False)
    """The child's whole environment, secrets included."""
    parts: Mapping[str, tuple[Part, ...]] = field(repr=False)
    """Where each recorded variable came from, with secrets masked."""
    command: tuple[str, ...] | None
    allocator: AllocatorConfig
    """The policy in effect on this node."""

    def to_json(self) -> dict[str, Any]:
        """Safe to store and to show."""
        env = {name: text_of(name, parts) for name, parts in self.parts.items() if name in self.env}
        return {
            "rank": self.seat.rank,
            "node": self.seat.node_rank,
            "groups": list(self.seat.groups),
            "command": None if self.command is None else list(self.command),
            "env": env | {name: self.env[name] for name in placeholders.EXPORTED},
            "origins": {name: _origins(parts) for name, parts in self.parts.items()},
        }


def _origins(parts: tuple[Part, ...]) -> str | dict[str, str]:
    return parts[0].origin if parts and not parts[0].key else {part.key: part.origin for part in parts}


@dataclass(frozen=True)
class Plan:
    """What `grug.plan` returns: the resolved config, and a plan for each rank."""

    resolved: Resolved
    workers: tuple[WorkerPlan, ...] = field(repr=False)

    @property
    def model(self) -> dict[str, int] | None:
        """The built-in trainer's parameter counts, or None with a command."""
        if self.resolved.config.run.command is not None:
            return None
        from grug.shapes import parameter_counts

        total, active = parameter_counts(self.resolved.config.trainer.model)
        return {"parameters": total, "active_parameters": active}

    @property
    def host_memory(self) -> Forecast:
        return forecast(self.resolved.config, self.resolved.mesh)

    @property
    def sizes(self) -> list[Size]:
        """The sizes that the gang could take, largest first."""
        return sizes_of(self.resolved)

    @property
    def spare_nodes(self) -> int:
        return spare_nodes(self.resolved.config.cluster)

    def to_json(self) -> dict[str, Any]:
        return {
            "config": self.resolved.plain_config(),
            "origins": dict(self.resolved.origins),
            "mesh": self.resolved.mesh,
            "model": self.model,
            "host_memory": self.host_memory.to_json(),
            "sizes": [size.to_json() for size in self.sizes],
            "spare_nodes": self.spare_nodes,
            "workers": [worker.to_json() for worker in self.workers],
        }


def plan(config: Resolved | LaunchConfig) -> Plan:
    """Every worker of a run, before any node has added its own environment."""
    if not isinstance(config, Resolved):
        from grug.config.loading import load

        config = load(config)
    cluster, by_name = config.config.cluster, selectors(config.config)
    environment = cache(partial(_NodeEnvironment, config, {}))
    workers = []
    for rank in range(cluster.world_size):
        node, local = divmod(rank, cluster.ranks_per_node)
        groups = planned_groups(by_name, rank, node)
        workers.append(environment(groups).for_rank(RankInfo(rank, cluster.world_size, local, node, groups=groups)))
    return Plan(config, tuple(workers))


def materialize(resolved: Resolved, info: RankInfo, node_env: Mapping[str, str]) -> WorkerPlan:
    """One worker on a node whose own environment is `node_env`."""
    return _NodeEnvironment(resolved, node_env, info.groups).for_rank(info)


def planned_parts(resolved: Resolved, groups: tuple[str, ...] = ()) -> dict[str, tuple[Part, ...]]:
    """Every layer but the node's, merged, with the placeholders still in place."""
    return merge_settings(_settings(resolved, {}, groups))


def is_jemalloc_demanded(resolved: Resolved, groups: tuple[str, ...]) -> bool:
    """Whether somebody chose the allocator of a worker in these groups, so that no other will do."""
    keys = ("allocator.kind", *(f"workers.{name}.allocator.kind" for name in groups))
    return any(resolved.origins.get(key, DEFAULT) != DEFAULT for key in keys)


class _NodeEnvironment:
    """The merge of all six layers, which is the same for every worker of a node that is in the same groups."""

    def __init__(self, resolved: Resolved, node_env: Mapping[str, str], groups: tuple[str, ...]) -> None:
        config = resolved.config
        self.cluster = config.cluster
        self.command = config.run.command
        # A node may have been started from the shell, or with the Secret, that holds them.
        node_env = {name: text for name, text in node_env.items() if name not in alerts_of(config).url_from}
        self.parts = merge_settings(_settings(resolved, node_env, groups))
        self.env = {name: text for name, text in node_env.items() if name not in self.parts}
        for name, parts in self.parts.items():
            text = text_of(name, parts)
            if text is not None and looks_secret(name):
                text = resolved.secrets.get(name, node_env.get(name))
            if text is not None:
                self.env[name] = text

        self.allocator = allocator_of(config.allocator, for_groups(resolved.environment, groups))
        if self.allocator.kind == "jemalloc":
            options = [(part.key, part.value or "") for part in self.parts.get("MALLOC_CONF", ())]
            policy: dict[str, Any] = malloc_conf.policy_values(options)
            self.allocator = replace(self.allocator, **policy)

        self.varying = [name for name, parts in self.parts.items() if any(map(_varies, parts))]
        self.known = {"run_name": config.run.name, "run_dir": config.run.dir or ""}
        texts = [*(self.command or ()), *(self.env[name] for name in self.varying)]
        if any("{grug.config." in text for text in texts):
            everything = placeholders.config_values(resolved.plain_config() | {"mesh": resolved.mesh})
            self.known |= {key: value for key, value in everything.items() if any(key in text for text in texts)}

    def for_rank(self, info: RankInfo) -> WorkerPlan:
        known = self.known | _rank_values(info)
        env = self.env | {name: known.get(key, f"{{grug.{key}}}") for name, key in placeholders.EXPORTED.items()}
        placed = _placement_variables(self.cluster, info)
        parts = dict(self.parts) if self.varying or placed else self.parts
        for name in self.varying:
            parts[name] = tuple(_expanded(part, known) if _varies(part) else part for part in parts[name])
            env[name] = text_of(name, parts[name]) or ""
        for name, text in placed.items():
            # These describe this one worker, so they override the node's own environment but not the user's settings.
            if all(part.layer <= Layer.NODE for part in parts.get(name, ())):
                env[name] = placeholders.expand(text, known)
                parts[name] = (Part("", env[name], "placement", (), env[name], Layer.NODE),)
        if info.coordinator is not None:
            across_tpu_hosts = self.cluster.profile.platform == "tpu" and info.world_size > 1
            env |= direct_grpc(env, known["coordinator_host"], across_tpu_hosts=across_tpu_hosts)
        command = self.command and tuple(placeholders.expand(word, known) for word in self.command)
        return WorkerPlan(info, env, parts, command, self.allocator)


def _settings(resolved: Resolved, node_env: Mapping[str, str], groups: tuple[str, ...]) -> list[EnvSetting]:
    cluster, given = resolved.config.cluster, for_groups(resolved.environment, groups)
    jemalloc = allocator_of(resolved.config.allocator, given).kind == "jemalloc"
    given = [setting for setting in given if is_variable(setting.name) and (jemalloc or not setting.policy)]
    profile = [
        EnvSetting(entry.name, entry.value, f"{cluster.accelerator} profile", Layer.PROFILE)
        for entry in with_pinned_limit(entries_for(resolved.config), resolved)
    ]
    touched = {setting.name for setting in (*given, *profile)}
    node = [
        EnvSetting(name, MASK if looks_secret(name) else text, "node", Layer.NODE)
        for name, text in sorted(node_env.items())
        if name in touched or name.startswith(_RECORDED_PREFIXES)
    ]
    weaker = [setting for setting in given if setting.layer < Layer.PROFILE]
    return [*weaker, *profile, *node, *(setting for setting in given if setting.layer > Layer.NODE)]


def _placement_variables(cluster: ClusterConfig, info: RankInfo) -> dict[str, str]:
    if cluster.profile.platform == "gpu":
        first = info.local_rank * cluster.devices_per_rank
        return {"CUDA_VISIBLE_DEVICES": info.gpus or ",".join(map(str, range(first, first + cluster.devices_per_rank)))}
    if cluster.slices == 1:
        return {}
    slice_id = info.node_rank * cluster.slices // cluster.nodes
    values = "{grug.coordinator_host}", _MEGASCALE_PORT, str(cluster.slices), str(slice_id)
    return dict(zip(MEGASCALE_VARIABLES, values, strict=True))


def _rank_values(info: RankInfo) -> dict[str, str]:
    known = {name: str(getattr(info, name)) for name in ("rank", "world_size", "local_rank", "node_rank")}
    if info.coordinator is not None:
        host, _, port = info.coordinator.rpartition(":")
        known |= {"coordinator": info.coordinator, "coordinator_host": host.strip("[]"), "coordinator_port": port}
    return known


def _varies(part: Part) -> bool:
    return part.layer in _EXPANDED_LAYERS and placeholders.has_placeholder(part.text)


def _expanded(part: Part, known: Mapping[str, str]) -> Part:
    value, text = placeholders.expand(part.value or "", known), placeholders.expand(part.text, known)
    return Part(part.key, value, part.origin, part.overrode, text, part.layer, part.group)


def without_launching_shell(environ: Mapping[str, str], resolved: Resolved) -> dict[str, str]:
    """The launcher's environment, for use as that of a node on the same machine.

    Variables that the shell layer captures are left out, so that a resume from another shell gets the stored values.
    So are secrets, and the variables that may never reach a worker.
    """
    named = {*resolved.config.env_from_shell, *resolved.secrets, *alerts_of(resolved.config).url_from}
    return {name: text for name, text in environ.items() if not (is_captured(name) or is_banned(name) or name in named)}
