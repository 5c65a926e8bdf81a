"""Reading what the real Orbax, Levanter and MaxText wrote, from disks and from buckets."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from support.digests import digests
from support.foreign import (
    FORMATS,
    NOISE,
    place,  # noqa: F401
    save,
    split,
    with_settings,
    write_as_levanter,
)
from support.gcs import gcs  # noqa: F401
from support.harness import PATIENCE
from support.imports import found_in, read_all, source_at, unpack, upload
from support.meshes import mesh_of

from grug.config.units import ByteSize
from grug.errors import ConfigError

PROGRAMS = Path(__file__).parent / "programs"


def fetched(store):
    """What TensorStore has read so far through one of its drivers, in bytes."""
    metrics = ts.experimental_collect_matching_metrics(f"/tensorstore/kvstore/{store}/bytes_read")
    return sum(value["value"] for metric in metrics for value in metric["values"])


@pytest.fixture(scope="module")
def state():
    params = {"w": split(NOISE[:8, :12].astype(np.float32), "x"), "half": split(jnp.arange(8, dtype=jnp.bfloat16), "x")}
    return {
        "params": params,
        "opt": optax.chain(optax.clip(1.0), optax.adam(0.1)).init(params),
        "equinox": eqx.nn.LayerNorm(4),
        "key": jax.random.key(1),
        "keys": split(jax.random.split(jax.random.key(2, impl="rbg"), 4), "x"),
        "odd/name #?%": np.array([True, False]),
        "nothing": [None, {}],
    }


@pytest.mark.parametrize("format", FORMATS)
def test_every_kind_of_leaf_comes_back_from_every_format_onto_another_mesh(tmp_path, state, place, format, caplog):  # noqa: F811
    url = place(save(tmp_path / "saved", state | {"note": "text is no array"}, **FORMATS[format]))
    caplog.clear()
    source = source_at(url)
    assert source.arrays()["keys"].dtype == state["keys"].dtype and source.arrays()["keys"].shape == (4,)
    mesh = mesh_of(a=2, b=1)
    placed, on_host = read_all(source, mesh), read_all(source)
    assert digests(placed) == digests(on_host) == digests(state)
    assert placed["keys"].sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P("a")), 1)
    assert placed["params.w"].addressable_shards[0].data.shape == (4, 12)
    assert type(on_host["params.w"]) is np.ndarray
    assert caplog.text == ""


def test_arrays_and_python_numbers_are_cast_and_placed_as_wanted(tmp_path, state):
    source = source_at(save(tmp_path / "saved", {"w": state["params"]["w"], "step": 7, "rate": 0.25}))
    assert source.arrays()["step"] == jax.ShapeDtypeStruct((), np.int64)
    mesh = jax.make_mesh((4,), ("x",))
    offloaded = jax.NamedSharding(mesh, jax.P(None, "x"), memory_kind="pinned_host")
    wanted = {
        "w": jax.ShapeDtypeStruct((8, 12), jnp.bfloat16, sharding=offloaded),
        "step": jax.ShapeDtypeStruct((), np.int32, sharding=jax.NamedSharding(mesh, jax.P())),
        "rate": jax.ShapeDtypeStruct((), np.float32),
    }
    with jax.set_mesh(mesh):
        read = source.read(wanted)
    expected = {
        "w": NOISE[:8, :12].astype(np.float32).astype(jnp.bfloat16),
        "step": np.int32(7),
        "rate": np.float32(0.25),
    }
    assert digests(read) == digests(expected)
    assert read["w"].sharding == offloaded


def test_the_items_of_a_step_are_subtrees_under_their_names(tmp_path, state):
    arrays = {"params": state["params"], "opt": state["opt"], "rng": state["key"], "mask": jnp.ones(3)}
    items = ocp.args.Composite(
        params=ocp.args.StandardSave(arrays["params"]),
        opt=ocp.args.PyTreeSave(arrays["opt"]),
        rng=ocp.args.JaxRandomKeySave(arrays["rng"]),
        mask=ocp.args.ArraySave(arrays["mask"]),
        data=ocp.args.JsonSave({"position": 3}),
    )
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=items)
    assert digests(read_all(source_at(tmp_path))) == digests(arrays)
    assert digests(read_all(source_at(tmp_path / "5/params"))) == digests(state["params"])


def test_a_lone_item_is_the_whole_state_unless_init_only_names_it(tmp_path):
    ocp.v1.save_checkpointables(tmp_path / "saved", {"params": {"w": np.ones(2)}, "data": {"position": "3"}})
    assert [*source_at(tmp_path / "saved").arrays()] == ["w"]
    assert [*source_at(tmp_path / "saved", with_settings("run", init_only=("params",))).arrays()] == ["params.w"]
    ocp.v1.save_checkpointables(tmp_path / "nested", {"params": {"params": {"w": np.ones(2)}}})
    assert [*source_at(tmp_path / "nested", with_settings("run", init_only=("params",))).arrays()] == ["params.w"]


def test_the_steps_of_orbaxs_v1_checkpointer(tmp_path, state):
    with ocp.v1.training.Checkpointer(tmp_path / "steps") as checkpointer:
        checkpointer.save(4, state)
    assert found_in(tmp_path / "steps")[2] == 4
    assert digests(read_all(source_at(tmp_path / "steps"), mesh_of(x=2))) == digests(state)


@pytest.mark.parametrize("trainer", ["levanter", "maxtext"])
def test_a_real_trainers_arrays_are_those_that_it_reads_itself(tmp_path, place, trainer):  # noqa: F811
    steps, known = unpack(trainer, tmp_path)
    assert digests(read_all(source_at(place(steps)), mesh_of(x=2))) == known


def test_levanters_earlier_formats_and_its_chunks_of_zeros(tmp_path):
    steps, known = unpack("levanter", tmp_path)
    step = steps / "step-3"
    (step / "manifest.json").unlink()
    write_as_levanter(step, "model/bias", np.zeros(4, np.float32))
    arrays = read_all(source_at(steps))
    assert digests(arrays) == known | digests({"model.bias": np.zeros(4, np.float32)})

    (plain := steps / "step-4").mkdir()
    shutil.copy(step / "metadata.json", plain)
    spec = {"driver": "zarr", "kvstore": f"file://{plain}/model/w/"}
    ts.open(spec, create=True, dtype="uint32", shape=[8]).result().write(NOISE[0, :8]).result()
    assert digests(read_all(source_at(steps))) == digests({"model.w": NOISE[0, :8]})


def test_a_later_format_of_levanters_is_refused(tmp_path):
    manifest = unpack("levanter", tmp_path)[0] / "step-3/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(ConfigError, match=r"'format_version': 2.*Upgrade grug"):
        source_at(tmp_path)


def test_a_chunk_that_several_shards_share_is_read_once_whatever_the_staging_memory(tmp_path):
    folder = save(tmp_path / "saved", {"whole": NOISE, "split": split(NOISE, "x")})
    source = source_at(folder, with_settings("checkpoint", staging_per_process=ByteSize(1 << 20)))
    before = fetched("file")
    assert digests(read_all(source, mesh_of(x=4))) == digests({"whole": NOISE, "split": NOISE})
    assert fetched("file") - before == pytest.approx(2 * NOISE.nbytes, rel=0.01)


@pytest.mark.slow
def test_each_of_two_processes_reads_only_its_own_shards_of_the_wanted_array(tmp_path, s3):
    tree = {"params": split(NOISE, "x"), "moments": split(NOISE + 1, "x")}
    folders = [save(tmp_path / name, tree, **format) for name, format in FORMATS.items()]
    urls = [*folders, *(upload(folder, f"{s3.url}/{folder.name}") for folder in folders)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, PROGRAMS / "read_own_shards.py", f"127.0.0.1:{free.getsockname()[1]}"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    processes = [subprocess.Popen([*command, str(n), *urls], env=env, stdout=subprocess.PIPE) for n in range(2)]
    try:
        outputs = [process.communicate(timeout=PATIENCE)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    for output in outputs:
        assert json.loads(output.splitlines()[-1]) == pytest.approx([NOISE.nbytes / 2] * len(urls), rel=0.03)
