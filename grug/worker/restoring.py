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
from grug.protocol import Notice, Offer, WantCheckpoint
from grug.storage import Store, open_store
from grug.worker.abstract_state import describe
from grug.worker.link import Link

_READS_AT_ONCE = 16


@dataclass(frozen=True)
class Restored:
    step: int
    state: Any
    tracked: dict[str, Any]


def restore(link: Link, init_state: Callable[[], Any], mesh: Mesh, config: LaunchConfig, rank: int) -> Restored:
    """What the checkpoint that the gang agrees on holds, or step 0 and a fresh state."""
    offers: queue.SimpleQueue[Offer] = queue.SimpleQueue()
    link.on(Offer, offers.put)
    link.send(WantCheckpoint())
    tried, like, state, extra = False, None, None, None
    while (offer := offers.get()).key is not None:
        # What the last offer gave is dropped first, so that memory never holds two states.
        tried, like, state = True, like if tried else describe(init_state, mesh), None
        store = open_store(str(offer.run_dir))
        try:
            state = reader.restore(
                store, offer.key, like, staging_bytes=config.checkpoint.staging_per_process, mesh=mesh
            )
            ranks_then = read_manifest(store, offer.key).world_size
            extra = reader.read_extra(store, offer.key, rank % ranks_then) if offer.step else None
            regrouped = extra and rank == 0 and ranks_then != config.cluster.world_size
            unlike = regrouped and not _tracked_alike(store, offer.key, ranks_then)
        except Damaged as damage:
            link.send(WantCheckpoint(damage=str(damage)))
            continue
        if unlike:
            link.send(
                Notice(
                    f"worker.track saved differing states of {ranks_then} ranks, and this run has "
                    f"{config.cluster.world_size}. Rank r gets that of rank r % {ranks_then}."
                )
            )
        link.send(WantCheckpoint())
    # The allocator would keep the read buffers' pages just while compiling needs its own.
    link.release_freed_memory()
    return Restored(offer.step, state if tried else init_state(), tracked.decode(extra))


def _tracked_alike(store: Store, key: str, ranks: int) -> bool:
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return len(set(pool.map(lambda rank: hash(reader.read_extra(store, key, rank)), range(ranks)))) == 1
