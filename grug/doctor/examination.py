"""The process that runs every check on every node. `grug.doctor.process` starts it."""

import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from grug.config.resolved import Resolved
from grug.doctor import devices, host, port, storage
from grug.doctor.findings import Finding, grouped
from grug.doctor.nodes import Call, Patient, ask, ray_nodes, split, this_machine
from grug.errors import GrugError
from grug.process.channel import Channel

# The first call also waits for Ray to install the runtime environment.
_FIRST_SECONDS = 120
_SECONDS = 60


class Examination:
    def __init__(self, resolved: Resolved) -> None:
        self._resolved = resolved
        self._findings: list[tuple[str | None, Finding]] = []

    def run(self, scratch: Path) -> dict[str, Any]:
        config = self._resolved.config
        try:
            here = config.cluster.on_this_machine
            patients, verdict = this_machine(config.cluster) if here else ray_nodes(config, scratch)
        except GrugError as error:
            patients, verdict = [], Finding("cluster", "failed", str(error))
        self._findings.append((None, verdict))
        save = self._examine(patients) if patients else None
        return {
            "ok": all(finding.status != "failed" for _, finding in self._findings),
            "nodes": [patient.name for patient in patients],
            "checks": grouped(self._findings),
            "save": save,
        }

    def _examine(self, patients: Sequence[Patient]) -> dict[str, Any] | None:
        resolved = self._resolved
        versions = self._ask("cluster", patients, lambda _: (host.versions,), _FIRST_SECONDS)
        patients = _among(patients, versions)
        workers = [patient for patient in patients if patient.seats_workers]
        self._note(host.judge_versions(resolved.config, {each.name: versions[each.name] for each in workers}))
        self._ask("allocator", workers, lambda _: (host.check_allocator, resolved))
        self._ask("devices", workers, lambda each: (devices.check_devices, resolved, each.reserved))
        self._ask("memory", workers, lambda _: (host.check_memory, resolved))

        ports = self._ask("port", workers, lambda each: (port.listen, each.address))
        listeners = {each.name: (each.address, ports[each.name]) for each in _among(workers, ports)}
        self._ask("port", _among(workers, ports), lambda _: (port.dial, listeners))

        rates = self._probe_storage(patients)
        verdict, save = storage.estimate_save(
            resolved, {each.name: rates[each.name] for each in _among(workers, rates)}
        )
        self._findings.append((None, verdict))
        return save

    def _probe_storage(self, patients: Sequence[Patient]) -> dict[str, float]:
        """The rate of each node that passes. A node without workers counts too, since it may get the launcher."""
        url, folder = str(self._resolved.config.run.dir), f".grug-doctor-{secrets.token_hex(6)}"
        probes = {each.name: storage.Probe(self._resolved, folder, each.name, n) for n, each in enumerate(patients)}
        won: dict[str, bool] | None = None
        try:
            won = self._ask("storage", patients, lambda each: (probes[each.name].claim,))
            winners = self._ask("storage", _among(patients, won), lambda each: (probes[each.name].read_claim,))
            self._note(apart := storage.judge_sharing(url, won, winners))
            sharing = [each for each in _among(patients, winners) if each.name not in apart]
            rates = self._ask("storage", sharing, lambda each: (probes[each.name].measure,))
        finally:
            removed, stuck = split(ask("storage", patients, lambda each: (probes[each.name].remove,), _SECONDS))
        # A node that could not write has said why already.
        self._note({name: finding for name, finding in stuck.items() if name in won})
        passed = Finding("storage", "ok", f"{url}: exclusive create, write, read back and delete")
        self._note({name: passed for name in rates if name in removed})
        return rates

    def _ask(
        self, check: str, patients: Sequence[Patient], call: Callable[[Patient], Call], seconds: float = _SECONDS
    ) -> dict[str, Any]:
        """Notes the findings among the answers, and returns the rest."""
        answers, findings = split(ask(check, patients, call, seconds))
        self._note(findings)
        return answers

    def _note(self, findings: Mapping[str, Finding]) -> None:
        self._findings.extend(findings.items())


def _among(patients: Sequence[Patient], answers: Mapping[str, Any]) -> list[Patient]:
    return [patient for patient in patients if patient.name in answers]


def main() -> None:
    owner = Channel(socket.socket(fileno=int(sys.argv[1])))
    os.set_inheritable(int(sys.argv[1]), False)
    orders = iter(owner)
    order = next(orders)
    resolved = Resolved.from_json(order["resolved"], secrets=order["secrets"])

    def interrupt_when_told() -> None:
        next(orders, None)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    # It raises KeyboardInterrupt, which removes the probe on its way out. SIGINT itself may be ignored here.
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt_when_told, daemon=True).start()
    try:
        report = Examination(resolved).run(Path(order["scratch"]))
    except KeyboardInterrupt:
        report = None
    if "ray" in sys.modules:
        from grug.backends.ray.probes import leave

        leave()
    owner.send(report)
    # A thread may be stuck on a dead mount.
    os._exit(0)


if __name__ == "__main__":
    main()
