"""Device memory against its limit: from the device's compiler where that can show it, and otherwise estimated."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from grug.config.sizes import resized
from grug.config.units import size
from grug.errors import ConfigError
from grug.fit.estimate import Item, estimate
from grug.fit.gpu import NotCompiled, compiled_bytes
from grug.fit.tpu import compile_step
from grug.planning.plan import Plan

_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_JAX_DEFAULT_FRACTION = 0.75
_ITEMS_SHOWN = 5


@dataclass(frozen=True)
class Fit:
    """The answer of `grug plan --fit`."""

    method: Literal["compiled", "estimate"]
    device_bytes: int
    device_limit_bytes: int
    basis: str
    """Where the two figures come from."""
    items: tuple[Item, ...]
    """Always worked out from shapes, so they do not sum to a compiled figure."""
    compiler_error: str | None = None

    @property
    def fits(self) -> bool:
        # The compiler's error rounds its figure, so the refusal itself decides.
        return self.compiler_error is None and self.device_bytes <= self.device_limit_bytes

    def to_json(self) -> dict[str, Any]:
        return {"fits": self.fits} | asdict(self)

    def lines(self) -> list[str]:
        share = self.device_bytes / self.device_limit_bytes
        verdict = "fits" if self.fits else "does not fit"
        figures = f"{size(self.device_bytes)} of {size(self.device_limit_bytes)} ({share:.0%})"
        return [f"Memory of each device, {self.method}: {figures}, which {verdict}", f"  {self.basis}"]

    @property
    def problem(self) -> str | None:
        if self.fits:
            return None
        need = "needs an estimated" if self.method == "estimate" else "needs"
        shown = self.items[:_ITEMS_SHOWN]
        names = max(len(item.name) for item in shown)
        return "\n".join(
            [
                f"The run does not fit: a step {need} {size(self.device_bytes)} on each device, "
                f"which has {size(self.device_limit_bytes)}.",
                *([f"The compiler says: {self.compiler_error}"] if self.compiler_error else []),
                "The largest items, estimated from their shapes, and what shrinks each:",
                *(
                    f"  {i.name:{names}}  {size(i.bytes):>10}  {', '.join(i.shrink) or 'a smaller model'}"
                    for i in shown
                ),
            ]
        )


def check_fit(planned: Plan, nodes: int | None = None) -> Fit:
    """With `nodes`, for that one of the gang's smaller sizes."""
    resolved = planned.resolved if nodes is None else resized(planned.resolved, nodes)
    config = resolved.config
    cluster, profile = config.cluster, config.cluster.profile
    if config.run.command is not None:
        raise ConfigError(
            "--fit sizes the built-in trainer's step, and cannot see inside run.command. Leave out one or the other."
        )
    if profile.device_memory is None:
        raise ConfigError(
            f"--fit checks an accelerator's memory, and cluster.accelerator is {cluster.accelerator}. Name a GPU or a "
            "TPU there. On CPU, the forecast of host memory in plain `grug plan` is the one that counts."
        )
    items = tuple(estimate(config, resolved.mesh))
    if profile.platform == "tpu":
        step = compile_step(resolved, planned.workers[0].env)
        slices = f"{cluster.slices} slices of " if cluster.slices > 1 else ""
        basis = f"The TPU compiler's figures for {slices}{cluster.accelerator} {cluster.topology}."
        return Fit("compiled", step.device_bytes, step.device_limit_bytes, basis, items, step.refusal)
    fraction, reason = _pool_fraction(planned.workers[0].env)
    limit = math.ceil(profile.device_memory * fraction)
    of_limit = f"The limit is {fraction:.0%} of the {cluster.accelerator}'s {size(profile.device_memory)} ({reason})."
    try:
        needed = compiled_bytes(resolved, planned.workers[0].env)
    except NotCompiled as cause:
        basis = f"Worked out from shapes ({cause}). {of_limit}"
        return Fit("estimate", sum(item.bytes for item in items), limit, basis, items)
    return Fit(
        "compiled", needed, limit, f"The CUDA compiler's figure, less its libraries' workspaces. {of_limit}", items
    )


def _pool_fraction(env: Mapping[str, str]) -> tuple[float, str]:
    """The share of a GPU that JAX may use, and why."""
    given = [name for name in _FRACTION_VARIABLES if env.get(name)]
    if len(given) > 1:
        raise ConfigError(f"JAX refuses {given[0]} beside {given[1]}. Set env.{given[1]}=null.")
    if env.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
        return 1.0, "the platform allocator has no pool"
    if not given:
        return _JAX_DEFAULT_FRACTION, "JAX's default XLA_PYTHON_CLIENT_MEM_FRACTION"
    name = given[0]
    try:
        fraction = float(env[name])
    except ValueError:
        fraction = math.nan
    if not fraction > 0:
        raise ConfigError(f"{name}={env[name]} is not a share of a GPU's memory. Use a number such as 0.9.")
    # More than the whole asks for unified memory, which spills to the host.
    return min(fraction, 1.0), name
