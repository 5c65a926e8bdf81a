"""This rank's part in restoring a checkpoint."""

import gc
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from grug.checkpoint import tracked
from grug.checkpoint.arrays import reader
from grug.checkpoint.arrays.leaves import FlatTree
from grug.checkpoint.arrays.manifest import Damaged, read_manifest
from grug.config.schema import LaunchConfig
from grug.protocol import Notice, Offer, Retrying, WantCheckpoint
from grug.storage import Store, open_store
from grug.storage.notices import RetryNotices
from grug.worker.abstract_state import LEAKS, Untraceable, describe, describe_values
from grug.worker.exchange import exchange
from grug.worker.initial_state import InitialState
from grug.worker.leaks import call_watched
from grug.worker.link import Link

_READS_AT_ONCE = 16


@dataclass(frozen=True)
class Restored:
    """Where training goes on from. `tracked` has this rank's states for `worker.track`, by name."""

    step: int
    state: Any
    tracked: dict[str, Any]
    initial: InitialState


def restore(link: Link, init_state: Callable[[], Any], mesh: Mesh, config: LaunchConfig, rank: int) -> Restored:
    """Restore the checkpoint that the gang agrees on, or return step 0 and a fresh state.

    The launcher offers checkpoints, newest first, until every rank has read the same one without finding damage.
    """
    offers: queue.SimpleQueue[Offer] = queue.SimpleQueue()
    link.on(Offer, offers.put)
    link.send(WantCheckpoint())
    like, traceable, resume, state, extra = None, True, None, None, None
    while (offer := offers.get()).key is not None:
        # What the last offer gave is dropped first, so that memory never holds two states.
        state = None
        notices = RetryNotices(lambda text: link.send(Retrying(text)))
        storage = open_store(str(offer.run_dir))
        if like is None:
            traceable = _is_traceable(storage.within(config.faults.start_timeout, notices), offer.key)
            like, traceable = _abstract_state(link, init_state, mesh, rank, traceable)
        store = storage.within(config.faults.start_timeout, notices)
        try:
            state = reader.restore(
                store, offer.key, like, staging_bytes=config.checkpoint.staging_per_process, mesh=mesh
            )
            manifest = read_manifest(store, offer.key)
            resume, saved_ranks = manifest.resume, manifest.world_size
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
    if like is None:
        state, initial = InitialState.create(init_state)
    else:
        initial = InitialState(like, resume.sentinels if resume else {}, traceable)
    return Restored(offer.step, state, tracked.decode(extra), initial)


def _is_traceable(store: Store, key: str) -> bool:
    try:
        resume = read_manifest(store, key).resume
    except Damaged:
        # The restore reports it, once this rank has been through `init_state` with the others.
        return True
    return resume is None or resume.traceable


def _abstract_state(
    link: Link, init_state: Callable[[], Any], mesh: Mesh, rank: int, traceable: bool
) -> tuple[FlatTree, bool]:
    """What to restore into, and whether the next resume may trace `init_state`."""
    reason = None if traceable else LEAKS
    if traceable:
        try:
            like = describe(init_state, mesh)
        except Untraceable as error:
            reason = str(error)
    # A real call may run collectives, so all ranks make it or none does.
    if not (reasons := exchange("untraceable", reason)):
        return like, True
    if rank == 0:
        link.send(Notice(f"this resume calls init_state, which takes longer than tracing it, because {reasons[0]}"))
    state, leaks = call_watched(init_state)
    like = describe_values(state)
    # A model may be in a reference cycle, and must be gone before the restored one takes its memory.
    del state
    gc.collect()
    return like, not leaks


def _tracked_states_equal(store: Store, key: str, ranks: int) -> bool:
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return len(set(pool.map(lambda rank: hash(reader.read_extra(store, key, rank)), range(ranks)))) == 1
