"""What a plan for a cluster has that is only right for a trial on one machine."""

import os
from collections.abc import Iterator

from grug.config.resolved import Resolved
from grug.config.tree import DEFAULT


def oversights(resolved: Resolved) -> Iterator[str]:
    config, cluster = resolved.config, resolved.config.cluster
    # With several nodes and no address, it is meant for `grug submit` or for an allocation.
    if cluster.backend == "local" or (cluster.on_this_machine and cluster.nodes == 1 and not cluster.slurm):
        return
    if config.run.command is None and not (config.trainer.data.paths or config.trainer.data.sources):
        yield (
            "this run on a cluster would train on the sample text, Python's manual, since trainer.data.paths is empty. "
            "Set it to your corpus."
        )
    if "://" not in (folder := str(config.run.dir)) and not os.path.isabs(folder):
        origin = resolved.origins["run.dir"]
        yield (
            f"{'' if origin == DEFAULT else f'{origin}: '}run.dir={folder} is a relative path, which depends on where "
            "the launcher starts. On a cluster, give s3://, gs:// or an absolute path that every node mounts."
        )
