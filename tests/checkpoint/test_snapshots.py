"""A snapshot's bytes: what comes back from them, and the checkpoint that they become."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.meshes import mesh_of
from support.snapshots import take

from grug.checkpoint.arrays import grid
from grug.checkpoint.arrays.from_snapshot import SnapshotReader
from grug.checkpoint.arrays.leaves import FlatTree
from grug.checkpoint.arrays.manifest import Damaged
from grug.checkpoint.arrays.writer import Writer
from grug.storage import open_store
from grug.worker.abstract_state import describe_values


def on(*spec, kind=None):
    return jax.NamedSharding(mesh_of(data=2, expert=2), jax.P(*spec), memory_kind=kind)


def numbers(shape, sharding, dtype=np.float32):
    return jax.device_put((np.arange(np.prod(shape)) % 251).reshape(shape).astype(dtype), sharding)


@pytest.fixture
def state(monkeypatch):
    # Small enough that the prime axis below is cut along its second dimension.
    monkeypatch.setattr(grid, "CHUNK_BYTES", 1 << 12)
    return {
        "rows": numbers((256, 1024), on("expert")),
        "columns": numbers((64, 96), on(None, ("data", "expert")), jnp.bfloat16),
        "prime": numbers((101, 64), on()),
        "offloaded": numbers((8, 512), on("data", kind="pinned_host")),
        "one device": jnp.arange(2048.0),
        "empty": jnp.zeros((0, 3)),
        "key": jax.random.key(3),
        "host": np.arange(2048, dtype=np.int16),
        "count": 7,
    }


def contents(state):
    plain = state | {"key": jax.random.key_data(state["key"])}
    return {
        name: (type(leaf), getattr(leaf, "sharding", None), np.asarray(leaf).dtype, np.asarray(leaf).tolist())
        for name, leaf in plain.items()
    }


def test_a_state_comes_back_exactly_and_shares_nothing_with_the_snapshot(state):
    snapshot, diverged, memory = take(state, extra=b"loader")
    reader = SnapshotReader(snapshot, describe_values(state), None)
    restored = reader.restore()
    memory[:] = 255
    assert (contents(restored), reader.extra, diverged) == (contents(state), b"loader", ())


def test_a_leaf_comes_back_split_as_the_steps_left_it():
    snapshot, *_ = take({"w": numbers((8, 8), on("expert"))})
    like = FlatTree.of({"w": jax.ShapeDtypeStruct((8, 8), np.float32, sharding=on())})
    assert SnapshotReader(snapshot, like, None).restore()["w"].sharding == on("expert")


def test_a_changed_bit_anywhere_is_found_before_anything_is_restored(state):
    snapshot, _, memory = take(state, extra=b"loader")
    files = [part for name, part in snapshot.index.files.items() if name.startswith("_grug/")]
    for part in [*list(snapshot.index.chunks.values())[::23], *files]:
        memory[part.offset + part.size // 2] ^= 1
        with pytest.raises(Damaged, match="fails its checksum"):
            SnapshotReader(snapshot, describe_values(state), None)
        memory[part.offset + part.size // 2] ^= 1


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_a_value_that_is_not_finite_is_found(value, dtype):
    state = {"good": jnp.ones(5), "bad": numbers((64, 64), on("expert"), dtype).at[63, 5].set(value)}
    assert take(state)[1] == ("['bad']",)


def test_a_stored_snapshot_has_the_very_files_of_an_ordinary_save(state, tmp_path):
    store, receipts = open_store(str(tmp_path)), []
    writer = Writer(store, rank=0, world_size=1, staging_bytes=1 << 24)
    writer.save("saved", state, extra=b"loader", on_done=receipts.append)
    writer.wait()
    snapshot, _, memory = take(state, extra=b"loader")

    assert snapshot.store(store, "stored", verify=True) == receipts[0].bytes

    def files(key):
        # The checksums are listed in the order in which the threads finished.
        paths = (path for path in (tmp_path / key).rglob("*") if path.is_file() and path.parent.name != "checksums")
        return {path.relative_to(tmp_path / key): path.read_bytes() for path in paths}

    assert files("stored") == files("saved")
    memory[next(iter(snapshot.index.chunks.values())).offset] ^= 1
    with pytest.raises(Damaged):
        snapshot.store(store, "again", verify=True)
