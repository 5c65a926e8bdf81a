"""This rank's part in restoring a checkpoint."""

import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from grug.checkpoint import tracked
from grug.checkpoint.arrays import reader
from grug.checkpoint.arrays.manifest import Damaged, read_manifest
from grug.config.schema import LaunchConfig
from grug.protocol import Notice, Offer, Retrying, WantCheckpoint
from grug.storage import Store, open_store
from grug.storage.notices import RetryNotices
from grug.worker.abstract_state import describe
from grug.worker.link import Link

_READS_AT_ONCE = 16


@dataclass(frozen=True)
class Restored:
    """Where training goes on from. `tracked` has this rank's states for `worker.track`, by name."""

    step: int
    state: Any
    tracked: dict[str, Any]


def restore(link: Link, init_state: Callable[[], Any], mesh: Mesh, config: LaunchConfig, rank: int) -> Restored:
    """Restore the checkpoint that the gang agrees on, or return step 0 and a fresh state.

    The launcher offers checkpoints, newest first, until every rank has read the same one without finding damage.
    """
    offers: queue.SimpleQueue[Offer] = queue.SimpleQueue()
    link.on(Offer, offers.put)
    link.send(WantCheckpoint())
    tried, abstract_state, state, extra = False, None, None, None
    while (offer := offers.get()).key is not None:
        # What the last offer gave is dropped first, so that memory never holds two states.
        state = None
        if not tried:
            tried, abstract_state = True, describe(init_state, mesh)
        notices = RetryNotices(lambda text: link.send(Retrying(text)))
        store = open_store(str(offer.run_dir)).within(config.faults.start_timeout, notices)
        try:
            state = reader.restore(
                store, offer.key, abstract_state, staging_bytes=config.checkpoint.staging_per_process, mesh=mesh
            )
            saved_ranks = read_manifest(store, offer.key).world_size
            extra = reader.read_extra(store, offer.key, rank % saved_ranks) if offer.step else None
            resized = extra and rank == 0 and saved_ranks != config.cluster.world_size
            states_differ = resized and not _tracked_states_equal(store, offer.key, saved_ranks)
        except Damaged as damage:
            link.send(WantCheckpoint(damage=str(damage)))
            continue
        if states_differ:
            link.send(
                Notice(
                    f"worker.track saved differing states of {saved_ranks} ranks, and this run has "
                    f"{config.cluster.world_size}. Rank r gets that of rank r % {saved_ranks}."
                )
            )
        link.send(WantCheckpoint())
    # Otherwise the allocator would keep the pages of the freed read buffers just when compiling needs memory.
    link.release_freed_memory()
    return Restored(offer.step, state if tried else init_state(), tracked.decode(extra))


def _tracked_states_equal(store: Store, key: str, ranks: int) -> bool:
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return len(set(pool.map(lambda rank: hash(reader.read_extra(store, key, rank)), range(ranks)))) == 1
