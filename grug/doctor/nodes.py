"""The nodes to examine, and a way to ask them all at once."""

import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grug.backends.ray import fitting
from grug.config.schema import LaunchConfig
from grug.config.sections.cluster import ClusterConfig
from grug.doctor.findings import Finding
from grug.text import count

Call = tuple[Any, ...]
"""A function and its arguments."""


@dataclass(frozen=True)
class Patient:
    name: str
    address: str
    submit: Callable[..., Future[Any]]
    seats_workers: bool = True
    reserved: bool = False
    """Whether Ray has given out any of its accelerators."""


def this_machine(cluster: ClusterConfig) -> tuple[list[Patient], Finding]:
    patients = [Patient(socket.gethostname(), "127.0.0.1", ThreadPoolExecutor(8).submit)]
    if cluster.nodes == 1:
        return patients, Finding("cluster", "ok", f"this machine, {patients[0].name}")
    detail = (
        f"cluster.nodes={cluster.nodes}, but only this machine was checked. "
        "Set cluster.backend=ray and cluster.address, which is `auto` on a node of the cluster."
    )
    return patients, Finding("cluster", "failed", detail)


def ray_nodes(config: LaunchConfig, scratch: Path) -> tuple[list[Patient], Finding]:
    from grug.backends.ray.probes import probe_all_nodes

    cluster, visits = config.cluster, probe_all_nodes(config, scratch)
    nodes = [visit.node for visit in visits]
    large = fitting.large_enough(cluster, nodes)
    kind, hosts = cluster.profile.platform.upper(), Counter(visit.host for visit in visits)
    patients = [
        Patient(
            visit.host if hosts[visit.host] == 1 else f"{visit.host}/{visit.id[:8]}",
            visit.node.address,
            visit.submit,
            # A node that has lost one of its GPUs is too small for the gang, and is the very one to look at.
            seats_workers=visit.node in large or (kind == "GPU" and kind in visit.node.total),
            reserved=kind != "CPU" and visit.node.free.get(kind, 0) < visit.node.total.get(kind, 0),
        )
        for visit in visits
    ]
    if len(large) < cluster.nodes:
        advice = "Add nodes, or change cluster.nodes, processes_per_node or devices_per_process."
        verdict = Finding("cluster", "failed", f"{fitting.shortage(cluster, nodes)}. {advice}")
    else:
        fit = f"{len(large)} of {count(len(nodes), 'node')} can take workers"
        verdict = Finding("cluster", "ok", f"{fit}, and the run needs {cluster.nodes}")
    return sorted(patients, key=lambda patient: (len(patient.name), patient.name)), verdict


def ask(check: str, patients: Sequence[Patient], call: Callable[[Patient], Call], seconds: float) -> dict[str, Any]:
    """Each node's answer, or else a failure of `check` that says why there is none."""
    futures = {patient.name: patient.submit(*call(patient)) for patient in patients}
    wait(futures.values(), seconds)
    return {name: _answer(check, future, seconds) for name, future in futures.items()}


def _answer(check: str, future: Future[Any], seconds: float) -> Any:
    if not future.done():
        suspects = "its mount and its route to the storage" if check == "storage" else "its load and its Ray logs"
        return Finding(check, "failed", f"no answer in {seconds:g} s. Check {suspects}, or replace the node.")
    if error := future.exception():
        lines = str(error).strip().splitlines() or [repr(error)]
        advice = "Check that the node is up, and that its Python has grug's dependencies."
        return Finding(check, "failed", f"the check did not run: {lines[-1][:400].rstrip('.')}. {advice}")
    return future.result()


def split(answers: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Finding]]:
    """The plain answers, and the findings that came in place of one."""
    findings = {name: answer for name, answer in answers.items() if isinstance(answer, Finding)}
    return {name: answer for name, answer in answers.items() if name not in findings}, findings
