"""`grug tokens`: the corpora in a token cache, and the pruning of old ones."""

import time

from grug.cli.arguments import Arguments
from grug.cli.printing import show, show_json
from grug.errors import EXIT_FINISHED, ConfigError
from grug.report.outlook import ago
from grug.storage import open_store
from grug.text import columns, one_line
from grug.train.data.cache import IN_RUN_DIR, cached_corpora, remove_corpus, users_cache


def tokens_command(arguments: Arguments) -> int:
    cache = open_store(arguments.positionals[0] if arguments.positionals else users_cache())
    if arguments.positionals and not cache.exists(""):
        raise ConfigError(f"{cache.url} does not exist. Give a run directory, or a trainer.data.cache_dir.")
    if cache.exists(IN_RUN_DIR):
        cache = cache.child(IN_RUN_DIR)
    now, age = time.time(), arguments.flags.get("--prune")
    corpora = sorted(cached_corpora(cache), key=lambda corpus: -corpus["used"])
    for corpus in corpora:
        corpus["pruned"] = age is not None and now - corpus["used"] >= age
        if corpus["pruned"]:
            remove_corpus(cache, corpus["name"])
    if "--json" in arguments.flags:
        show_json(corpora)
    elif not corpora:
        show(f"{cache.url} holds no tokenized corpus.")
    else:
        rows = [
            [
                corpus["name"][:12],
                "pruned" if corpus["pruned"] else "whole" if corpus["finished"] else "unfinished",
                "?" if corpus["tokens"] is None else f"{corpus['tokens']:,}",
                ago(corpus["used"], now),
                one_line(corpus["tokenizer"] or "?"),
                one_line(" ".join(corpus["paths"]) or "?"),
            ]
            for corpus in corpora
        ]
        show("\n".join([cache.url, *columns([["corpus", "state", "tokens", "used", "tokenizer", "paths"], *rows])]))
    return EXIT_FINISHED
