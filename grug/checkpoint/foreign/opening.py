"""Opens, in a worker, the checkpoint that `layouts.locate` found."""

from grug.checkpoint.arrays.manifest import Damaged
from grug.checkpoint.foreign.layouts import require_reader
from grug.checkpoint.foreign.source import ForeignSource
from grug.config.schema import LaunchConfig
from grug.storage import open_store
from grug.storage.retry import OnRetry


def open_source(format: str, url: str, config: LaunchConfig, on_retry: OnRetry | None = None) -> ForeignSource:
    require_reader(url)
    # These import Orbax, which is an extra.
    from grug.checkpoint.foreign import from_levanter, from_orbax
    from grug.checkpoint.foreign.zarr_source import ZarrSource

    store = open_store(url).within(config.faults.start_timeout, on_retry)
    if format == "orbax":
        stored = from_orbax.stored_arrays(store, config.run.init_only)
    else:
        stored = from_levanter.stored_arrays(store)
    if not stored:
        raise Damaged(
            f"{url} holds no arrays. If the run that wrote it is still going, it may have deleted that step: stop "
            "it or copy a step elsewhere, and launch again."
        )
    return ZarrSource(store, stored, config.checkpoint.staging_per_process)
