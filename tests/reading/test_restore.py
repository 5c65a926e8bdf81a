"""`grug.restore`."""

import collections
import enum
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.harness import ROOT
from support.meshes import mesh_of
from support.s3 import s3, s3_server  # noqa: F401
from support.saved_runs import save_in_run

import grug
from grug.checkpoint.arrays.loading import Loader
from grug.checkpoint.arrays.manifest import Damaged

MESH = mesh_of(expert=4)
ROWS, COLUMNS = (jax.NamedSharding(MESH, spec) for spec in (jax.P("expert"), jax.P(None, "expert")))
TABLE = np.arange(32, dtype=np.float32).reshape(4, 8)
Pair = collections.namedtuple("Pair", "left right")
Stage = enum.Enum("Stage", "WARM COOL")


def training_state(scale=1):
    params = {"table": jax.device_put(scale * TABLE, ROWS), "layers": [{"bias": jnp.full(2, n / 2)} for n in range(2)]}
    return {"params": params, "moments": optax.adam(0.1).init(params), "half": jnp.ones(2, jnp.bfloat16)}


def shapes(tree, dtype=None):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype or leaf.dtype), tree)


@pytest.fixture
def key(tmp_path):
    save_in_run(tmp_path, 2, training_state(2))
    return save_in_run(tmp_path, 3, training_state())


def test_a_state_comes_back_as_dicts_and_lists_of_numpy_arrays(tmp_path):
    state = {
        "pair": Pair(jax.device_put(TABLE, COLUMNS), (None, {}, (), np.float16(2))),
        "by_number": {7: 1.5, 1000: True},
        "odd": {"../a.b": np.zeros((0, 2)), 'it\'s "]["': 3},
        "rng": jax.random.key(3),
        "text": ["warm", Stage.COOL, jax.nn.gelu],
    }
    save_in_run(tmp_path, 1, state)
    expected = {
        "pair": {"left": TABLE, "right": [None, {}, [], np.float16(2)]},
        "rng": np.array([0, 3], np.uint32),
        "text": ["warm", "COOL", None],
    }
    restored = grug.restore(tmp_path)
    np.testing.assert_equal(restored, state | expected)
    assert list(map(type, jax.tree.leaves(restored))) == list(map(type, jax.tree.leaves(state | expected)))
    assert grug.restore(tmp_path, subtree="text.0") == "warm"
    assert list(grug.restore(tmp_path, subtree="odd.../a")) == ["b"]


def test_a_state_that_is_one_array_comes_back_as_one(tmp_path):
    save_in_run(tmp_path, 1, jnp.asarray(TABLE))
    assert np.array_equal(grug.restore(tmp_path), TABLE)
    assert np.array_equal(grug.restore(tmp_path, shapes(TABLE)), TABLE)


def test_a_run_gives_its_newest_checkpoint_or_that_of_a_step_or_a_path(tmp_path, key):
    older = tmp_path / key.replace("00003-", "00002-")
    for path, step, scale in [(tmp_path, None, 1), (tmp_path, np.int64(2), 2), (f"{older}/", None, 2)]:
        assert np.array_equal(grug.restore(path, step=step, subtree="params.table"), scale * TABLE)


def test_like_gives_the_structure_the_shardings_and_the_floating_types(tmp_path, key):
    like = shapes(training_state())
    like["params"]["table"] = jax.ShapeDtypeStruct((4, 8), jnp.bfloat16, sharding=COLUMNS)
    like["params"]["layers"][0]["bias"] = np.zeros(2)
    like["half"] = jax.ShapeDtypeStruct((2,), jnp.float32, sharding=grug.on_host(jax.NamedSharding(MESH, jax.P())))

    with pytest.warns(UserWarning, match="float32: half\n.*float64: params.layers.0\n.*bfloat16: params.table$"):
        state = grug.restore(tmp_path, like)

    table = state["params"]["table"]
    assert jax.tree.structure(state) == jax.tree.structure(like)
    assert (table.dtype, table.sharding, table.tolist()) == (jnp.bfloat16, COLUMNS, TABLE.tolist())
    assert (state["half"].dtype, state["half"].sharding.memory_kind) == (jnp.float32, "pinned_host")
    on_host, on_device = (layer["bias"] for layer in state["params"]["layers"])
    assert (type(on_host), on_host.dtype, isinstance(on_device, jax.Array)) == (np.ndarray, np.float64, True)


def test_like_may_come_from_eval_shape_under_a_mesh(tmp_path, key):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        like = jax.eval_shape(lambda: jnp.zeros((4, 8), out_sharding=jax.P(None, "x")))
        table = grug.restore(tmp_path, like, subtree="params.table")
    assert (table.sharding.shard_shape((4, 8)), table.tolist()) == ((4, 2), TABLE.tolist())


@pytest.mark.parametrize("like", [None, shapes(training_state()["params"])], ids=["numpy", "like"])
def test_a_subtree_needs_no_other_arrays_files_and_checks_its_own(tmp_path, key, like):
    for folder in [*(tmp_path / key).glob("moments.*"), tmp_path / key / "half"]:
        shutil.rmtree(folder)
    params = grug.restore(tmp_path, like, subtree="params")
    np.testing.assert_equal(jax.device_get(params), jax.device_get(training_state()["params"]))

    chunk = tmp_path / key / "params.table/c.3.0"
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    with pytest.raises(Damaged, match=r"params\.table/c\.3\.0 fails its checksum"):
        grug.restore(tmp_path, like, subtree="params")


def test_a_checkpoint_that_is_deleted_during_the_read_is_not_called_damaged(tmp_path, key, monkeypatch):
    def delete_first(*arguments, read_chunk=Loader.read_chunk, **options):
        shutil.rmtree(tmp_path / key, ignore_errors=True)
        read_chunk(*arguments, **options)

    monkeypatch.setattr(Loader, "read_chunk", delete_first)
    with pytest.raises(grug.ConfigError, match="was deleted while it was being read"):
        grug.restore(tmp_path, subtree="half")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "nowhere"}, "nowhere is not a run directory"),
        ({"path": None}, "path is a NoneType"),
        ({"step": 9}, "checkpoint"),
        ({"step": "3"}, "give a whole number"),
        ({"subtree": "param"}, "has nothing called 'param'. Did you mean params?"),
        ({"subtree": "table"}, "Did you mean params.table?"),
        ({"subtree": "params.layers.2"}, "It has params.layers.0, params.layers.1."),
        ({"subtree": "half.0"}, "half is a single array."),
        ({"subtree": ["params"]}, "give one name"),
        ({"like": "params"}, "like= is a str with no arrays"),
        ({"like": 3}, "For a step, write step=3."),
        ({"like": {"half": jnp.ones(2)}}, "within subtree=.\n  moments (7 arrays, such as moments.0.count): only"),
        ({"like": jnp.ones(3), "subtree": "half"}, "half: saved as bfloat16[2], now float32[3]"),
        ({"like": jnp.ones(2, int), "subtree": "half"}, "Only floating types are cast"),
    ],
)
def test_wrong_arguments_are_explained(tmp_path, key, options, message):
    with pytest.raises(grug.ConfigError) as error:
        grug.restore(**{"path": tmp_path, **options})
    assert message in str(error.value)


def test_a_restore_under_jit_is_refused(tmp_path, key):
    with pytest.raises(grug.ConfigError, match="Call it outside jit"):
        jax.jit(lambda like: grug.restore(tmp_path, like, subtree="half"))(jnp.ones(2))


def test_a_run_in_format_1_is_read(tmp_path):
    stored = ROOT / "tests/data/format-1"
    with tarfile.open(stored / "run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name, known in json.loads((stored / "known.json").read_text())["arrays"].items():
        array = grug.restore(tmp_path / "run", subtree=name)
        assert array.tolist() == grug.restore(tmp_path / "run", shapes(array), subtree=name).tolist() == known


def test_reading_as_numpy_and_verifying_do_not_import_jax(tmp_path, key):
    command = [sys.executable, Path(__file__).with_name("programs") / "without_jax.py", tmp_path, key]
    assert subprocess.check_output(command, text=True) == "bfloat16 [] False\n"


@pytest.mark.slow
def test_a_subtree_on_s3_asks_for_no_other_array(s3):  # noqa: F811
    save_in_run(s3.url, 3, training_state())
    assert np.array_equal(grug.restore(s3.url, subtree="params")["table"], TABLE)
    assert (s3.proxy.count("GET", "/params.table/"), s3.proxy.count("GET", "/moments|/half")) == (4, 0)
