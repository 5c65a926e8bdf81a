import struct

import numpy as np
import pytest
from support.corpora import check, config_of, own_folder, tokens, write  # noqa: F401
from support.s3 import s3, s3_server  # noqa: F401

from grug.errors import ConfigError
from grug.train.data.gang import Gang
from grug.train.data.opening import DataOpener

IDS = np.arange(6000) * 7 % 1000


def npy(name, array):
    np.save(name, array)
    return name


@pytest.mark.parametrize(
    "array", [IDS.astype("u2"), IDS.astype(">i4"), IDS.reshape(60, 100)], ids=["u2", "big", "rows"]
)
def test_an_npy_file_is_read_as_its_header_says(array):
    assert tokens(npy("a.npy", array), token_dtype="uint8") == IDS.tolist()


def test_raw_ids_take_the_type_of_their_index_their_header_or_the_config(tmp_path):
    write("d/megatron.bin", IDS.astype("<i4").tobytes())
    write("d/megatron.idx", b"MMIDIDX\0\0" + struct.pack("<QB", 1, 4) + bytes(16))
    write("d/llm-c.bin", struct.pack("<3i", 20240520, 1, len(IDS)).ljust(1024, b"\0") + IDS.astype("<u2").tobytes())
    assert tokens("d") == IDS.tolist() * 2
    # OLMo's .npy files have no header.
    write("d/olmo.npy", IDS.astype("<u4").tobytes())
    assert tokens("d", write("z.txt", "z"), token_dtype="uint32") == [*IDS.tolist() * 3, *b"z\n\n"]
    assert [path.stat().st_size for path in tmp_path.glob("cache/**/*.tokens")] == [3]


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: write("a.bin", bytes(8)), {}, "Set trainer.data.token_dtype"),
        (lambda: write("a.bin", bytes(7)), {"token_dtype": "uint16"}, "no whole number of uint16"),
        (lambda: write("a.bin", IDS.astype("u2").tobytes()), {"token_dtype": "uint32"}, "outside trainer.model.vocab"),
        (lambda: npy("a.npy", -IDS), {}, "has the id -999"),
        (lambda: npy("a.npy", IDS / 2), {}, "holds float64"),
        (lambda: npy("a.npy", IDS.reshape(60, 100).T), {}, "Fortran order"),
        (lambda: write("a.npy", b"\x93NUMPY\1\0\4\0oops"), {}, "damaged header"),
    ],
)
def test_a_token_file_that_is_unclear_or_wrong_is_refused_before_a_run(make, settings, message):
    with pytest.raises(ConfigError, match=message):
        check(config_of(make(), **settings))


def test_a_file_that_is_cut_short_is_named_before_and_during_a_run(tmp_path):
    with DataOpener(config_of(npy("a.npy", IDS)), Gang()).open() as data:
        write("a.npy", (tmp_path / "a.npy").read_bytes()[:-8])
        with pytest.raises(ConfigError, match=r"a\.npy is gone or cut short"):
            data.corpora["trainer.data.paths"].read(5990, 10)
    with pytest.raises(ConfigError, match="does not hold the 6,000 ids"):
        check(config_of("a.npy"))


@pytest.mark.slow
def test_a_row_from_s3_is_one_request_for_its_range_and_outlasts_throttling(s3, monkeypatch):  # noqa: F811
    from grug.storage import open_store

    open_store(s3.url).write("data/a.bin", IDS.astype("u2").tobytes())
    open_store(s3.url).write("data/b.txt", b"text")
    config = config_of(f"{s3.url}/data", token_dtype="uint16", cache_dir=f"{s3.url}/cache")
    with DataOpener(config, Gang()).open() as data:
        corpus, before = data.corpora["trainer.data.paths"], len(s3.proxy.requests)
        assert corpus.read(100, 50).tolist() == IDS[100:150].tolist()
        assert [request.headers["range"] for request in s3.proxy.requests[before:]] == ["bytes=200-299"]
        with s3.proxy.answer(503, "GET", "", times=2):
            assert corpus.read(5999, 9).tolist() == [IDS[-1], *b"text\n\n"]
    # The launcher has the credentials only through the config.
    for name in s3.env.keys() & {"AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}:
        monkeypatch.setenv(name, s3.env[name] if "URL" in name else "wrong")
    check(config, *(f"env.{name}={s3.env[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")))


@pytest.mark.slow
def test_for_a_cluster_a_missing_url_is_an_error_if_the_run_is_on_that_service(s3):  # noqa: F811
    config = config_of(f"{s3.url}/none/*.bin")
    check(config, "cluster.address=auto")
    with pytest.raises(ConfigError, match="matches no file"):
        check(config, "cluster.address=auto", f"run.dir={s3.url}/run")
