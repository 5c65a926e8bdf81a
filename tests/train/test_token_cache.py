import json
import os
import time
from dataclasses import replace

import pytest
from support.corpora import PROSE, config_of, own_folder, read_all, read_together, write  # noqa: F401

from grug.cli.main import main
from grug.config.sections.cluster import ClusterConfig
from grug.config.sections.run import RunConfig
from grug.errors import ConfigError, StorageError
from grug.train.data import building, documents
from grug.train.data.cache import CorpusFolder
from grug.train.data.gang import Gang
from grug.train.data.opening import DataOpener

LONG = [f"{number} {PROSE * 5}" for number in range(200)]
EXPECTED = list("".join(f"{each}\n\n" for each in [*LONG, "short"]).encode())


@pytest.fixture
def made(monkeypatch):
    """The parts that are tokenized, of a corpus with about twenty."""
    monkeypatch.setattr(building, "PART_CHARACTERS", 4000)
    monkeypatch.setattr(documents, "BLOCK_BYTES", 512)
    write("d/a.jsonl", "\n".join(json.dumps({"text": each}) for each in LONG))
    write("d/b.txt", "short")
    parts, add = [], CorpusFolder.add
    monkeypatch.setattr(CorpusFolder, "add", lambda self, part, ids: (add(self, part, ids), parts.append(part)))
    return parts


def on_cluster(config):
    return replace(config, cluster=ClusterConfig(address="auto"))


def test_a_cluster_tokenizes_each_part_once_into_the_run_directory_and_a_fork_reads_it(made, tmp_path):
    config = on_cluster(config_of("d"))
    assert read_together([config] * 4) == [EXPECTED] * 4
    assert len(made) == len(set(made)) == len(list(tmp_path.glob("run/tokens/*/*.tokens"))) > 15
    made.clear()
    fork = replace(config, run=RunConfig(dir="fork", init_from="run/checkpoints/step-00000005-attempt-1-0123abcd"))
    assert read_together([config] * 3) + read_together([fork] * 2) == [EXPECTED] * 5
    assert not made


def test_a_cache_on_each_nodes_own_disk_is_completed_by_that_node(made):
    nodes = [config_of("d", cache_dir=f"node{rank // 2}") for rank in range(4)]
    assert read_together(nodes, ranks_per_node=2) == [EXPECTED] * 4
    assert len(made) == 2 * len(set(made))


def test_nodes_with_different_files_are_an_error(made):
    with pytest.raises(ConfigError, match="rank 1 finds other files than rank 0"):
        read_together([config_of("d"), config_of("d/a.jsonl")])


@pytest.mark.parametrize(("sizes", "ranks"), [([1000], 8), ([900, 50, 50, 0], 4), ([10] * 100, 8), ([0], 3)])
def test_the_ranks_get_even_shares_that_cover_each_file(sizes, ranks):
    jobs = building.share_out(dict(enumerate(sizes)), ranks)
    for file in range(len(sizes)):
        own = [job for each in jobs for job in each if job.file == file]
        assert sorted(job.reader for job in own) == list(range(own[0].readers))
    assert max(sum(sizes[job.file] / job.readers for job in each) for each in jobs) <= 1.2 * sum(sizes) / ranks


def test_an_interrupted_build_goes_on_where_it_was_and_shows_its_progress(made, capsys, monkeypatch):
    def interrupt():
        if len(made) >= 8:
            raise KeyboardInterrupt
        return Gang().working()

    with pytest.raises(KeyboardInterrupt):
        read_all(config_of("d"), Gang(working=interrupt))
    printed, said = building.threading.Event(), []
    monkeypatch.setattr(building, "PROGRESS_SECONDS", 0.001)
    monkeypatch.setattr(building, "say", lambda line: (said.append(line), " left" in line and printed.set()))
    first = len(made)

    def wait_for_a_line():
        assert len(made) < first + 2 or printed.wait(60)
        return Gang().working()

    assert read_all(config_of("d"), Gang(working=wait_for_a_line)) == EXPECTED
    assert len(made) == len(set(made))
    assert ", from " in said[0] and "tokens" in said[-1]


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 5)], ids=["gone", "short"])
def test_a_part_that_is_lost_ends_the_attempt_and_is_made_again_alone(made, harm, tmp_path):
    read_all(config_of("d"))
    harm(next(tmp_path.glob("cache/**/0-3-*.tokens")))
    made.clear()
    with pytest.raises(StorageError, match="A restart tokenizes it again"):
        read_all(config_of("d"))
    assert read_all(config_of("d")) == EXPECTED
    assert [part.number for part in made] == [3]


def test_the_fingerprint_is_that_which_stored_checkpoints_hold(made):
    path = write("a.txt", " ".join(f"w{n * n % 300}" for n in range(100_001)))
    with DataOpener(config_of(path), Gang()).open() as data:
        assert data.record["fingerprints"] == {"trainer.data.paths": "450,674 tokens with the checksum 04c24562"}


def test_pruning_removes_only_corpora_that_no_run_has_read_lately(made, tmp_path, capsys, monkeypatch):
    cache, week_ago = tmp_path / "cache/grug/tokens", time.time() - 7 * 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: week_ago)
        read_all(config_of("d/a.jsonl"))
        read_all(config_of("d/b.txt"))
    read_all(config_of("d/b.txt"))
    for name in (f"{'a' * 32}.tokens", "notes.txt", f"{'b' * 32}/mine.txt"):
        os.utime(write(f"{cache}/{name}", "x"), (week_ago, week_ago))

    def listed(*words):
        capsys.readouterr()
        assert main(["tokens", *words, "--json"]) == 0
        return sorted((each["paths"], each["pruned"]) for each in json.loads(capsys.readouterr().out))

    assert listed("--prune", "3d") == [([], True), (["d/a.jsonl"], True), (["d/b.txt"], False)]
    assert listed(str(cache)) == [(["d/b.txt"], False)]
    assert len(list(cache.iterdir())) == 3
    assert main(["tokens"]) == 0 and "d/b.txt" in capsys.readouterr().out
    assert main(["tokens", "absent"]) == 2
