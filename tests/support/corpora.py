"""Makes files of data, and opens them as a worker does. Import `own_folder` to use it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from grug.config.loading import load
from grug.config.schema import LaunchConfig
from grug.config.sections.data import DataConfig
from grug.config.sections.run import RunConfig
from grug.config.sections.trainer import ModelConfig, TrainerConfig
from grug.launcher.preflight import check_data
from grug.train.data.gang import Gang
from grug.train.data.opening import DataOpener
from grug.train.data.sources import PATHS_KEY

PROSE = "In the beginning was the naïve word,  and the word was 言葉.\n"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write(path, content):
    with fsspec.open(path, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return path


def config_of(*paths, vocab=1000, sequence=2, **settings):
    trainer = TrainerConfig(ModelConfig(vocab=vocab), DataConfig(paths, sequence=sequence, **settings))
    return LaunchConfig(run=RunConfig(dir="run"), trainer=trainer)


def read_all(config, gang=None, saved=None):
    with DataOpener(config, gang or Gang()).open(saved) as data:
        corpus = data.corpora[PATHS_KEY]
        return corpus.read(0, corpus.tokens).tolist()


def tokens(*paths, **settings):
    return read_all(config_of(*paths, **settings))


def text(*paths, **settings):
    return bytes(tokens(*paths, **settings)).decode()


def check(config, *overrides):
    check_data(load(config, overrides, shell={}))


def read_together(configs, ranks_per_node=1):
    """A thread for each rank's config. Returns what each one reads."""
    barrier, told = threading.Barrier(len(configs)), {}

    def exchange(topic, value):
        values = told.setdefault(topic, [])
        values += [value] if value else []
        barrier.wait(60)
        return values

    def rank_reads(rank):
        try:
            return read_all(configs[rank], Gang(rank, len(configs), ranks_per_node, exchange))
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(configs), "rank") as pool:
        return list(pool.map(rank_reads, range(len(configs))))
