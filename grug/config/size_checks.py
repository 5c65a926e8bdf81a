"""Warnings about the size of a gang: a batch that has to be padded, and a min_nodes that has no effect."""

from collections.abc import Iterator

from grug.config.hardware import Problem
from grug.config.nearest import either
from grug.config.parsing.sources import presets
from grug.config.resolved import Resolved
from grug.config.sizes import gang_sizes, nodes_per_step


def size_warnings(resolved: Resolved) -> Iterator[Problem]:
    """None is an error, because neither a preset's min_nodes nor its batch may refuse a smaller cluster.nodes."""
    yield from _padding_warnings(resolved)
    yield from _min_nodes_warnings(resolved)


def _padding_warnings(resolved: Resolved) -> Iterator[Problem]:
    data, devices = resolved.config.trainer.data, resolved.config.cluster.devices
    if resolved.config.run.command is not None or not (padding := data.padding_rows(devices)):
        return
    padded, unit = data.batch + padding, devices * data.microbatches
    parts = f" and {data.microbatches} microbatches" if data.microbatches > 1 else ""
    yield (
        "trainer.data.batch",
        f"trainer.data.batch={data.batch} does not divide among {devices} devices{parts}, so it is padded to {padded} "
        f"with masked rows, which waste {100 * padding / padded:.3g}% of each step. "
        f"Use a multiple of {unit}, such as {either([rows for rows in (padded - unit, padded) if rows])}.",
    )


def _min_nodes_warnings(resolved: Resolved) -> Iterator[Problem]:
    cluster = resolved.config.cluster
    if cluster.min_nodes is None or cluster.min_nodes == cluster.nodes or len(gang_sizes(resolved)) > 1:
        return
    # Whoever tries a preset on a smaller cluster has not asked for its min_nodes.
    if cluster.min_nodes > cluster.nodes and _is_preset(resolved.origins["cluster.min_nodes"]):
        return
    step = nodes_per_step(resolved)
    advice = f"Use at most {cluster.nodes - step}." if step < cluster.nodes else "It needs a mesh.data above 1."
    yield (
        "cluster.min_nodes",
        f"cluster.min_nodes={cluster.min_nodes} lets the gang lose none of its {cluster.nodes} nodes: "
        f"it shrinks along mesh.data, by {step} at a time. {advice}",
    )


def _is_preset(origin: str) -> bool:
    return origin.rpartition(":")[0] in {path.name for path in presets().values()}
