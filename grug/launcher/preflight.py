"""Checks that need this machine, made before anything is created."""

import os
from dataclasses import replace

from grug.config.resolved import Resolved
from grug.config.schema import recovery_of
from grug.config.sections.data import BYTE_TOKENIZER
from grug.errors import ConfigError, NotHere
from grug.hostmem.forecast import forecast
from grug.hostmem.process import node_memory
from grug.huggingface.locating import is_remote
from grug.rundir.stored_config import in_directory, open_directory, storage_env
from grug.storage import open_store


def ready_to_run(resolved: Resolved) -> Resolved:
    """The config with absolute paths, since workers may start in another folder."""
    config, cluster = resolved.config, resolved.config.cluster
    if not cluster.on_this_machine and "://" in str(cluster.address):
        raise ConfigError(
            f"cluster.address={cluster.address} is not `auto` or a head's HOST:PORT. "
            "From outside a cluster, use `grug submit --address http://HEAD:8265`."
        )
    if cluster.on_this_machine and cluster.nodes > 1:
        raise ConfigError(
            f"cluster.nodes={cluster.nodes}, but without cluster.address the run has only this machine. "
            "Give a Ray cluster's address, or set cluster.nodes=1 and raise cluster.processes_per_node. "
            "On Slurm, run it inside an allocation or use `grug submit --slurm`."
        )
    if config.run.command is None:
        check_data(resolved)
    if problem := forecast(config, resolved.mesh, node_memory() if cluster.on_this_machine else None).problem:
        raise ConfigError(problem)
    if config.run.init_from is not None and not is_remote(config.run.init_from):
        run = replace(config.run, init_from=open_store(config.run.init_from).url)
        resolved = replace(resolved, config=replace(config, run=run))
    if (cache := recovery_of(config).cache_location) is not None:
        recovery = replace(recovery_of(config), compile_cache=open_store(cache).url)
        resolved = replace(resolved, config=replace(resolved.config, recovery=recovery))
    return in_directory(resolved, open_store(str(config.run.dir)).url)


def check_data(resolved: Resolved) -> None:
    """Raises ConfigError for files that are missing or cannot be read, and for a tokenizer that does not suit."""
    from grug.train.data.checks import check_files
    from grug.train.data.tokenizer import choose_separator, load_tokenizer
    from grug.train.data.tokenizer_files import TokenizerFiles, is_path

    config, env = resolved.config, storage_env(resolved, on_node=resolved.config.cluster.on_this_machine)
    check_files(config, env)
    name = config.trainer.data.tokenizer
    if not (name == BYTE_TOKENIZER or (is_path(name) if config.cluster.on_this_machine else os.path.exists(name))):
        return
    try:
        choose_separator(config.trainer, load_tokenizer(config.trainer, TokenizerFiles(config, env).current()))
    except NotHere:
        if config.cluster.on_this_machine:
            raise
    except ConfigError:
        # A run that goes on keeps the separator that it has, which only its checkpoint knows.
        if not (config.run.init_step or open_directory(resolved).launch()):
            raise


def hand_over_tokenizer(resolved: Resolved) -> None:
    """Copies a tokenizer that is a file here into the run directory, for a cluster that may not see this disk."""
    from grug.train.data.tokenizer_files import TokenizerFiles

    config = resolved.config
    if config.run.command is None and os.path.isabs(name := config.trainer.data.tokenizer) and os.path.exists(name):
        files = TokenizerFiles(config, storage_env(resolved, on_node=False))
        files.keep(files.current())
