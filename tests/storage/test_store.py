import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.s3 import s3, s3_server  # noqa: F401

from grug.errors import ConfigError, StorageError
from grug.storage import open_store

PROGRAMS = Path(__file__).parent / "programs"


def refuse(code):
    def call(*arguments):
        raise OSError(code, os.strerror(code))

    return call


@pytest.fixture(params=["local", "local without links", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path, monkeypatch):
    if request.param == "s3":
        return open_store(request.getfixturevalue("s3").url)
    if request.param == "local without links":
        monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    return open_store(str(tmp_path / "new" / "run"))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("grug.storage.s3.PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr("grug.storage.retry.STALL_SECONDS", 0.5)


def operations(store):
    return [
        lambda: store.read("a"),
        lambda: store.write("a", b""),
        lambda: store.create("a", b""),
        lambda: store.list("a"),
        lambda: store.exists("a"),
        lambda: store.delete("a"),
    ]


def test_absence_is_not_an_error(store):
    assert (store.read("a/b"), store.list("a"), store.list(""), store.exists("a")) == (None, [], [], False)
    store.delete("a")


def test_files_are_replaced_listed_and_deleted(store):
    for key in ("a/2/x", "a/10", "a/é +%?*", "a-b", "ab/c", "a/10"):
        store.write(key, key.encode())
    store.write("a/10", b"")
    assert (store.read("a/10"), store.read("a/é +%?*")) == (b"", "a/é +%?*".encode())
    assert (store.list(""), store.list("a")) == (["a", "a-b", "ab"], ["10", "2", "é +%?*"])
    assert [store.exists(key) for key in ("a", "a/2", "a/10", "a/1")] == [True, True, True, False]
    store.delete("a")
    store.delete("a-b")
    assert (store.list(""), store.exists("a"), store.read("a/2/x")) == (["ab"], False, None)


def test_a_listing_can_start_after_a_name(store):
    for key in ("a/1", "a/2/x", "a/2-b", "a/20/x", "a/3", "b"):
        store.write(key, b"")
    names = store.list("a")
    for after in ("", "0", "1", "2", "2-b", "25", "3", "4"):
        assert store.list("a", after=after) == [name for name in names if name > after]


def test_a_range_is_a_slice(store):
    store.write("a", b"0123456789")
    store.write("empty", b"")
    for start, end in ((0, 10), (2, 5), (8, 99), (10, 12), (50, 60), (3, 3), (5, 2)):
        assert store.read_range("a", start, end) == b"0123456789"[start:end]
    assert (store.read_range("empty", 0, 4), store.read_range("absent", 0, 4)) == (b"", None)


def test_a_listing_shows_what_another_client_has_just_written(store):
    assert store.list("a") == []
    open_store(store.url).write("a/b", b"")
    assert store.list("a") == ["b"]


def test_exactly_one_of_many_creators_wins(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(store.create, ["owner/1"] * 8, [b"%d" % n for n in range(8)]))
    assert won.count(True) == 1
    assert store.read("owner/1") == b"%d" % won.index(True)
    assert store.list("owner") == ["1"]


def test_a_reader_never_sees_part_of_a_write(store):
    versions = [bytes([n]) * 300_000 for n in range(10)]
    store.write("status", versions[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [store.write("status", version) for version in versions])
        while not writing.done():
            assert store.read("status") in versions
            assert store.list("") == ["status"]
        writing.result()


@pytest.mark.parametrize("key", ["../a", "/a", "a//b", "a/./b"])
def test_a_key_cannot_leave_the_store(store, key):
    with pytest.raises(ValueError, match="relative key"):
        store.delete(key)


def test_a_local_store_creates_nothing_and_needs_only_the_standard_library(tmp_path):
    root = os.path.dirname(os.path.dirname(sys.modules["grug"].__file__))
    command = [sys.executable, "-S", PROGRAMS / "print_a_local_path.py"]
    output = subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": root}, text=True)
    assert output == f"{tmp_path}/run/a/b\n"
    assert os.listdir(tmp_path) == []
    assert open_store(tmp_path.joinpath("a b").as_uri()).url == f"{tmp_path}/a b"


@pytest.mark.parametrize("url", ["", "ftp://host/run", "s3://", "gs:///run", "file://run"])
def test_an_unusable_address_is_a_config_error(url):
    with pytest.raises(ConfigError, match=r"://"):
        open_store(url)


@pytest.mark.parametrize(("scheme", "package", "extra"), [("s3", "botocore.session", "s3"), ("gs", "gcsfs", "gcs")])
def test_a_missing_package_names_the_extra(monkeypatch, scheme, package, extra):
    monkeypatch.delitem(sys.modules, f"grug.storage.{extra}", raising=False)
    monkeypatch.delitem(sys.modules, "grug.storage.aws_session", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=rf"grug-launch\[{extra}\]"):
        open_store(f"{scheme}://bucket/run")


def test_a_full_disk_keeps_the_old_file_and_leaves_nothing_behind(tmp_path, monkeypatch):
    store = open_store(str(tmp_path))
    store.write("status", b"old")
    monkeypatch.setattr(os, "fsync", refuse(errno.ENOSPC))
    for call, key in ((store.write, "status"), (store.create, "owner")):
        with pytest.raises(StorageError, match=f"{tmp_path}/{key}: No space left on device. Free some space"):
            call(key, b"new")
    assert (os.listdir(tmp_path), store.read("status")) == (["status"], b"old")


def test_a_file_in_the_way_of_the_directory_is_reported(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(StorageError, match="A file stands where a folder is needed"):
        open_store(str(tmp_path / "run")).write("a/b", b"")


@pytest.mark.slow
@pytest.mark.parametrize("silent", [False, True])
def test_an_outage_is_an_error_and_the_store_works_after_it(s3, impatient, silent):  # noqa: F811
    store = open_store(s3.url)
    with s3.outage(silent=silent):
        for operation in operations(store):
            with pytest.raises(StorageError, match=f"{s3.url}/a: .*AWS_ENDPOINT_URL"):
                operation()
    assert store.list("a") == []


@pytest.mark.slow
def test_a_create_whose_answer_was_lost_still_wins(s3):  # noqa: F811
    store = open_store(s3.url)
    lost = s3.proxy.lose_answer("PUT")
    assert store.create("owner", b"same")
    assert lost.hits == 1
    s3.proxy.lose_answer("PUT")
    assert not store.create("owner", b"same")


@pytest.mark.slow
def test_a_missing_bucket_is_not_an_empty_one(s3):  # noqa: F811
    store = open_store("s3://misspelt/run")
    for call in (store.read, store.list, store.exists):
        with pytest.raises(StorageError, match="Create the bucket"):
            call("a")


@pytest.mark.slow
def test_wrong_credentials_are_named_as_the_fix(s3, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for operation in operations(open_store(s3.url)):
        with pytest.raises(StorageError, match="Check AWS_ACCESS_KEY_ID"):
            operation()


@pytest.mark.slow
def test_a_listing_and_a_delete_span_pages(s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr("grug.storage.objects.PAGE_KEYS", 3)
    store = open_store(s3.url)
    for n in range(8):
        store.write(f"a/{n}/file" if n % 2 else f"a/{n}", b"")
    assert store.list("a") == list("01234567")
    store.delete("a")
    assert store.list("a") == []
