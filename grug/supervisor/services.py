"""What a supervisor keeps from one attempt to the next, and offers to each worker."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from grug.rundir.stored_config import storage_env
from grug.storage import open_store
from grug.supervisor.compile_cache import DEFAULT_LIMIT, CompileCache
from grug.supervisor.setup import Setup
from grug.supervisor.snapshots import SnapshotKeeper


@dataclass
class Services:
    snapshots: SnapshotKeeper
    compile_cache: CompileCache | None = None


def open_compile_cache(setup: Setup, warn: Callable[[str], None]) -> CompileCache | None:
    recovery, info = setup.resolved.config.recovery, setup.rank_info
    if recovery.compile_cache == "off":
        return None
    store = open_store(recovery.cache_location or setup.directory.compile_cache(), storage_env(setup.resolved))
    # JAX's own setting, in which -1 means no limit.
    given = setup.env.get("JAX_COMPILATION_CACHE_MAX_SIZE", "").strip()
    limit = sys.maxsize if given == "-1" else int(given) if given.isdecimal() else DEFAULT_LIMIT
    return CompileCache(store, limit, info.rank, info.world_size, warn)
