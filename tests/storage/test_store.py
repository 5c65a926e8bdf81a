import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.gcs import gcs  # noqa: F401
from support.s3 import s3, s3_server  # noqa: F401

from grug.errors import ConfigError, StorageError
from grug.storage import open_store

PROGRAMS = Path(__file__).parent / "programs"


def refuse(code):
    def call(*arguments):
        raise OSError(code, os.strerror(code))

    return call


@pytest.fixture(
    params=["local", "local without links", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("s3", "gcs"))]
)
def store(request, tmp_path, monkeypatch):
    if request.param in ("s3", "gcs"):
        return open_store(request.getfixturevalue(request.param).url)
    if request.param == "local without links":
        monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    return open_store(str(tmp_path / "new" / "run"))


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


def test_an_upload_comes_back_whole_in_any_pieces(store):
    data = os.urandom(5_000_001)
    store.upload("a/b", len(data), lambda: [memoryview(data)[:7], memoryview(b""), memoryview(data)[7:]])
    store.settle(["a/b"])

    def consume(source, size):
        buffer = bytearray(size + 1)
        rest = memoryview(buffer)
        while count := source.readinto(rest):
            rest = rest[count:]
        return bytes(buffer[: -len(rest)])

    assert (store.download("a/b", consume) == data, store.download("a/c", consume)) == (True, None)


def test_an_error_in_the_callers_pieces_is_not_taken_for_a_fault_of_storage(store):
    def pieces():
        yield memoryview(b"12")
        raise MemoryError("from the caller")

    retried = []
    with pytest.raises(MemoryError, match="from the caller"):
        store.within(60, retried.append).upload("a", 4, pieces)
    assert retried == []


def test_a_listing_and_a_delete_span_pages(store, monkeypatch):
    monkeypatch.setattr("grug.storage.objects.PAGE_KEYS", 3)
    for n in range(8):
        store.write(f"a/{n}/deep/file" if n % 2 else f"a/{n}", b"")
    assert (store.list("a"), store.list("a", after="1")) == (list("01234567"), list("234567"))
    store.delete("a")
    assert store.list("") == []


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


@pytest.mark.parametrize(
    ("scheme", "package", "extra"), [("s3", "botocore.session", "s3"), ("gs", "google.api_core", "gcs")]
)
def test_a_missing_package_names_the_extra(monkeypatch, scheme, package, extra):
    for module in (extra, "aws_session"):
        monkeypatch.delitem(sys.modules, f"grug.storage.{module}", raising=False)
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
