"""`grug plan --diff`: how a config differs from another, or from the one that a run has stored."""

import os
from collections import defaultdict

from grug.cli.arguments import Arguments, resolve
from grug.cli.printing import show, show_json
from grug.config.resolved import Resolved
from grug.planning.diff import changes, written_changes
from grug.rundir.directory import RunDirectory
from grug.rundir.stored_config import in_directory, stored_config
from grug.storage import open_store
from grug.text import ranks_text


def show_diff(arguments: Arguments, other: str) -> None:
    """Print what changes in going from `other` to the config of `arguments`."""
    after = _with_absolute_dir(resolve(arguments))
    directory = _run_directory(other)
    if directory is None:
        before = _with_absolute_dir(resolve(Arguments(positionals=[other])))
    else:
        before = stored_config(directory)
    from_nodes = _node_variables(directory) if directory else {}
    if "--json" in arguments.flags:
        nodes = [{"variable": text, "ranks": ranks} for text, ranks in from_nodes.items()]
        show_json({"changes": [vars(change) for change in changes(before, after)], "from_nodes": nodes})
        return
    show("\n".join(map(str, written_changes(before, after))) or f"No difference from {other}.")
    if from_nodes:
        show("\nThe run's nodes added to these, which a plan cannot know:")
        show("\n".join(f"  {text}  ({ranks_text(ranks)})" for text, ranks in from_nodes.items()))


def _with_absolute_dir(resolved: Resolved) -> Resolved:
    url = str(resolved.config.run.dir)
    return in_directory(resolved, url.rstrip("/") if "://" in url else os.path.abspath(url))


def _run_directory(url: str) -> RunDirectory | None:
    if url.startswith(("s3://", "gs://")):
        directory = RunDirectory(open_store(url))
        return directory if directory.identity() else None
    return RunDirectory.existing(url) if os.path.exists(os.path.join(os.path.expanduser(url), "run.json")) else None


def _node_variables(directory: RunDirectory) -> dict[str, list[int]]:
    """Each NAME=VALUE to which a node's own environment added in the newest attempt, with the ranks that had it."""
    ranks = defaultdict(list)
    for worker in directory.environments(max(directory.attempts(), default=0)):
        for name, origin in worker["origins"].items():
            if "node" in (origin.values() if isinstance(origin, dict) else [origin]):
                ranks[f"{name}={worker['env'][name]}"].append(worker["rank"])
    return ranks
