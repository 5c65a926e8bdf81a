"""The compile cache's storage: what it serves, what it replaces, and how large it gets."""

import pytest

from grug.storage import open_store
from grug.supervisor.compile_cache import CompileCache

MIB = 1 << 20


@pytest.fixture
def attempt(tmp_path):
    """Runs `work` on a new cache over the same folder, and waits for its writes."""

    def attempt(work, limit=100 * MIB, rank=0):
        cache = CompileCache(open_store(str(tmp_path / "cache")), limit, rank, 2, attempt.warnings.append)
        try:
            return work(cache)
        finally:
            cache.close()

    attempt.warnings = []
    return attempt


def entries(tmp_path):
    return sorted((tmp_path / "cache/programs").iterdir())


def test_any_rank_finds_what_another_has_stored_and_does_not_store_it_again(attempt, tmp_path):
    attempt(lambda cache: cache.store("a", b"first", 2.0), rank=1)
    attempt(lambda cache: cache.store("a", b"second", 2.0))
    assert attempt(lambda cache: [cache.load("a"), cache.load("b")]) == [b"first", None]
    assert len(list((tmp_path / "cache/index").iterdir())) == 1


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"X"])
def test_a_torn_entry_is_a_miss_and_is_replaced(attempt, tmp_path, damage):
    attempt(lambda cache: cache.store("a", b"program", 2.0))
    [entry] = entries(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    assert attempt(lambda cache: [cache.load("a"), cache.store("a", b"again", 2.0)]) == [None, None]
    assert attempt(lambda cache: cache.load("a")) == b"again"


def test_an_entry_that_jax_could_not_load_is_replaced(attempt):
    attempt(lambda cache: cache.store("a", b"unloadable", 2.0))
    attempt(lambda cache: [cache.load("a"), cache.store("a", b"again", 2.0)])
    assert attempt(lambda cache: cache.load("a")) == b"again"


def test_an_entry_under_the_name_of_another_is_not_served(attempt, tmp_path):
    attempt(lambda cache: [cache.store(key, key.encode(), 2.0) for key in "ab"])
    one, other = entries(tmp_path)
    one.write_bytes(other.read_bytes())
    assert attempt(lambda cache: [cache.load("a"), cache.load("b")]) in ([b"a", None], [None, b"b"])


def test_the_cache_keeps_to_its_limit_by_dropping_quick_compiles_and_then_the_oldest(attempt, tmp_path):
    (mine := tmp_path / "cache/programs/notes").parent.mkdir(parents=True)
    mine.write_text("not the cache's")
    compiles = {"oldest": 9, "old": 9, "quick": 0.1, "new": 9, "quick too": 0.1, "newest": 9}
    attempt(lambda cache: [cache.store(key, bytes(MIB), seconds) for key, seconds in compiles.items()], 3 * MIB)
    attempt(lambda cache: cache.store("larger than the limit", bytes(4 * MIB), 9), 3 * MIB)
    assert attempt(lambda cache: [key for key in compiles if cache.load(key)]) == ["old", "new", "newest"]
    assert len(entries(tmp_path)) == 4 and mine.exists()


def test_storage_that_refuses_costs_one_warning(attempt, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert attempt(lambda cache: [cache.load("a"), cache.store("a", b"1", 2), cache.store("b", b"2", 2)])[0] is None
    [warning] = attempt.warnings
    assert "recovery.compile_cache cannot be used" in warning
