"""Finds the nodes, and runs each check on all of them at once."""

import secrets
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grug.backends.ray import fitting
from grug.backends.ray.versions import require_installed
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.config.sections.cluster import ClusterConfig
from grug.doctor import devices, host, port, storage
from grug.doctor.findings import Finding, grouped
from grug.errors import GrugError
from grug.text import count

# The first call also waits for Ray to install the runtime environment.
_FIRST_CALL_SECONDS = 120
_CALL_SECONDS = 60

Call = tuple[Any, ...]
"""A function and its arguments."""


@dataclass(frozen=True)
class Node:
    """A node to check."""

    name: str
    address: str
    submit: Callable[..., Future[Any]]
    """Calls a function with its arguments on the node."""
    takes_workers: bool = True
    reserved: bool = False
    """Whether Ray has given out any of its accelerators."""


class CheckRunner:
    """Runs the checks in order, and collects their findings. A node that cannot be reached is left out of the rest."""

    def __init__(self, resolved: Resolved) -> None:
        self._resolved = resolved
        self._findings: list[tuple[str | None, Finding]] = []

    def run(self, scratch: Path) -> dict[str, Any]:
        config = self._resolved.config
        try:
            here = config.cluster.on_this_machine
            nodes, finding = _local_nodes(config.cluster) if here else _ray_nodes(config, scratch)
        except GrugError as error:
            nodes, finding = [], Finding("cluster", "failed", str(error))
        self._findings.append((None, finding))
        save = self._check_nodes(nodes) if nodes else None
        return {
            "ok": all(finding.status != "failed" for _, finding in self._findings),
            "nodes": [node.name for node in nodes],
            "checks": grouped(self._findings),
            "save": save,
        }

    def _check_nodes(self, nodes: Sequence[Node]) -> dict[str, Any] | None:
        resolved = self._resolved
        versions = self._call("cluster", nodes, lambda _: (host.versions,), _FIRST_CALL_SECONDS)
        nodes = _answered(nodes, versions)
        workers = [node for node in nodes if node.takes_workers]
        self._record(host.judge_versions(resolved.config, {each.name: versions[each.name] for each in workers}))
        self._call("allocator", workers, lambda each: (host.check_allocator, resolved, each.address))
        self._call("devices", workers, lambda each: (devices.check_devices, resolved, each.reserved))
        self._call("memory", workers, lambda _: (host.check_memory, resolved))

        ports = self._call("port", workers, lambda each: (port.listen, each.address))
        listeners = {each.name: (each.address, ports[each.name]) for each in _answered(workers, ports)}
        self._call("port", _answered(workers, ports), lambda _: (port.dial, listeners))

        rates = self._probe_storage(nodes)
        finding, save = storage.estimate_save(
            resolved, {each.name: rates[each.name] for each in _answered(workers, rates)}
        )
        self._findings.append((None, finding))
        return save

    def _probe_storage(self, nodes: Sequence[Node]) -> dict[str, float]:
        """The write rate of each node that passes. The launcher may run on any node, so all are checked."""
        url, folder = str(self._resolved.config.run.dir), f".grug-doctor-{secrets.token_hex(6)}"
        probes = {each.name: storage.Probe(self._resolved, folder, each.name, n) for n, each in enumerate(nodes)}
        won: dict[str, bool] | None = None
        try:
            won = self._call("storage", nodes, lambda each: (probes[each.name].claim,))
            winners = self._call("storage", _answered(nodes, won), lambda each: (probes[each.name].read_claim,))
            self._record(unshared := storage.judge_sharing(url, won, winners))
            sharing = [each for each in _answered(nodes, winners) if each.name not in unshared]
            rates = self._call("storage", sharing, lambda each: (probes[each.name].measure,))
        finally:
            removed, stuck = _split_findings(
                _call_all("storage", nodes, lambda each: (probes[each.name].remove,), _CALL_SECONDS)
            )
        # A node that could not write has already reported why, so its failed delete is not reported too.
        self._record({name: finding for name, finding in stuck.items() if name in won})
        passed = Finding("storage", "ok", f"{url}: exclusive create, write, read back and delete")
        self._record({name: passed for name in rates if name in removed})
        return rates

    def _call(
        self, check: str, nodes: Sequence[Node], call: Callable[[Node], Call], seconds: float = _CALL_SECONDS
    ) -> dict[str, Any]:
        """Call every node. Records the answers that are findings, and returns the others by node name."""
        answers, findings = _split_findings(_call_all(check, nodes, call, seconds))
        self._record(findings)
        return answers

    def _record(self, findings: Mapping[str, Finding]) -> None:
        self._findings.extend(findings.items())


def _answered(nodes: Sequence[Node], answers: Mapping[str, Any]) -> list[Node]:
    return [node for node in nodes if node.name in answers]


def _local_nodes(cluster: ClusterConfig) -> tuple[list[Node], Finding]:
    nodes = [Node(socket.gethostname(), "127.0.0.1", ThreadPoolExecutor(8).submit)]
    if cluster.nodes == 1:
        return nodes, Finding("cluster", "ok", f"this machine, {nodes[0].name}")
    detail = (
        f"cluster.nodes={cluster.nodes}, but only this machine was checked. "
        "Set cluster.backend=ray and cluster.address, which is `auto` on a node of the cluster."
    )
    return nodes, Finding("cluster", "failed", detail)


def _ray_nodes(config: LaunchConfig, scratch: Path) -> tuple[list[Node], Finding]:
    require_installed()
    from grug.backends.ray.probes import probe_all_nodes

    cluster, probes = config.cluster, probe_all_nodes(config, scratch)
    resources = [probe.node for probe in probes]
    large = fitting.large_enough(cluster, resources)
    kind, hosts = cluster.profile.platform.upper(), Counter(node.host for node in resources)
    nodes = [
        Node(
            probe.node.host if hosts[probe.node.host] == 1 else f"{probe.node.host}/{probe.node.id[:8]}",
            probe.node.address,
            probe.submit,
            # A node that has lost one of its GPUs is too small for the gang, but it is the one most worth checking.
            takes_workers=probe.node in large or (kind == "GPU" and kind in probe.node.total),
            reserved=kind != "CPU" and probe.node.free.get(kind, 0) < probe.node.total.get(kind, 0),
        )
        for probe in probes
    ]
    if len(large) < cluster.nodes:
        advice = "Add nodes, or change cluster.nodes, processes_per_node or devices_per_process."
        finding = Finding("cluster", "failed", f"{fitting.shortage(cluster, resources)}. {advice}")
    else:
        fit = f"{len(large)} of {count(len(resources), 'node')} can take workers"
        finding = Finding("cluster", "ok", f"{fit}, and the run needs {cluster.nodes}")
    return sorted(nodes, key=lambda node: (len(node.name), node.name)), finding


def _call_all(check: str, nodes: Sequence[Node], call: Callable[[Node], Call], seconds: float) -> dict[str, Any]:
    """Each node's answer, or else a failure of `check` that says why there is none."""
    futures = {node.name: node.submit(*call(node)) for node in nodes}
    wait(futures.values(), seconds)
    return {name: _result(check, future, seconds) for name, future in futures.items()}


def _result(check: str, future: Future[Any], seconds: float) -> Any:
    if not future.done():
        suspects = "its mount and its route to the storage" if check == "storage" else "its load and its Ray logs"
        return Finding(check, "failed", f"no answer in {seconds:g} s. Check {suspects}, or replace the node.")
    if error := future.exception():
        lines = str(error).strip().splitlines() or [repr(error)]
        advice = "Check that the node is up, and that its Python has grug's dependencies."
        return Finding(check, "failed", f"the check did not run: {lines[-1][:400].rstrip('.')}. {advice}")
    return future.result()


def _split_findings(answers: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Finding]]:
    """The plain answers, and the findings that came in place of one."""
    findings = {name: answer for name, answer in answers.items() if isinstance(answer, Finding)}
    return {name: answer for name, answer in answers.items() if name not in findings}, findings
