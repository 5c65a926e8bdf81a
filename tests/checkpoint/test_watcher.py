"""The markers of someone else's trainer, on storage that comes and goes."""

import os
import queue
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support.gcs import gcs  # noqa: F401
from support.harness import PATIENCE
from support.s3 import s3, s3_server  # noqa: F401

import grug
from grug.checkpoint.markers import MarkerGlob
from grug.checkpoint.watcher import CheckpointWatcher
from grug.errors import StorageError
from grug.storage import open_store

FILES = ["a1/step-2/DONE", "a1/step-2/data/0", "a1/step-4/data/0", "a1/step-x/DONE", "b/c/step-6/DONE", "[7]/8/DONE"]


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
def test_a_pattern_finds_the_same_in_a_bucket_as_on_a_disk(bucket, tmp_path):
    for root in (str(tmp_path), bucket.url):
        store = open_store(root)
        for key in FILES:
            store.write(key, b"")
        for pattern, expected in {
            "a1/step-*/DONE": {2: "a1/step-2/DONE"},
            "a1/step-*": {2: "a1/step-2", 4: "a1/step-4"},
            "a1/step-[!2]/data": {4: "a1/step-4/data"},
            "**/step-[3-9]/DONE": {6: "b/c/step-6/DONE"},
            "b/**/step-?": {6: "b/c/step-6"},
            "[[]7]/*/DONE": {8: "[7]/8/DONE"},
            "absent/*/DONE": {},
        }.items():
            found = MarkerGlob(f"{root}/{pattern}", os.environ).find()
            assert found == {step: f"{root}/{key}" for step, key in expected.items()}, pattern


@pytest.mark.slow
def test_a_bucket_is_asked_again_when_throttled_and_a_refusal_is_no_empty_listing(bucket):
    open_store(bucket.url).write("step-2/DONE", b"")
    markers = MarkerGlob(f"{bucket.url}/step-*/DONE", bucket.env)
    with bucket.proxy.answer(503, "GET", "DONE", times=3) as throttled:
        assert list(markers.find()) == [2] and throttled.hits == 3
    with bucket.proxy.answer(403, "GET", "DONE"), pytest.raises(StorageError, match="Cannot list"):
        markers.find()


class Mount:
    """A folder on another filesystem, with one marker. It is reached through a link, which can be broken."""

    def __init__(self, link, target):
        self.link, self.target = link, target
        self.point_at(target)
        self.add(2)

    def add(self, step):
        (self.target / f"step-{step}").mkdir()
        (self.target / f"step-{step}/DONE").touch()

    def point_at(self, target):
        self.link.with_suffix(".new").symlink_to(target)
        self.link.with_suffix(".new").replace(self.link)


@pytest.fixture
def mount(tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second filesystem")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as target:
        yield Mount(tmp_path / "mount", Path(target))


def watch(mount, reports, warnings, *overrides):
    words = [f"watch.checkpoints={mount.link}/step-*/DONE", *overrides]
    return closing(CheckpointWatcher(grug.load("tiny", words, command=["x"]), reports.put, warnings.put))


# A link to itself makes every call fail, as a dead server does.
@pytest.mark.parametrize(("during", "cause"), [("mount", "Cannot read"), ("unmounted", "is gone. Mount it again")])
def test_a_look_outlasts_an_outage_which_is_never_reported_as_absence(mount, during, cause):
    reports, warnings, answers = queue.Queue(), queue.Queue(), []
    with watch(mount, reports, warnings) as watcher, ThreadPoolExecutor() as pool:
        mount.point_at(during)
        mount.add(4)
        look = pool.submit(watcher.look, answers.append)
        assert cause in warnings.get(timeout=PATIENCE)
        assert (list(watcher.markers), answers) == ([2], [])
        mount.point_at(mount.target)
        look.result(PATIENCE)
    assert [list(markers) for markers in answers] == [[2, 4]]
    assert all(reports.queue) and warnings.empty()


def test_a_launch_waits_for_its_first_listing_until_the_start_timeout(mount):
    reports, warnings = queue.Queue(), queue.Queue()
    mount.point_at("mount")
    with watch(mount, reports, warnings, "faults.start_timeout=0.2s") as watcher:
        assert watcher.markers == {} and warnings.get_nowait()
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(watch, mount, reports, warnings)
        assert "waiting for the storage of watch.checkpoints" in warnings.get(timeout=PATIENCE)
        mount.point_at(mount.target)
        with starting.result(PATIENCE) as watcher:
            assert list(watcher.markers) == [2]


def test_markers_that_are_deleted_are_reported_as_gone(mount):
    reports, warnings = queue.Queue(), queue.Queue()
    with watch(mount, reports, warnings):
        assert list(reports.get_nowait()) == [2]
        shutil.rmtree(mount.target / "step-2")
        assert reports.get(timeout=PATIENCE) == {} and warnings.empty()
