"""The variables that an accelerator's profile sets for one config."""

from grug.config.hardware import experts_fit_nvlink, mesh_sizes
from grug.config.profiles import OVERLAP_LIMIT, Entry
from grug.config.schema import LaunchConfig
from grug.errors import ConfigError

_RAGGED_OVERLAP = Entry("XLA_FLAGS", f"{OVERLAP_LIMIT}=1", "ragged dispatch needs its collectives one at a time")
_OFFLOAD_OVERLAP = Entry("XLA_FLAGS", f"{OVERLAP_LIMIT}=1", "offloaded activations need collectives one at a time")


def uses_ragged_dispatch(config: LaunchConfig) -> bool:
    """Decided by the config and not by this machine, so that a laptop compiles the step that the cluster runs."""
    model, cluster = config.trainer.model, config.cluster
    if model.capacity_factor is not None or model.dropless_dispatch == "rounds":
        return False
    if model.dropless_dispatch == "auto":
        if cluster.profile.platform == "gpu":
            # It needs the least memory, but XLA may refuse a ragged collective that leaves an NVLink domain.
            return experts_fit_nvlink(cluster, mesh_sizes(config.mesh, cluster.devices))
        return cluster.devices / cluster.slices <= cluster.profile.ragged_chips
    # `ragged` is allowed on a slice above the profile's limit, since a later libtpu may compile for it.
    if not cluster.profile.ragged_chips:
        raise ConfigError(
            f"trainer.model.dropless_dispatch=ragged needs ragged collectives, which {cluster.accelerator} lacks. "
            "Use auto or rounds."
        )
    return True


def entries_for(config: LaunchConfig) -> tuple[Entry, ...]:
    """The profile's entries, with overlap of collectives turned off where the built-in trainer needs that."""
    profile = config.cluster.profile
    if config.run.command is not None:
        return profile.entries
    ragged = uses_ragged_dispatch(config)
    if profile.platform != "gpu" or not (ragged or config.offload.activations):
        return profile.entries
    others = (entry for entry in profile.entries if not entry.value.startswith(OVERLAP_LIMIT))
    return (*others, _RAGGED_OVERLAP if ragged else _OFFLOAD_OVERLAP)
