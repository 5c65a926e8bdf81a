"""Reading what the real Orbax, Levanter and MaxText wrote, from disks and from buckets."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx
from support.digests import digests
from support.gcs import gcs  # noqa: F401
from support.harness import PATIENCE
from support.imports import found_in, read_all, source_at, unpack, upload
from support.meshes import mesh_of
from support.site_proxy import site_proxy

from grug.checkpoint.arrays.manifest import Damaged
from grug.checkpoint.foreign.gateway import serving
from grug.checkpoint.foreign.opening import open_source
from grug.config.schema import LaunchConfig
from grug.config.units import ByteSize, Duration
from grug.errors import ConfigError, StorageError
from grug.storage import open_store

PROGRAMS = Path(__file__).parent / "programs"
DEFAULTS = LaunchConfig()
FORMATS = {
    "ocdbt-zarr2": {"use_ocdbt": True, "use_zarr3": False},
    "ocdbt-zarr3": {"use_ocdbt": True, "use_zarr3": True},
    "files-zarr2": {"use_ocdbt": False, "use_zarr3": False},
    "files-zarr3": {"use_ocdbt": False, "use_zarr3": True},
}
# Random bits do not compress, so a file's size says how much of the array it holds.
NOISE = np.random.default_rng(0).integers(1 << 32, size=(1024, 1024), dtype=np.uint32)


def split(value, *spec):
    return jax.device_put(value, jax.NamedSharding(mesh_of(x=4), jax.P(*spec)))


def save(folder, tree, **format):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**format)) as checkpointer:
        checkpointer.save(folder, tree)
    return folder


def largest_file(folder):
    return max((file for file in folder.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


def with_settings(section, **settings):
    return replace(DEFAULTS, **{section: replace(getattr(DEFAULTS, section), **settings)})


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
        "nnx": nnx.state(nnx.Linear(4, 4, rngs=nnx.Rngs(0))),
        "equinox": eqx.nn.LayerNorm(4),
        "key": jax.random.key(1),
        "keys": split(jax.random.split(jax.random.key(2, impl="rbg"), 4), "x"),
        "odd/name #?%": np.array([True, False]),
        "nothing": [None, {}],
    }


@pytest.fixture(params=["disk", "gs"])
def place(request):
    """Gives the path or URL at which a folder's files are to be read."""
    if request.param == "disk":
        return str
    cloud = request.getfixturevalue(request.param.replace("gs", "gcs"))
    return lambda folder: upload(folder, cloud.url)


@pytest.mark.parametrize("format", FORMATS)
def test_every_kind_of_leaf_comes_back_from_every_format_onto_another_mesh(tmp_path, state, place, format, caplog):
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
def test_a_real_trainers_arrays_are_those_that_it_reads_itself(tmp_path, place, trainer):
    steps, known = unpack(trainer, tmp_path)
    assert digests(read_all(source_at(place(steps)), mesh_of(x=2))) == known


def test_levanters_earlier_formats_and_its_chunks_of_zeros(tmp_path):
    steps, known = unpack("levanter", tmp_path)
    step = steps / "step-3"
    (step / "manifest.json").unlink()
    # As Levanter writes an array, which stores no chunk that is all zeros.
    spec = {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": f"file://{step}/", "path": "model/bias"}}
    ts.open(spec, create=True, dtype="float32", shape=[4]).result().write(np.zeros(4, np.float32)).result()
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


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("harm", ["delete", "cut", "empty"])
def test_a_missing_or_cut_chunk_is_damage_and_never_zeros(tmp_path, place, format, harm):
    folder = save(tmp_path / "saved", {"w": split(NOISE[:16], "x")}, **FORMATS[format])
    file = largest_file(folder)
    file.unlink() if harm == "delete" else os.truncate(file, file.stat().st_size // 2 if harm == "cut" else 0)
    url = place(folder)
    for mesh in (None, mesh_of(x=4)):
        with pytest.raises(Damaged) as caught:
            read_all(source_at(url), mesh)
        assert str(caught.value).startswith(f"The array w in {url} is missing or damaged: ")
        assert "127.0.0.1" not in str(caught.value) and ".cc:" not in str(caught.value)


def test_a_lost_chunk_is_damage_even_if_an_old_orbax_left_out_zeros(tmp_path):
    folder = save(tmp_path / "saved", {"w": split(NOISE[:16], "x")}, use_ocdbt=False)
    record = json.loads((folder / "_METADATA").read_text())
    del record["store_array_data_equal_to_fill_value"], record["use_ocdbt"]
    (folder / "_METADATA").write_text(json.dumps(record))
    assert digests(read_all(source_at(folder))) == digests({"w": NOISE[:16]})
    largest_file(folder).unlink()
    with pytest.raises(Damaged, match="The array w"):
        read_all(source_at(folder))


@pytest.mark.parametrize(("trainer", "step"), [("levanter", "step-3"), ("maxtext", "3")])
@pytest.mark.parametrize("lost", ["manifest.ocdbt", "d", "everything"])
def test_a_source_that_loses_files_after_it_was_found_is_damage(tmp_path, trainer, step, lost):
    format, url, _ = found_in(unpack(trainer, tmp_path)[0] / step)
    for path in [Path(url)] if lost == "everything" else [*Path(url).rglob(lost)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(Damaged, match=url):
        read_all(open_source(format, url, DEFAULTS))


def test_a_chunk_that_several_shards_share_is_read_once_whatever_the_staging_memory(tmp_path):
    folder = save(tmp_path / "saved", {"whole": NOISE, "split": split(NOISE, "x")})
    source = source_at(folder, with_settings("checkpoint", staging_per_process=ByteSize(1 << 20)))
    before = fetched("file")
    assert digests(read_all(source, mesh_of(x=4))) == digests({"whole": NOISE, "split": NOISE})
    assert fetched("file") - before == pytest.approx(2 * NOISE.nbytes, rel=0.01)


def test_s3_is_read_with_the_runs_own_client_through_faults_and_past_a_proxy(tmp_path, s3, monkeypatch):
    # The second is large enough to be fetched in parts.
    tree = {"w": split(NOISE[:16], "x"), "large": np.tile(NOISE, (3, 1))}
    url = upload(save(tmp_path / "saved", tree, use_compression=False), s3.url)
    (tmp_path / "credentials").write_text(
        "[reader]\naws_access_key_id={AWS_ACCESS_KEY_ID}\naws_secret_access_key={AWS_SECRET_ACCESS_KEY}".format(
            **s3.env
        )
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    retries = []
    with site_proxy(tmp_path) as proxy:
        profile = {"AWS_PROFILE": "reader", "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")}
        for name, value in (proxy.env | profile | {"no_proxy": f"127.0.0.1:{s3.proxy.port}"}).items():
            monkeypatch.setenv(name, value)
        s3.proxy.answer(503, "GET", "/d/", times=2)
        s3.proxy.lose_answer("GET", "process_0/d/", after=1000)
        assert digests(read_all(source_at(url, on_retry=retries.append), mesh_of(x=4))) == digests(tree)
        assert proxy.requests() == []
    assert sum("SlowDown" in str(error) for error in retries) == 2


@pytest.mark.parametrize(("status", "passing"), [(403, False), (503, True)])
@pytest.mark.parametrize("service", ["s3", "gcs"])
def test_a_buckets_refusal_or_outage_is_no_damage(tmp_path, request, service, status, passing):
    cloud = request.getfixturevalue(service)
    url = upload(save(tmp_path / "saved", {"w": split(NOISE[:16], "x")}), cloud.url)
    source = source_at(url, with_settings("faults", start_timeout=Duration(0.01)))
    with cloud.proxy.answer(status, "GET", "process_0/d/"), pytest.raises(StorageError) as caught:
        read_all(source, mesh_of(x=4))
    assert str(caught.value).startswith(f"Cannot read {url}/ocdbt.process_0/d/") and caught.value.passing == passing


def test_a_file_that_cannot_be_read_is_no_damage(tmp_path):
    file = largest_file(save(tmp_path / "saved", {"w": NOISE[:16]}, use_ocdbt=False))
    # Unlike a lack of permission, this stops root too.
    file.unlink()
    file.symlink_to(file)
    with pytest.raises(StorageError, match=r"Cannot read the array w in .*symbolic links"):
        read_all(source_at(tmp_path / "saved"))


def test_the_gateway_serves_only_its_folder_and_only_with_its_secret(tmp_path):
    store = open_store(str(tmp_path))
    store.write("step/chunk", b"0123456789")
    store.write("beside", b"private")

    def get(path, **headers):
        connection = http.client.HTTPConnection(*gateway.server_address)
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as answer:
            return answer.status, answer.read()

    with serving(open_store(store.path("step"))) as gateway:
        spans = [get(f"/{gateway.secret}/chunk", Range=f"bytes={span}") for span in ("2-3", "8-", "-3", "8-10", "-11")]
        assert spans == [(206, b"23"), (206, b"89"), (206, b"789"), (416, b""), (416, b"")]
        assert get("/chunk") == get("/wrong/chunk") == get(f"/{gateway.secret}/../beside") == (403, b"")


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
