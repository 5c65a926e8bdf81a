"""Finds what is wrong with the data before any worker starts, from the beginning of each file."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

from grug.config.schema import LaunchConfig
from grug.errors import ConfigError, NotHere, StorageError
from grug.storage.retry import PATIENCE_SECONDS
from grug.train.data.documents import read_documents
from grug.train.data.sources import Absent, Source, expand, file_sets

# Every launch pays for the check, so of a corpus with more files it takes this many, and one of each kind.
MOST_FILES = 1000
_THREADS = 16
_MOST_PROBLEMS = 10
_SAMPLE_IDS = 4096

T = TypeVar("T")


def check_files(config: LaunchConfig, env: Mapping[str, str]) -> None:
    """For a cluster, what this machine cannot reach is left to the workers."""
    problems: list[str] = []
    # The launcher and the nodes share the service that holds the run directory.
    scheme, is_url, _ = str(config.run.dir).partition("://")

    def attempt(check: Callable[[], T], path: str = "") -> T | None:
        try:
            return check()
        except (ConfigError, StorageError) as error:
            if config.cluster.on_this_machine and isinstance(error, StorageError):
                raise
            is_absent_everywhere = isinstance(error, Absent) and is_url and path.startswith(f"{scheme}://")
            if config.cluster.on_this_machine or is_absent_everywhere or not isinstance(error, NotHere | StorageError):
                problems.extend(error.args)
        return None

    for files in file_sets(config.trainer):
        sources = [each for path in files.paths for each in attempt(partial(expand, path, files.key, env), path) or ()]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(attempt, _checks(_sample(sources), files.text_key, config, env)))
    if problems:
        more = [f"And {len(problems) - _MOST_PROBLEMS:,} more."] if len(problems) > _MOST_PROBLEMS else []
        raise ConfigError(*sorted(problems)[:_MOST_PROBLEMS], *more)


def _sample(sources: Sequence[Source]) -> list[Source]:
    kinds = {posixpath.splitext(source.path)[1]: source for source in sources}
    spread = sources[:: -(-len(sources) // MOST_FILES) or 1]
    return list({source.name: source for source in [*spread, *list(kinds.values())[:MOST_FILES]]}.values())


def _checks(
    sources: Sequence[Source], text_key: str, config: LaunchConfig, env: Mapping[str, str]
) -> list[Callable[[], object]]:
    checks: list[Callable[[], object]] = [
        partial(_check_text, each, text_key) for each in sources if not each.holds_tokens
    ]
    if len(checks) == len(sources):
        return checks
    # Only token files need numpy.
    from grug.train.data.token_files import Ranges, checked_ids, layout_of

    ranges, trainer = Ranges(env, PATIENCE_SECONDS), config.trainer

    def check_tokens(source: Source) -> None:
        tokens, dtype, offset = layout_of(source, trainer.data.token_dtype, ranges)
        if tokens:
            end = offset + (source.size - offset) // tokens * min(tokens, _SAMPLE_IDS)
            checked_ids(ranges.read(source, offset, end), dtype, source, trainer.model.vocab)

    return checks + [partial(check_tokens, each) for each in sources if each.holds_tokens]


def _check_text(source: Source, text_key: str) -> None:
    with closing(read_documents(source, text_key)) as documents:
        next(iter(next(documents, ())), None)
