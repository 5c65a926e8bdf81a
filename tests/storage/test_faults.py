"""S3 and GCS behind a proxy that fails their requests."""

import json
import mmap
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from google.cloud import storage
from support.fake_gcs import batch_answer
from support.gcs import gcs  # noqa: F401
from support.harness import PATIENCE
from support.s3 import s3, s3_server  # noqa: F401

from grug.errors import StorageError
from grug.storage import open_store

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).parent / "programs"
WRITES, LISTINGS, BATCHES = "PUT", "prefix=", r"\?delete|/batch/"
DATA = os.urandom(1 << 20)


@pytest.fixture(params=["s3", "gcs"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def retried():
    return []


@pytest.fixture
def store(cloud, retried):
    return open_store(cloud.url).patient(PATIENCE, retried.append)


def operations(store):
    return [
        lambda: store.read("a"),
        lambda: store.read_range("a", 0, 1),
        lambda: store.download("a", download),
        lambda: store.create("a", b""),
        lambda: store.write("a", b""),
        lambda: store.list("a"),
        lambda: store.exists("a"),
        lambda: store.delete("a"),
    ]


def download(source, size):
    rest = buffer = memoryview(bytearray(size))
    while rest:
        rest = rest[source.readinto(rest) :]
    return bytes(buffer)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_one_failed_request_costs_that_request(cloud, store, retried, status):
    results = []
    for operation in operations(store):
        cloud.proxy.answer(status, times=1)
        results.append(operation())
    assert results == [None, None, None, True, None, [], True, None]
    assert [error.passing for error in retried] == [True] * len(results)


@pytest.mark.parametrize(("size", "asks_first"), [(1000, False), (len(DATA), True)])
def test_only_a_large_write_to_s3_asks_before_it_sends(s3, size, asks_first):  # noqa: F811
    open_store(s3.url).write("a", DATA[:size])
    assert ["expect" in request.headers for request in s3.proxy.requests] == [asks_first]


def test_a_refusal_is_raised_at_once(cloud, store, retried):
    refusal = cloud.proxy.answer(403)
    for operation in operations(store):
        with pytest.raises(StorageError, match=f"{cloud.url}/a: .*the bucket's policy") as raised:
            operation()
        assert not raised.value.passing
    assert (retried, refusal.hits) == ([], len(operations(store)))


def test_a_missing_bucket_is_not_an_empty_one(cloud):
    store = open_store(f"{cloud.url[:5]}misspelt/run")
    for call in (store.read, store.list, store.exists):
        with pytest.raises(StorageError, match="Create the bucket") as raised:
            call("a")
        assert not raised.value.passing


@pytest.mark.parametrize("silent", [False, True])
def test_an_outage_past_the_deadline_is_an_error_and_the_store_works_after_it(cloud, store, quick_stalls, silent):
    store.list("a")
    cloud.proxy.begin_outage(silent=silent)
    for operation in operations(store.within(0.2)):
        with pytest.raises(StorageError, match=f"{cloud.url}/a: .*Check the network") as raised:
            operation()
        assert raised.value.passing
    cloud.proxy.end_outage()
    assert store.list("a") == []


def test_a_stalled_request_is_made_again(cloud, store, retried, quick_stalls):
    stalls = [cloud.proxy.stall(WRITES), cloud.proxy.stall("GET")]
    store.write("a", DATA)
    assert store.read("a") == DATA
    assert [stall.hits for stall in stalls] == [1, 1]
    assert {str(error).split()[1] for error in retried if "stalled" in str(error)} == {"write", "read"}


@pytest.mark.parametrize(("rate", "after"), [(0, 500_000), (100, 500_000), (20, 0), (None, 500_000)])
def test_an_answer_that_stops_or_trickles_or_breaks_off_is_fetched_again(cloud, store, quick_stalls, rate, after):
    store.write("a", DATA)
    for read in (store.read, lambda key: store.download(key, download)):
        fault = cloud.proxy.lose_answer(after=after) if rate is None else cloud.proxy.slow_answer(rate, after=after)
        assert (read("a") == DATA, fault.hits) == (True, 1)


def test_a_stalled_read_lets_go_of_the_callers_buffer(cloud, store, quick_stalls):
    def consume(source, size):
        # A map cannot be closed while there is a view of it.
        with mmap.mmap(-1, size) as buffer, memoryview(buffer) as view:
            return view[: source.readinto(view)].tobytes()

    store.write("a", DATA)
    stall = cloud.proxy.slow_answer(0, after=500_000)
    assert (store.download("a", consume) == DATA, stall.hits) == (True, 1)


def test_a_transfer_that_moves_outlasts_the_deadline_and_the_limit_on_stalls(cloud, store, monkeypatch):
    store.write("a", DATA * 3)
    monkeypatch.setattr("grug.storage.retry.STALL_SECONDS", 2)
    cloud.proxy.slow_answer(len(DATA))
    assert store.within(0).download("a", download) == DATA * 3


def test_a_service_that_is_only_slow_gets_longer_on_each_try(cloud, store, quick_stalls):
    store.write("a", b"slow")
    cloud.proxy.latency = 0.7
    assert store.read("a") == b"slow"


def test_a_create_whose_answer_was_lost_knows_its_own_write(cloud, store):
    # GCS refuses the second creator at the request that opens its upload.
    for wins, method in ((True, WRITES), (False, "PUT|POST")):
        lost = cloud.proxy.lose_answer(method)
        assert (store.create("owner", b"same"), lost.hits) == (wins, 1)


def test_a_create_whose_first_try_was_lost_yields_to_the_creator_who_came_between(cloud):
    rival = open_store(cloud.url)
    cloud.proxy.answer(503, WRITES, times=1)
    assert not open_store(cloud.url).patient(PATIENCE, lambda error: rival.create("owner", b"")).create("owner", b"")


@pytest.mark.parametrize("status", [404, 410])
def test_an_upload_that_gcs_has_dropped_begins_again(gcs, status):  # noqa: F811
    gcs.proxy.answer(status, WRITES, times=1)
    (store := open_store(gcs.url)).write("a", DATA)
    assert store.read("a") == DATA


def test_an_error_does_not_show_the_address_of_an_upload(gcs):  # noqa: F811
    gcs.proxy.answer(403, WRITES, body="refused: /o?upload_id=upload-1")
    with pytest.raises(StorageError, match="refused") as raised:
        open_store(gcs.url).write("a", b"")
    assert "upload-1" not in str(raised.value)


def test_a_read_asks_gcs_what_googles_own_client_asks(gcs, monkeypatch):  # noqa: F811
    # Or the client leaves a thread behind that retries, with draws from the global generator, during later tests.
    monkeypatch.setenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    (store := open_store(gcs.url)).write("a/é +%?*", b"0123")
    blob = storage.Client.create_anonymous_client().bucket("grug").blob("run/a/é +%?*")
    assert store.read_range("a/é +%?*", 1, 3) == blob.download_as_bytes(start=1, end=2) == b"12"
    ours, theirs = [(sent.path, sent.headers["range"]) for sent in gcs.proxy.requests if "/download/" in sent.path]
    assert ours == theirs


def test_a_listing_goes_on_after_an_empty_page(cloud, store):
    store.write("a/b", b"")
    store.write("a/c", b"")
    # Both servers take a name as a token.
    name = store.path("a/a").split("/", 3)[3]
    if cloud.url.startswith("gs"):
        page = json.dumps({"nextPageToken": name})
    else:
        token = f"<NextContinuationToken>{name}</NextContinuationToken>"
        page = f"<ListBucketResult><IsTruncated>true</IsTruncated>{token}</ListBucketResult>"
    empty = cloud.proxy.answer(200, "GET", f"^(?!.*(pageToken|continuation-token)).*{LISTINGS}", body=page)
    assert (store.list("a"), store.exists("a"), store.exists("a/b")) == (["b", "c"], True, True)
    store.delete("a")
    empty.stop()
    assert store.list("a") == []


def test_a_delete_sends_batches_concurrently_and_retries_in_the_callers_thread(cloud, store, monkeypatch):
    monkeypatch.setattr("grug.storage.objects.PAGE_KEYS", 4)
    for n in range(12):
        store.write(f"a/{n:02}", b"")
    threads = set()
    # No batch succeeds until the last page has been listed, which takes a delete that does not wait for each batch.
    throttled = cloud.proxy.answer(503, "POST", BATCHES)

    def on_retry(error):
        threads.add(threading.current_thread())
        if cloud.proxy.count("GET", LISTINGS) >= 3:
            throttled.stop()

    store.within(PATIENCE, on_retry).delete("a")
    assert (store.list(""), threads) == ([], {threading.current_thread()})
    assert cloud.proxy.count("POST", BATCHES) - throttled.hits in (3, 4)


@pytest.mark.parametrize("status", [503, 403])
def test_a_failure_within_a_batch_is_not_missed(cloud, store, status):
    for key in ("a/0", "a/1"):
        store.write(key, b"")
    if cloud.url.startswith("gs"):
        kind, answer = batch_answer([(404, "gone"), (status, "failed")])
    else:
        key, code = store.path("a/1").removeprefix("s3://grug/"), {503: "InternalError", 403: "AccessDenied"}[status]
        kind, answer = "", f"<DeleteResult><Error><Key>{key}</Key><Code>{code}</Code></Error></DeleteResult>"
    cloud.proxy.answer(200, "POST", BATCHES, times=1, body=answer, kind=kind)
    if status == 403:
        with pytest.raises(StorageError, match="the bucket's policy"):
            store.delete("a")
    else:
        store.delete("a")
        assert store.read("a/1") is None


def test_what_a_worker_does_draws_nothing_from_the_global_generator(cloud, store):
    before = random.getstate()
    *all_but_delete, _ = operations(store)
    for operation in all_but_delete:
        cloud.proxy.answer(503, times=1)
        operation()
    assert random.getstate() == before


def test_storage_goes_through_the_sites_proxy_unless_it_is_exempt(cloud, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{cloud.proxy.port}")
    # No resolver knows this name, so only a request through the proxy arrives.
    endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"), "http://storage.test")
    open_store(cloud.url, os.environ | endpoints).write("a", b"proxied")
    assert cloud.proxy.count(WRITES, "^http://storage.test/") == 1
    assert open_store(cloud.url).read("a") == b"proxied"
    assert cloud.proxy.count("GET", "^/") == 1


def test_forked_children_and_exit_handlers_use_a_store_that_is_in_use(cloud, store):
    subprocess.run([sys.executable, PROGRAMS / "fork_while_writing.py", cloud.url], check=True, timeout=PATIENCE)
    assert store.list("") == ["at-exit", "child-0", "child-1", "child-2", "parent"]
