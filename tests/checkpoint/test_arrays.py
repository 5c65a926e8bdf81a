import collections
import dataclasses
import errno
import gc
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import tracemalloc
import weakref
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import PATIENCE
from support.s3 import s3, s3_server  # noqa: F401

from grug.checkpoint.arrays import grid, manifest, transfer
from grug.checkpoint.arrays.manifest import Damaged, Receipt
from grug.checkpoint.arrays.reader import read_extra, restore
from grug.checkpoint.arrays.writer import Writer
from grug.errors import ConfigError, StorageError
from grug.storage import open_store

MIB = 1 << 20
PROGRAMS = Path(__file__).parent / "programs"
Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    name: str = dataclasses.field(default="layer", metadata={"static": True})


def on(*spec, mesh=(2, 2), kind=None):
    devices = np.array(jax.devices()[: mesh[0] * mesh[1]]).reshape(mesh)
    return NamedSharding(Mesh(devices, ("x", "y")), P(*spec), memory_kind=kind)


def numbers(*shape, sharding=None, dtype=np.float32):
    values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    return values if sharding is None else jax.device_put(values, sharding)


def like(tree):
    def abstract(leaf):
        traced = jax.eval_shape(lambda: jnp.asarray(leaf) if not isinstance(leaf, jax.Array) else leaf)
        sharding = leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None
        return jax.ShapeDtypeStruct(traced.shape, traced.dtype, sharding=sharding)

    return jax.tree.map(abstract, tree)


def save(store, tree, *, key="c", staging=1 << 30, extra=None, rank=0, world_size=1):
    outcomes = []
    writer = Writer(store, rank=rank, world_size=world_size, staging_bytes=staging)
    writer.save(key, tree, extra=extra, on_done=outcomes.append)
    writer.wait()
    (outcome,) = outcomes
    return outcome


def round_trip(store, tree, target=None, staging=1 << 30):
    outcome = save(store, tree, staging=staging)
    assert isinstance(outcome, Receipt), outcome
    return restore(store, "c", like(tree) if target is None else target, staging_bytes=staging)


def plain(leaf):
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b), path
        assert (plain(a).dtype, plain(a).shape) == (plain(b).dtype, plain(b).shape), path
        assert plain(a).tobytes() == plain(b).tobytes(), path
        if isinstance(b, jax.Array):
            assert (jax.typeof(a), a.committed, a.sharding) == (jax.typeof(b), b.committed, b.sharding), path


def training_state():
    params = {"embed": numbers(8, 6, sharding=on("x", "y")), "net/linear": Layer(numbers(4, 3, sharding=on("y")))}
    return {
        "params": params,
        "opt": optax.adamw(1e-3).init(params),
        "half": numbers(8, 2, sharding=on(("x", "y")), dtype=jnp.bfloat16),
        "pair": Pair(None, [(), {}, [], jnp.arange(3)]),
        "step": 7,
        "rng": jax.random.key(3),
        "host": numbers(5, dtype=np.int32),
    }


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(grid, "CHUNK_BYTES", 256)


@pytest.fixture
def collector_off():
    gc.disable()
    yield
    gc.enable()


def test_every_kind_of_leaf_comes_back_as_it_was(store):
    tree = training_state() | {
        "python": [True, -3, 0.1, float("inf"), 1j],
        "numpy": [np.float64(0.1), np.bool_(True), np.array(3), numbers(3, 4, dtype=np.float64).T],
        "types": [numbers(6, sharding=on("x"), dtype=d) for d in (bool, jnp.int4, jnp.float8_e4m3fn, np.complex64)],
        "weak": [jnp.asarray(1.5), jax.device_put(jnp.asarray(2), on()), jax.device_put(jnp.full(4, 1.0), on("x"))],
        "weak_pinned": jax.device_put(jnp.asarray(2), on(kind="pinned_host")),
        "empty": [np.zeros((0, 3)), jnp.zeros((2, 0)), jax.device_put(np.zeros((4, 0), np.float32), on("x"))],
        "keys": [jax.device_put(jax.random.split(jax.random.key(1), 4), on("x")), jax.random.key(2, impl="rbg")],
        "pinned": numbers(8, 4, sharding=on("x", kind="pinned_host")),
    }
    assert_same(round_trip(store, tree), tree)


@pytest.mark.parametrize(
    "tree",
    [
        {"a.b": 1, "a": {"b": 2}},
        {"a": 1, "a/zarr.json": 2, "a/c": 3},
        {"../out": 1, "/abs": 2, "": 3, ".": 4, "nul\0\n": 5, "\udc80": 6, "é %2E~": 7},
        {"_grug": 1, "_METADATA": 2, "commit_success": {"txt": 3}, "_grug/commit.json": 4},
        collections.OrderedDict([(1, 1), ("1", 2), ("1~2", 3), ((1, 2), 4)]),
        {"k" * 300 + "a": 1, "k" * 300 + "b": 2},
        5,
        {},
        None,
    ],
)
def test_odd_keys_neither_collide_nor_leave_the_checkpoint(store, tree):
    assert_same(round_trip(store, tree), tree)
    assert store.list("") == ["c"]
    assert set(store.list("c/_grug")) == {"checksums", "extra", "manifest.json"}


@pytest.mark.parametrize("staging", [100, 1 << 30])
@pytest.mark.parametrize(
    "target", [on(None, ("x", "y")), on("x", mesh=(3, 1)), on(), on("y", "x", kind="pinned_host"), None]
)
def test_restores_onto_another_mesh(store, small_chunks, target, staging):
    tree = [numbers(12, 8, 7, sharding=on("x", "y"))]
    (got,) = round_trip(store, tree, [jax.ShapeDtypeStruct((12, 8, 7), np.float32, sharding=target)], staging)
    np.testing.assert_array_equal(got, numbers(12, 8, 7))
    assert got.sharding == target or target is None


@pytest.mark.parametrize("kind", ["device", "pinned_host"])
def test_the_accelerator_path_cuts_shards_where_they_are(store, small_chunks, monkeypatch, kind):
    monkeypatch.setattr(transfer, "is_viewable", lambda source: False)
    tree = [numbers(12, 40, sharding=on("x", kind=kind)), numbers(2, sharding=on(kind=kind))]
    assert_same(round_trip(store, tree), tree)


@pytest.mark.parametrize("kind", ["device", "pinned_host"])
def test_the_accelerator_path_cuts_the_arrays_of_a_mesh_of_one_device(store, small_chunks, monkeypatch, kind):
    # There the shard of a computed array keeps the array's NamedSharding, which suits no array of another rank.
    monkeypatch.setattr(transfer, "is_viewable", lambda source: False)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
    sharding = jax.NamedSharding(mesh, jax.P("x", None), memory_kind=kind)
    tree = [jax.jit(lambda x: x, out_shardings=sharding)(numbers(12, 40, sharding=sharding))]
    assert_same(round_trip(store, tree), tree)
    assert_same(restore(store, "c", like(tree), staging_bytes=512), tree)


@pytest.mark.parametrize(("kind", "copies", "cuts"), [("device", 0, True), ("pinned_host", 1, False)])
def test_a_gpus_array_is_staged_with_no_second_copy(store, small_chunks, monkeypatch, kind, copies, cuts):
    """From a device, JAX's own host copy is staged. From pinned memory, each chunk is copied out of a view."""
    tree = [numbers(12, 40, sharding=on("x", kind=kind))]
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "_platform", lambda source: "gpu")
        patch.setattr(transfer, "_slicer", slicer := mock.Mock(wraps=transfer._slicer))
        patch.setattr(transfer, "copy_out", copy_out := mock.Mock(wraps=transfer.copy_out))
        patch.setattr(np, "copyto", copyto := mock.Mock(wraps=np.copyto))
        save(store, tree)
    assert copy_out.call_count > 4
    assert (copyto.call_count, slicer.called) == (copies * copy_out.call_count, cuts)
    assert_same(restore(store, "c", like(tree), staging_bytes=1 << 20), tree)


def test_an_ambient_mesh_does_not_reach_the_work_on_single_devices(store, small_chunks):
    lone_key = jax.device_put(jax.random.key(3), jax.devices()[1])
    tree = {"large": numbers(64, 64, sharding=on("x", "y")), "key": lone_key}
    wanted = like(tree)
    with jax.set_mesh(tree["large"].sharding.mesh):
        restored = round_trip(store, tree, wanted, staging=1024)
    np.testing.assert_array_equal(restored["large"], tree["large"])
    assert restored["key"] == lone_key


def test_a_chunk_leaves_the_page_cache_only_once_all_of_it_is_read(store, monkeypatch):
    monkeypatch.setattr(store, "uncache", (dropped := []).append)
    columns = [jax.ShapeDtypeStruct((16, 16), np.float32, sharding=on(None, "x"))]
    round_trip(store, [numbers(16, 16, sharding=on("x"))], columns, staging=512)
    assert dropped == []
    restore(store, "c", columns, staging_bytes=MIB)
    assert sorted(dropped) == ["c/0/c.0.0", "c/0/c.1.0"]


def test_the_state_may_be_donated_and_changed_as_soon_as_save_returns(store, monkeypatch):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    tree = {"device": step(numbers(512, 512, sharding=on("x"))), "host": numbers(1000)}
    target, address = like(tree), tree["device"].addressable_data(0).unsafe_buffer_pointer()
    stepped, upload = threading.Event(), store.upload
    monkeypatch.setattr(store, "upload", lambda *arguments: stepped.wait(PATIENCE) and upload(*arguments))
    writer = Writer(store, rank=0, world_size=1, staging_bytes=1 << 30)
    writer.save("c", tree, extra=None, on_done=lambda outcome: None)
    assert step(tree["device"]).addressable_data(0).unsafe_buffer_pointer() == address
    tree["host"][:] = 0
    stepped.set()
    writer.wait()
    got = restore(store, "c", target, staging_bytes=1 << 30)
    np.testing.assert_array_equal(got["host"], numbers(1000))
    np.testing.assert_array_equal(got["device"], numbers(512, 512) + 1)


def test_a_restored_array_is_donated_without_a_copy(store):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    for array in round_trip(store, [numbers(1024, 64 + n, sharding=on("x")) for n in range(4)]):
        address = array.addressable_data(0).unsafe_buffer_pointer()
        assert step(array).addressable_data(0).unsafe_buffer_pointer() == address


def traced_peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("length", [8 * MIB, 8_388_617], ids=["many chunks", "one chunk of prime length"])
def test_host_copies_stay_within_the_staging_bound(store, monkeypatch, length):
    monkeypatch.setattr(grid, "CHUNK_BYTES", MIB)
    tree = [numbers(length, sharding=on(mesh=(1, 1)), dtype=np.int32)]
    assert 2 * MIB < traced_peak(lambda: save(store, tree, staging=4 * MIB)) < 4.5 * MIB
    assert_same(restore(store, "c", like(tree), staging_bytes=4 * MIB), tree)


def test_restore_passes_a_large_shard_through_a_small_window(store, monkeypatch):
    monkeypatch.setattr(grid, "CHUNK_BYTES", MIB)
    tree = [numbers(8 * MIB, sharding=on(mesh=(1, 1)))]
    save(store, tree)
    target = like(tree)
    assert traced_peak(lambda: restore(store, "c", target, staging_bytes=4 * MIB)) < 8 * MIB


def assert_released(store, monkeypatch, staging, expected):
    copies, copy_out = [], transfer.copy_out

    def watched(*arguments):
        copy = copy_out(*arguments)
        copies.append(weakref.ref(copy.base))
        return copy

    monkeypatch.setattr(transfer, "copy_out", watched)
    before = {id(array) for array in jax.live_arrays()}
    tree = [jnp.array(numbers(512, 512, sharding=on("x", "y"))), np.ones(100_000)]
    leaves = [weakref.ref(leaf) for leaf in tree]
    seen = []
    writer = Writer(store, rank=0, world_size=1, staging_bytes=staging)
    writer.save("c", tree, extra=None, on_done=lambda outcome: seen.append((outcome, [c() is None for c in copies])))
    del tree
    writer.wait()
    ((outcome, freed),) = seen
    assert isinstance(outcome, expected)
    assert all(freed)
    assert [leaf() for leaf in leaves] == [None, None]
    assert {id(array) for array in jax.live_arrays()} <= before
    return outcome, len(freed)


@pytest.mark.parametrize("staging", [100_000, 1 << 30])
def test_a_finished_save_holds_no_buffer(store, monkeypatch, collector_off, staging):
    assert assert_released(store, monkeypatch, staging, Receipt)[1]


@pytest.mark.parametrize("staging", [100_000, 1 << 30])
def test_a_save_to_a_full_disk_reports_it_and_holds_no_buffer(store, monkeypatch, collector_off, staging):
    def full(descriptor, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "write", full)
    error, copies = assert_released(store, monkeypatch, staging, StorageError)
    assert copies
    assert "No space left" in str(error)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16, np.complex64, jnp.float8_e5m2])
def test_the_receipt_names_arrays_that_are_not_finite(store, dtype):
    largest = jnp.finfo(dtype).max
    tree = {name: np.array([1, float(name)]).astype(dtype) for name in ("inf", "-inf", "nan", "-nan")}
    receipt = save(store, tree | {"sound": np.array([largest, -largest], dtype), "best": float("inf")})
    assert receipt.non_finite == ("['-inf']", "['-nan']", "['inf']", "['nan']")
    assert receipt.bytes == sum(file.stat().st_size for file in Path(store.url).rglob("*") if file.is_file())


def test_leaves_that_cannot_be_saved_are_named_before_anything_is_written(store):
    donated = jnp.ones(3)
    donated.delete()
    tree = {"text": "hi", "nested": [np.array(["a"]), 2**70, np.ma.array([1])], "donated": donated, "fine": 1}
    with pytest.raises(ConfigError) as caught:
        save(store, tree)
    names = [problem.split()[4] for problem in caught.value.problems]
    assert names == ["['donated']:", "['nested'][0]:", "['nested'][1]:", "['nested'][2]:", "['text']:"]
    assert store.list("") == []


def test_a_different_tree_is_refused_with_every_difference(store):
    save(store, {"shape": jnp.ones(2), "dtype": jnp.ones(2), "gone": 1, "same": 1})
    target = like({"shape": jnp.ones(3), "dtype": jnp.ones(2, jnp.bfloat16), "new": 1, "same": 1})
    with pytest.raises(ConfigError) as caught:
        restore(store, "c", target, staging_bytes=MIB)
    assert [problem.strip() for problem in caught.value.problems[1:]] == [
        "['new']: not in the checkpoint",
        "['gone']: only in the checkpoint",
        "['dtype']: saved as float32[2], now bfloat16[2]",
        "['shape']: saved as float32[2], now float32[3]",
    ]


def flip(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("harm", [None, flip, lambda data: data[:-1], lambda data: b"", lambda data: data + b" "])
def test_damage_to_any_file_is_found_and_named(store, harm):
    tree = {"w": numbers(4, 4, sharding=on("x")), "zeros": np.zeros(3), "step": 1}
    save(store, tree, extra=b"position")
    files = [file for file in Path(store.url).rglob("*") if file.is_file()]
    assert len(files) == 13
    target = like(tree)
    for file in files:
        sound = file.read_bytes()
        file.unlink() if harm is None else file.write_bytes(harm(sound))
        with pytest.raises(Damaged, match=str(file)):
            restore(store, "c", target, staging_bytes=MIB)
            read_extra(store, "c", 0)
        file.write_bytes(sound)


def test_a_sound_chunk_from_another_step_is_damage(store):
    save(store, {"w": np.zeros(4)}, key="old")
    save(store, {"w": np.ones(4)})
    shutil.copy(store.path("old/w/c.0"), store.path("c/w/c.0"))
    with pytest.raises(Damaged, match=r"w/c\.0"):
        restore(store, "c", {"w": np.ones(4)}, staging_bytes=MIB)


def test_a_newer_format_is_not_taken_for_damage(store):
    store.write(f"c/{manifest.MANIFEST}", manifest.seal({"format": 2}))
    with pytest.raises(ConfigError, match="Upgrade grug"):
        restore(store, "c", {}, staging_bytes=MIB)


def test_each_rank_gets_its_own_extra_and_rank_0_s_local_values(store):
    extras = [b"\0zero", None, b""]
    for rank in (2, 0, 1):
        save(store, {"n": 10 + rank}, extra=extras[rank], rank=rank, world_size=3)
    assert [read_extra(store, "c", rank) for rank in range(4)] == [*extras, None]
    assert restore(store, "c", {"n": 0}, staging_bytes=MIB) == {"n": 10}


@pytest.mark.slow
def test_stock_orbax_restores_with_a_target_and_without(store):
    import orbax.checkpoint as ocp

    tree = training_state()
    save(store, tree)
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) if isinstance(x, jax.Array) else x, tree
    )
    got = ocp.StandardCheckpointer().restore(store.path("c"), target)
    assert got["params"]["embed"].sharding == on("x", "y")
    assert got["rng"].dtype == tree["rng"].dtype
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(plain(a), plain(b)), got, tree)

    odd = {
        "a.b.0": numbers(2),
        "a": {"b": [numbers(3, dtype=bool), numbers(2, dtype=np.complex64)]},
        "half": tree["half"],
    }
    odd |= {"empty": np.zeros((0, 2)), "small": [numbers(4, dtype=d) for d in (jnp.int4, jnp.float8_e4m3fn)]}
    save(store, odd, key="odd")
    odd["a%2Eb%2E0"] = odd.pop("a.b.0")
    jax.tree.map(np.testing.assert_array_equal, ocp.PyTreeCheckpointer().restore(store.path("odd")), odd)


@pytest.mark.slow
@pytest.mark.parametrize("staging", [100_000, 1 << 30])
def test_saves_and_restores_on_s3(s3, staging):  # noqa: F811
    store = open_store(s3.url)
    tree = {"big": numbers(1024, 1024, sharding=on("x")), "a b+é?#%": 3}
    assert_same(round_trip(store, tree, staging=staging), tree)
    store.delete("c/big/c.1.0")
    with pytest.raises(Damaged, match=r"s3://.*big/c\.1\.0 is missing"):
        restore(store, "c", like(tree), staging_bytes=staging)


@pytest.mark.slow
def test_an_s3_outage_is_not_damage_and_holds_no_buffer(s3, monkeypatch, collector_off):  # noqa: F811
    monkeypatch.setattr("grug.storage.s3.PATIENCE_SECONDS", 0.3)
    store = open_store(s3.url)
    with s3.outage():
        assert assert_released(store, monkeypatch, 1 << 30, StorageError)[1]
        assert_released(store, monkeypatch, 100_000, StorageError)
        with pytest.raises(StorageError):
            restore(store, "c", {}, staging_bytes=MIB)


@pytest.mark.slow
def test_two_processes_resume_from_one_and_split_the_writing(store):
    tree = dict.fromkeys(("sharded", "replicated", "partly"), numbers(2048, 1024, sharding=on("y")))
    tree |= {"rng": jax.random.key(5), "weak": jnp.asarray(4), "local": jnp.arange(3)}
    save(store, tree, key="one")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, PROGRAMS / "restore_and_save.py", store.url, str(port)]
    processes = [subprocess.Popen([*command, str(n)], env=env, stdout=subprocess.PIPE, text=True) for n in range(2)]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert [json.loads(output.splitlines()[-1]) for output in outputs] == pytest.approx([12 * MIB] * 2, rel=0.01)
    assert_same(restore(store, "two", like(tree), staging_bytes=1 << 30), tree)


def test_a_host_value_given_a_sharding_becomes_what_jit_would_make_of_it(store):
    tree = {"step": 3, "rate": 0.5, "done": False, "table": np.arange(4.0)}
    expected = jax.jit(lambda tree: tree, out_shardings=on())(tree)
    assert_same(round_trip(store, tree, like(expected)), expected)
