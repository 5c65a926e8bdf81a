"""XLA's limit on a GPU process's pinned host memory, which offloaded state has to fit in."""

import math
from collections.abc import Mapping

from grug.config.env.layers import Part
from grug.config.profiles import PINNED_LIMIT, Entry
from grug.config.resolved import Resolved
from grug.config.units import size
from grug.hostmem.forecast import offloaded_bytes

# The variable says GB, and XLA takes it as GiB.
_UNIT = 2**30
_XLA_DEFAULT = 64
# Copies to and from the device are staged in the same pool, and the pool fragments. It grows only on demand.
# This is the margin that `hero` has under the limit of the run that it follows.
_HEADROOM = 1.48


def with_pinned_limit(entries: tuple[Entry, ...], resolved: Resolved) -> tuple[Entry, ...]:
    """A profile's entries, with a limit that holds what is offloaded. It is never below the profile's or XLA's own."""
    if resolved.config.cluster.profile.platform != "gpu" or not (
        needed := offloaded_bytes(resolved.config, resolved.mesh)
    ):
        return entries
    least = next((int(entry.value) for entry in entries if entry.name == PINNED_LIMIT), _XLA_DEFAULT)
    limit = Entry(PINNED_LIMIT, str(max(math.ceil(needed * _HEADROOM / _UNIT), least)), "the offloaded state must fit")
    return (*(entry for entry in entries if entry.name != PINNED_LIMIT), limit)


def pinned_warning(resolved: Resolved, env: Mapping[str, str], parts: Mapping[str, tuple[Part, ...]]) -> str | None:
    """For a worker's `env`, in which a stronger layer than the profile may have set the limit, or removed it."""
    text = env.get(PINNED_LIMIT, str(_XLA_DEFAULT))
    if resolved.config.cluster.profile.platform != "gpu" or not text.isdecimal():
        return None
    if (needed := offloaded_bytes(resolved.config, resolved.mesh)) <= int(text) * _UNIT:
        return None
    allowed = f"{PINNED_LIMIT} allows {text} GiB of pinned memory, and each process offloads {size(needed)}"
    return f"{parts[PINNED_LIMIT][0].origin}: {allowed}. Leave it unset, and grug works it out."
