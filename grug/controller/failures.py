"""What a failure is: its kind, whether it is a cause or only a symptom, and what would help."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from grug.config.schema import LaunchConfig
from grug.config.units import size
from grug.controller.spike_log import Spike
from grug.errors import ConfigError, GrugError, LaunchError, RunFailed
from grug.hostmem import oom
from grug.protocol import FailureKind

# What a healthy rank says when a peer has gone.
_LOST_A_PEER = re.compile(
    r"Gloo .{0,40}failed|/gloo/.*(closed by peer|reset by peer|(Read|Write) error|Timed out|Connection refused)"
    r"|remote process exited|ncclRemoteError|another task (died|has failed)|stopped sending heartbeats"
    r"|JAX distributed service detected fatal errors|[Ss]hutdown barrier|CoordinationService|coordination service"
)
# What JAX and the drivers say of a device that the last process has not yet let go of.
_DEVICE_BUSY = re.compile(
    r"TPU is already in use|libtpu multi-process lockfile|Device or resource busy|busy or unavailable"
    r"|CUDA_ERROR_DEVICE_UNAVAILABLE"
)
# And of one that is still coming up, which reads the same as one that was never there.
_DEVICE_ABSENT = re.compile(r"Unable to initialize backend|CUDA_ERROR_(SYSTEM_NOT_READY|NO_DEVICE|NOT_INITIALIZED)")
# What CUDA, NCCL and the kernel say of broken hardware. A program's own bugs cause Xid 13, 31, 43 and 45.
_NVLINK = re.compile(r"NVLINK_UNCORRECTABLE|NvlinkUncorrectable|(?i:\bnvlink:? (fatal )?(error|failure)|over nvlink)")
_BROKEN_DEVICE = re.compile(
    r"ECC_UNCORRECTABLE|ECCUncorrectable|(?i:uncorrectable ECC|\bECC error|fallen off the bus|GPU is lost)"
    r"|GPU requires reset|CUDA_ERROR_CONTAINED|\bXid\b(?: \(PCI:[\w:.]+\))?+\D{0,10}(?!(?:13|31|43|45)\b)\d+"
)
# Addresses, process ids, ports and times differ between two occurrences of one error.
_INCIDENTAL = re.compile(r"0x[0-9a-f]+|\d+:\d\d(:\d\d)?|\d{4,}|\d+\.\d+|attempts/\d+")
# What a program's own storage clients say during an outage.
_STORAGE_IS_DOWN = re.compile(
    r"SlowDown|Service ?Unavailable|Too ?Many ?Requests|Bad Gateway|Gateway Time-?out|EndpointConnectionError"
    r"|Stale file handle|Input/output error|Transport endpoint is not connected"
)
_RAYS_KILLER = re.compile(r"running low on memory|memory pressure|OutOfMemoryError|memory monitor")
_MEMORY_WORDS = {
    "device": "out of device memory",
    "host": "out of host memory",
    "kernel": "killed by the kernel for lack of host memory",
    "ray": "killed by Ray's memory monitor",
}


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    """`oom`, `error`, `killed`, `hang`, `storage` or `spike`; or `config` or `launch`, if training could not begin."""
    message: str
    rank: int | None = None
    host: str | None = None
    step: int | None = None
    last_lines: tuple[str, ...] = ()
    memory: str | None = None
    """For `oom`: `device`, `host`, `kernel` or `ray`."""
    bytes: int | None = None
    final: bool = False
    """A restart cannot help."""
    in_step: bool = False
    """A grug.Worker reported it from inside `step`."""
    node_lost: bool = False
    is_guess: bool = False
    """The evidence points at other ranks as much as at this one."""
    spike: Spike | None = field(default=None, compare=False)
    """The numbers that went wrong, if they did. A rollback may help where a restart cannot."""

    @cached_property
    def is_symptom(self) -> bool:
        """Whether it only says that a peer has gone."""
        return self.kind in ("error", "killed", "launch") and bool(_LOST_A_PEER.search(self.message))

    @property
    def is_environmental(self) -> bool:
        """Whether it lies with storage or with a node's devices, and so says nothing about the program."""
        if self.final:
            return False
        if self.kind == "launch":
            # One with no rank is the backend's, which has waited for its nodes already.
            return self.rank is not None
        named = any(pattern.search(self.message) for pattern in (_DEVICE_BUSY, _DEVICE_ABSENT, _STORAGE_IS_DOWN))
        return self.kind == "storage" or (self.kind in ("error", "killed") and named)

    @property
    def is_busy_device(self) -> bool:
        return bool(_DEVICE_BUSY.search(self.message))

    @property
    def is_absent_device(self) -> bool:
        return bool(_DEVICE_ABSENT.search(self.message)) and not self.is_busy_device

    @property
    def is_storage(self) -> bool:
        return self.kind == "storage" or bool(_STORAGE_IS_DOWN.search(self.message))

    @property
    def is_nvlink(self) -> bool:
        return bool(_NVLINK.search(self.message))

    @property
    def is_hardware(self) -> bool:
        """The message of a hang has a stack in it, whose names prove nothing."""
        return self.kind != "hang" and (self.is_nvlink or bool(_BROKEN_DEVICE.search(self.message)))

    @property
    def signature(self) -> str:
        """What two occurrences of one failure have in common, also on different nodes."""
        message = self.message
        for name in re.findall(r"[^\s()]+", self.host or ""):
            message = re.sub(rf"\b{re.escape(name)}\b", "", message)
        return f"{self.kind}: {_INCIDENTAL.sub('', message)}"

    def explains(self, earlier: "Failure") -> bool:
        """A peer of a broken device may fail first, and not say that it has lost it."""
        if self.is_symptom:
            return False
        return earlier.is_symptom or (self.is_hardware and not (earlier.is_hardware or earlier.final))

    def to_json(self) -> dict[str, Any]:
        shown = {name: getattr(self, name) for name in ("rank", "message", "host", "step", "memory", "bytes")}
        kind = "error" if self.kind in ("config", "launch", "storage") else self.kind
        return {"kind": kind, **shown, "last_lines": list(self.last_lines)}

    def describe(self) -> str:
        if self.rank is None:
            return self.message
        if self.kind in ("config", "launch"):
            return f"rank {self.rank} on {self.host}: {self.message}"
        when = f" at step {self.step}" if self.step else ""
        lines = [
            f"rank {self.rank} on {self.host} {'hung' if self.kind == 'hang' else 'failed first'}{when}: {self.message}"
        ]
        if self.last_lines:
            lines += ["Its last lines:", *(f"  {line}" for line in self.last_lines[-12:])]
        return "\n".join(lines)

    def as_error(self, note: str) -> GrugError:
        kind = {"config": ConfigError, "launch": LaunchError}.get(self.kind, RunFailed)
        return kind(f"{self.describe()}\n{note}" if note else self.describe())


def from_loss(reason: str) -> Failure:
    if _RAYS_KILLER.search(reason):
        return Failure("oom", reason, memory="ray")
    return Failure("killed", f"its node or its supervisor was lost. {reason}", node_lost=True)


def with_memory_advice(failure: Failure, config: LaunchConfig) -> Failure:
    """If it was for lack of memory: whose, how much, and the settings that would help."""
    readable = failure.kind in ("error", "killed") and not (
        failure.final or failure.is_environmental or failure.is_hardware
    )
    memory = failure.memory or (oom.exhausted_memory(failure.message) if readable else None)
    if memory is None:
        return failure
    asked = oom.requested_bytes(failure.message) if memory in ("device", "host") else None
    headline = _MEMORY_WORDS[memory] + (f", asking for {size(asked)}" if asked else "")
    message = (
        f"{headline}. {failure.message.rstrip('.')}.\nWhat would help: {'; '.join(_remedies(memory, failure, config))}."
    )
    return replace(failure, kind="oom", memory=memory, bytes=asked, message=message)


def _remedies(memory: str, failure: Failure, config: LaunchConfig) -> list[str]:
    if memory != "device":
        remedies = [f"lower checkpoint.staging_per_process ({size(config.checkpoint.staging_per_process)})"]
        if config.allocator.kind == "jemalloc" and config.allocator.dirty_decay_ms:
            remedies.append("allocator.dirty_decay_ms=0")
        remedies.append("fewer processes on each node, or nodes with more memory")
        if memory == "ray":
            remedies.append("a higher RAY_memory_usage_threshold on the nodes")
    elif config.run.command is None:
        remedies = [
            "more trainer.data.microbatches",
            "lower trainer.data.batch or trainer.data.sequence",
            "more devices",
        ]
        if not config.trainer.model.remat:
            remedies.append("trainer.model.remat=true")
    else:
        remedies = ["a smaller batch for each device", "more devices, or a larger mesh.expert"]
    if memory == "device" and config.cluster.profile.platform == "gpu":
        remedies.append("a higher env.XLA_PYTHON_CLIENT_MEM_FRACTION")
    if failure.in_step and config.faults.on_oom == "raise":
        remedies.append("faults.on_oom=skip, if only a rare batch is too large")
    return remedies
