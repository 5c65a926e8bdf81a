"""Damage to another library's checkpoint, and faults of the storage that holds it."""

import http.client
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.digests import digests
from support.foreign import (
    DEFAULTS,
    FORMATS,
    NOISE,
    place,  # noqa: F401
    save,
    split,
    with_settings,
    write_as_levanter,
)
from support.gcs import gcs  # noqa: F401
from support.imports import found_in, read_all, source_at, unpack, upload
from support.meshes import mesh_of
from support.site_proxy import site_proxy

from grug.checkpoint.arrays.manifest import Damaged
from grug.checkpoint.foreign.gateway import serving
from grug.checkpoint.foreign.opening import open_source
from grug.config.units import ByteSize, Duration
from grug.errors import StorageError
from grug.storage import open_store


def largest_file(folder):
    return max((file for file in folder.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("harm", ["delete", "cut"])
def test_a_missing_or_cut_chunk_is_damage_and_never_zeros(tmp_path, place, format, harm):  # noqa: F811
    folder = save(tmp_path / "saved", {"w": split(NOISE[:16], "x")}, **FORMATS[format])
    file = largest_file(folder)
    file.unlink() if harm == "delete" else os.truncate(file, file.stat().st_size // 2)
    url = place(folder)
    for mesh in (None, mesh_of(x=4)):
        with pytest.raises(Damaged) as caught:
            read_all(source_at(url), mesh)
        assert str(caught.value).startswith(f"The array w in {url} is missing or damaged: ")
        assert "127.0.0.1" not in str(caught.value) and ".cc:" not in str(caught.value)


@pytest.mark.parametrize("format", FORMATS)
def test_a_lost_chunk_is_damage_even_if_an_old_orbax_left_out_zeros(tmp_path, place, format):  # noqa: F811
    folder = save(tmp_path / "saved", {"w": split(NOISE[:16], "x")}, use_compression=False, **FORMATS[format])
    record = json.loads((folder / "_METADATA").read_text())
    del record["store_array_data_equal_to_fill_value"], record["use_ocdbt"]
    (folder / "_METADATA").write_text(json.dumps(record))
    assert digests(read_all(source_at(folder))) == digests({"w": NOISE[:16]})
    largest_file(folder).unlink()
    with pytest.raises(Damaged, match="The array w"):
        read_all(source_at(place(folder)))


def test_a_lost_file_of_levanters_chunks_is_not_taken_for_zeros(tmp_path, place):  # noqa: F811
    step = unpack("levanter", tmp_path)[0] / "step-3"
    (step / "manifest.json").unlink()
    write_as_levanter(step, "model/large", NOISE[:64])
    # This moves the index on to another file, so that the first holds nothing but the chunk.
    write_as_levanter(step, "model/later", NOISE[0, :2])
    largest_file(step).unlink()
    with pytest.raises(Damaged, match=r"The array model\.large"):
        read_all(source_at(place(step)))


def test_damage_among_many_reads_is_raised_with_nothing_printed(tmp_path, capfd, caplog):
    folder = save(tmp_path / "saved", {f"w{n:02}": split(NOISE[:16], "x") for n in range(20)}, use_ocdbt=False)
    (folder / "w00/0.0").unlink()
    source = source_at(folder, with_settings("checkpoint", staging_per_process=ByteSize(1)))
    capfd.readouterr(), caplog.clear()
    with pytest.raises(Damaged, match="The array w00"):
        source.read(
            {name: array.update(sharding=split(NOISE, "x").sharding) for name, array in source.arrays().items()}
        )
    assert (capfd.readouterr().err, caplog.text) == ("", "")


@pytest.mark.parametrize(("trainer", "step"), [("levanter", "step-3"), ("maxtext", "3")])
@pytest.mark.parametrize("lost", ["manifest.ocdbt", "d", "everything"])
def test_a_source_that_loses_files_after_it_was_found_is_damage(tmp_path, trainer, step, lost):
    format, url, _ = found_in(unpack(trainer, tmp_path)[0] / step)
    for path in [Path(url)] if lost == "everything" else [*Path(url).rglob(lost)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(Damaged, match=url):
        read_all(open_source(format, url, DEFAULTS))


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
