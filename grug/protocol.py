"""The messages between a worker's process, its supervisor and the launcher.

They travel as lines of JSON and are never stored: all three ends come from one copy of grug.
This module does no I/O and imports nothing that does, so that pure code can use it.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, NotRequired, Self, TypedDict

from grug.config.rank_info import RankInfo as RankInfo

SUPERVISOR_SOCKET = "GRUG_SUPERVISOR"
# How long a supervisor holds back a process's `Failed`, waiting for its `ExitHandlersRan`.
EXIT_HANDLER_SECONDS = 5.0
# In the run directory. XProf and TensorBoard look for `plugins/profile` below it.
PROFILES = "profiles"
EVERY_RANK = -1
EVERY_ATTEMPT = 0

FailureKind = Literal["config", "launch", "error", "killed", "hang", "oom", "storage", "spike"]
FaultKind = Literal["kill", "hang", "preemption", "lost_node", "silent_node"]
NODE_FAULTS: tuple[FaultKind, ...] = ("lost_node", "silent_node")
Moment = Literal["training", "snapshot", "save", "recovery"]
ActivityKind = Literal["phase", "compile", "save"]
# A metric is a number or an array of numbers, as nested lists.
Metric = float | list["Metric"]
Metrics = dict[str, Metric]

_TYPES: dict[str, type["Message"]] = {}


def snapshot_name(attempt: int, step: int) -> str:
    return f"step-{step}-attempt-{attempt}"


def spare_address(hold: int, local_rank: int, ranks_per_node: int) -> int:
    """What stands for the rank in an envelope, to or from a supervisor that has none."""
    return EVERY_RANK - 1 - (hold * ranks_per_node + local_rank)


def spare_at(address: int, ranks_per_node: int) -> tuple[int, int]:
    """The hold and the local rank of a `spare_address`."""
    return divmod(EVERY_RANK - 1 - address, ranks_per_node)


# What messages carry


@dataclass(frozen=True)
class NodeInfo:
    """A node that is large enough for its share of the gang."""

    host: str
    address: str
    """How the other nodes reach it."""
    gpus: tuple[str, ...] = ()
    """Once it is held: the GPUs that the backend gave the gang here, in the order of the local ranks."""
    id: str = ""
    """The backend's own name for it."""
    domain: str = ""
    """The NVLink domain or the TPU slice that it is likely to fail with, if its labels name one."""
    position: int = 0
    """A TPU host's number in its slice."""
    accelerator: str = ""
    """What its label says that it has."""


class AllocatorSettings(TypedDict):
    """The allocator's settings as a process reads them back. The system allocator has only a `kind`."""

    kind: str
    version: NotRequired[str]
    dirty_decay_ms: NotRequired[int]
    muzzy_decay_ms: NotRequired[int]
    arenas: NotRequired[int]
    background_thread: NotRequired[bool]
    reuse_large: NotRequired[bool]


class ProbedAllocator(AllocatorSettings):
    """What a bare Python read back on the node, and the library that was preloaded into it."""

    library: str | None


class DecaySettings(TypedDict, total=False):
    """The `allocator` settings that can change in a live run."""

    dirty_decay_ms: int
    muzzy_decay_ms: int


class CadenceSettings(TypedDict, total=False):
    """The `checkpoint` and `recovery` settings that can change in a live run, as a config file would give them."""

    every_steps: int | None
    every_time: str | None
    keep_last: int
    keep_every_steps: int | None
    snapshot_every_steps: int | None


class EnvironmentRecord(TypedDict):
    """What one rank runs with, as the run directory stores it. Secrets are masked."""

    rank: int
    node: int
    groups: list[str]
    command: list[str] | None
    env: dict[str, str | None]
    origins: dict[str, str | dict[str, str]]
    """For each variable, where it was set. One that is merged from options has an origin for each option."""
    allocator: ProbedAllocator
    cpus: list[int] | None
    """The CPUs that it is pinned to, if any."""


class ReplicaDifference(TypedDict):
    """Devices that should hold the same part of an array, and do not.

    Only the first few of a save have their ranks, and between them they name every odd one.
    """

    leaf: str
    ranks: list[int]
    """Those that hold the replicas that were compared."""
    odd_ranks: list[int]
    """Those that differ from the majority. Empty if there is none."""


class ThreadStack(TypedDict):
    name: str
    is_main: bool
    frames: list[str]
    """Each as `file:line in function`, innermost first."""


class StoredConfig(TypedDict):
    """What `Resolved.to_json` gives: everything but the values of secrets."""

    config: dict[str, Any]
    origins: dict[str, str]
    environment: list[dict[str, Any]]
    warnings: list[str]
    schema: dict[str, str]
    choice_modules: list[str]


# Messages and their addresses


@dataclass(frozen=True)
class Message:
    """The base of all messages. One whose fields are not plain JSON overrides `to_json` and `_from_fields`."""

    # A message that is not urgent waits a moment for others, so that they travel in one batch.
    urgent: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        _TYPES[cls.__name__] = cls

    def to_json(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **vars(self)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Message":
        fields = data.copy()
        return _TYPES[fields.pop("type")]._from_fields(fields)

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)


class Envelope(NamedTuple):
    """A message to or from one rank of one attempt. Those of an earlier attempt are dropped."""

    attempt: int
    rank: int
    message: Message

    def to_json(self) -> list[Any]:
        return [self.attempt, self.rank, self.message.to_json()]

    @staticmethod
    def from_json(data: list[Any]) -> "Envelope":
        return Envelope(data[0], data[1], Message.from_json(data[2]))


# Between the launcher and its backend


@dataclass(frozen=True)
class Hold(Message):
    """Reserve these nodes with a supervisor for each local rank, and give back all others.

    The first one makes the backend join its cluster and send `NodesFound`.
    """

    nodes: dict[str, int]
    """The number of each node's hold, by its id. A new number means new supervisors."""
    missing: int = 0
    """How many more to ask an autoscaler for."""
    unwanted: list[str] = field(default_factory=list)
    """The ids of nodes that cannot be among those."""


@dataclass(frozen=True)
class Assign(Message):
    """From now on the ranks are the supervisors of these holds, in order."""

    holds: list[int]


@dataclass(frozen=True)
class NodesFound(Message):
    """The nodes that answer. It is sent again whenever they change."""

    free: list[NodeInfo]
    """Those that this run holds, or could."""
    busy: list[NodeInfo] = field(default_factory=list)
    draining: list[str] = field(default_factory=list)
    """The ids of nodes that have had notice of preemption. They are in neither list."""
    shortage: str = ""
    """What the gang needs and what the cluster has, in words for the user."""
    growing: bool = False
    """An autoscaler is trying to add nodes."""

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {name: list(map(vars, getattr(self, name))) for name in ("free", "busy")}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        free, busy = ([NodeInfo(**n | {"gpus": tuple(n["gpus"])}) for n in fields.pop(key)] for key in ("free", "busy"))
        return cls(free, busy, **fields)


@dataclass(frozen=True)
class NodeReady(Message):
    """Its supervisors have started."""

    hold: int
    gpus: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class NodeLost(Message):
    """The backend has given the hold up. The node is found again if it answers."""

    hold: int
    reason: str
    local_rank: int = 0
    """The supervisor that was missed first."""
    cause: Literal["lost", "taken", "launch"] = "lost"
    """`taken`: it was not free after all. `launch`: its supervisors' environment could not be built."""


@dataclass(frozen=True)
class Lost(Message):
    """The whole backend is gone."""

    reason: str


# Between the launcher and a supervisor


@dataclass(frozen=True)
class ReservePort(Message):
    """Hold a free port for JAX's coordinator until `Start`. Asked again before that, give the same one."""


@dataclass(frozen=True)
class PortReserved(Message):
    port: int


@dataclass(frozen=True)
class Prepare(Message):
    """Work out the worker's environment on its node, and check its allocator in a bare Python."""

    rank: RankInfo
    address: str
    spec: "WorkerSpec"
    secrets: dict[str, str] = field(repr=False)
    node_env: dict[str, str] | None = field(repr=False)
    """Stands in for the supervisor's own environment when the node is the launcher's machine."""
    storage_seconds: float
    """For how long to retry a request to storage."""
    peer: int | None = None
    """The rank, on another node, whose supervisor keeps copies of this one's snapshots."""
    standby: bool = False
    """This is for the next attempt. Start its process now, hold it at `Join`, and answer `Standby`."""
    spare: bool = False
    """The node has no ranks yet, and `rank` is a guess. Answer `Prepared`, also if there is to be a `standby`."""

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"rank": vars(self.rank), "spec": vars(self.spec)}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        rank = fields.pop("rank")
        return cls(
            rank=RankInfo(**rank | {"groups": tuple(rank["groups"])}), spec=WorkerSpec(**fields.pop("spec")), **fields
        )


@dataclass(frozen=True)
class Prepared(Message):
    environment: EnvironmentRecord
    warnings: list[str]
    starts_worker: bool = False
    """The command's source calls `grug.Worker.start()`. Only rank 0 looks."""


@dataclass(frozen=True)
class Standby(Message):
    """The rank's next process is waiting or, with no `pid`, there is none."""

    pid: int | None
    problem: str | None = None


@dataclass(frozen=True)
class Start(Message):
    """Run the command that `Prepare` set up, or let the standby go on if it was set up in the same way."""


@dataclass(frozen=True)
class Running(Message):
    """The rank's process. It is sent again whenever the process or its allocator settings change."""

    pid: int
    allocator: AllocatorSettings | None
    """As the process read it back, or None while no Python process has reported."""


@dataclass(frozen=True)
class Output(Message):
    """Lines for the launcher to show."""

    urgent = False
    lines: list[str]


@dataclass(frozen=True)
class Logged(Message):
    """Output for the launcher to store. It goes straight to the recorder, and the controller never sees it."""

    urgent = False
    block: str
    """As `rundir.output_format` compresses it, in base64."""


@dataclass(frozen=True)
class StepSeen(Message):
    """A line of output has matched `watch.step_pattern`."""

    urgent = False
    step: int
    seconds: float
    metrics: Metrics


@dataclass(frozen=True)
class Usage(Message):
    """A sample of the worker's host memory."""

    urgent = False
    rss_bytes: int
    peak_rss_bytes: int
    page_faults: int
    training_page_faults: int = 0
    """Those since the first step ended."""


@dataclass(frozen=True)
class CacheUse(Message):
    """How many of the worker's programs the compile cache has had, and lacked, in this attempt."""

    urgent = False
    hits: int
    misses: int


@dataclass(frozen=True)
class SetDecay(Message):
    decay: DecaySettings


@dataclass(frozen=True)
class DumpStacks(Message):
    """Answer with the worker's Python `Stacks`."""


@dataclass(frozen=True)
class Stacks(Message):
    text: str
    frozen: bool
    """A process was stopped, or did not answer."""


@dataclass(frozen=True)
class ShowStacks(Message):
    """For a user. Unlike `DumpStacks`, it must leave no mark on a worker, which may be healthy."""

    key: str


@dataclass(frozen=True)
class StacksShown(Message):
    key: str
    threads: list[ThreadStack]
    problem: str | None = None
    """Why some are missing, or all."""


@dataclass(frozen=True)
class Terminate(Message):
    """Send the command SIGTERM."""


@dataclass(frozen=True)
class Kill(Message):
    """Kill the worker and all that it started. `Exited` follows, even if it never started."""


@dataclass(frozen=True)
class Fence(Message):
    """From the backend: the launcher is out of reach, and may start the rank elsewhere. End the worker."""

    reason: str


@dataclass(frozen=True)
class Exited(Message):
    """The worker and all that it started are gone."""

    returncode: int | None
    """Negative for a signal. None if it never started, or if `Kill` ended it."""
    last_lines: list[str]
    killed_for_memory: bool = False
    uncaught: str | None = None
    """The exception that ended the command's own Python, if one did."""


@dataclass(frozen=True)
class Failed(Message):
    """`config` and `launch` mean that training could not begin."""

    kind: FailureKind
    message: str
    final: bool = False
    """A restart cannot help."""
    step: int | None = None
    """Set if it happened inside this step."""
    non_finite: bool = False
    """That step gave NaN or infinity, so `faults.on_non_finite` decides."""


@dataclass(frozen=True)
class Retrying(Message):
    """A request to storage has failed, and is being made again. It is sent every few seconds while that goes on."""

    message: str


@dataclass(frozen=True)
class Preempted(Message):
    """A worker was sent SIGTERM, or a node is being drained."""

    reason: str


@dataclass(frozen=True)
class SnapshotCopied(Message):
    """The peer has a copy of this rank's part of the snapshot, unless there is an `error`."""

    name: str
    error: str | None = None


@dataclass(frozen=True)
class StoreSnapshot(Message):
    """Write `owner`'s share of the checkpoint at `key`, from this supervisor's memory."""

    name: str
    owner: int
    key: str
    seconds: float


@dataclass(frozen=True)
class SnapshotStored(Message):
    owner: int
    key: str
    bytes: int = 0
    error: str | None = None


@dataclass(frozen=True)
class DropSnapshots(Message):
    """Release their memory."""


@dataclass(frozen=True)
class InjectFault(Message):
    """For a drill: harm the worker `delay` seconds into the next such moment, or just before that ends.

    The backend carries out one of the NODE_FAULTS itself, at once.
    """

    kind: FaultKind
    moment: Moment
    delay: float


@dataclass(frozen=True)
class FaultInjected(Message):
    kind: FaultKind
    moment: Moment


# Between a worker's process and its supervisor


@dataclass(frozen=True)
class AllocatorReport(Message):
    """Every Python process of a worker sends this before it runs any of its own code."""

    pid: int
    allocator: AllocatorSettings


@dataclass(frozen=True)
class AllocatorChanged(Message):
    """What a process reads back after a `SetDecay`."""

    pid: int
    allocator: AllocatorSettings


@dataclass(frozen=True)
class OwnStacks(Message):
    """Every Python process sends this while its supervisor wants it."""

    pid: int
    threads: list[ThreadStack]


@dataclass(frozen=True)
class Signalled(Message):
    """This process is handling a SIGTERM."""

    pid: int
    in_gang: bool


@dataclass(frozen=True)
class Uncaught(Message):
    """An exception is ending this process, which is in no JAX gang."""

    pid: int
    message: str


@dataclass(frozen=True)
class ExitHandlersRan(Message):
    """The process that sent `Failed` has run its exit handlers, and may be killed."""


@dataclass(frozen=True)
class Proceed(Message):
    """The answer that a process waits for after `AllocatorReport`."""


@dataclass(frozen=True)
class Join(Message):
    """This process is a grug.Worker."""

    pid: int
    used_devices: bool = False
    """It has started JAX's runtime already, which a standby could not do beside it."""
    read_variables: list[str] | None = None
    """The variables that a standby has looked at so far. None if that is not known."""


@dataclass(frozen=True)
class LoadProgram(Message):
    """The answer is the compile cache's entry, as bare bytes. It is empty for a miss."""

    key: str


@dataclass(frozen=True)
class StoreProgram(Message):
    """An entry of `size` bytes follows, which took `seconds` to compile."""

    key: str
    size: int
    seconds: float


@dataclass(frozen=True)
class ProgramLookedUp(Message):
    hit: bool


@dataclass(frozen=True)
class OpenSlot(Message):
    """Ask for memory to write a snapshot into, other than the slots in `keep`."""

    size: int
    keep: list[int]


@dataclass(frozen=True)
class OpenSnapshot(Message):
    """Ask for the slot that holds a snapshot, after fetching it from `holder` if one is given."""

    name: str
    holder: int | None


@dataclass(frozen=True)
class SlotOpened(Message):
    """It comes with the slot's file descriptor, unless there is an `error`."""

    slot: int = 0
    error: str | None = None


@dataclass(frozen=True)
class WorkerSpec(Message):
    """What every rank is told about the run and this attempt. It is the answer to `Join`."""

    resolved: StoredConfig
    run_dir: str
    run_id: str
    attempt: int
    has_checkpoint: bool
    skipped: list[int]
    """The steps that `faults.on_oom=skip` leaves out."""
    marked_step: int | None
    """The newest checkpoint that `watch.checkpoints` shows."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """Those to set or remove, in a standby that was started for another place in the gang."""


# Between a grug.Worker and the launcher, relayed by the supervisor


@dataclass(frozen=True)
class ForWorker(Message):
    """The base of the messages that a supervisor passes on to its grug.Worker."""


@dataclass(frozen=True)
class WantCheckpoint(Message):
    """Ask what to restore, once this rank has tried the last offer."""

    damage: str | None = None
    from_peer: bool = False
    """It has restored a snapshot from another node's copy."""


@dataclass(frozen=True)
class Offer(ForWorker):
    """Restore this checkpoint or this snapshot or, with neither, go on from `step`."""

    step: int
    run_dir: str | None = None
    key: str | None = None
    snapshot: str | None = None
    holder: int | None = None
    """The rank whose supervisor has a copy of this one's part of the snapshot."""
    init_format: str | None = None
    """For `run.init_from`, who wrote it: `grug`, or with no `key`, `orbax`, `levanter` or `huggingface`."""


@dataclass(frozen=True)
class Ready(Message):
    """This rank has its state, restored or fresh."""


@dataclass(frozen=True)
class StepDone(Message):
    urgent = False
    step: int
    seconds: float
    metrics: Metrics
    gap_seconds: float = 0.0
    """From the end of the step before to the start of this one: a wait for a save, a collection, an evaluation."""
    waited_seconds: float = 0.0
    """The part of both in which the host only waited for its devices and, through them, for its peers."""


@dataclass(frozen=True)
class Busy(Message):
    """A `phase`, a `compile` or a wait for a `save` begins or has `ended`. Phases nest, and each has its own two."""

    urgent = False
    kind: ActivityKind
    ended: bool = False
    name: str = ""
    seconds: float = 0.0
    step: int = 0


@dataclass(frozen=True)
class Notice(Message):
    """A warning for the user."""

    warning: str


@dataclass(frozen=True)
class AskPosition(ForWorker):
    """Report the last step passed, and pass no other until `AtStep`."""


@dataclass(frozen=True)
class Position(Message):
    step: int


@dataclass(frozen=True)
class AtStep(ForWorker):
    """Open the step barrier, and say what every rank does when it has finished `step`."""

    step: int
    save: bool
    then_stop: bool
    cadence: CadenceSettings | None
    """The settings from this step on, if they change."""


@dataclass(frozen=True)
class Cadence(Message):
    """The settings that this rank now has."""

    settings: CadenceSettings


@dataclass(frozen=True)
class SetFaults(ForWorker):
    """The `faults` section from now on, as a config file would give it. The backend reads it on its way."""

    key: str
    """That of the user's request."""
    faults: dict[str, Any]


@dataclass(frozen=True)
class FaultsSet(Message):
    key: str


@dataclass(frozen=True)
class Profile(ForWorker):
    """Trace the next steps into the run directory."""

    key: str
    steps: int


@dataclass(frozen=True)
class Profiled(Message):
    """It is sent for each file that is stored, in case the rank ends before it is `done`."""

    key: str
    steps: list[int]
    """Those that were traced."""
    files: dict[str, str]
    """The path of the file for `xprof`, and of that for `perfetto`."""
    done: bool
    problem: str | None = None
    """Why there are fewer steps or files than were asked for."""


@dataclass(frozen=True)
class SaveStarted(Message):
    step: int


@dataclass(frozen=True)
class ShareSaved(Message):
    """This rank's part of a checkpoint is durable, unless there is an `error`."""

    step: int
    blocked_seconds: float
    total_seconds: float
    queued_seconds: float = 0.0
    """The part of `blocked_seconds` that went on waiting for the save before."""
    resident_bytes: int = 0
    """The process's memory when the save before had ended and this one had no buffers yet."""
    bytes: int = 0
    non_finite: list[str] = field(default_factory=list)
    error: str | None = None
    differing: list[ReplicaDifference] = field(default_factory=list)
    """Each of these was saved from one replica alone."""


@dataclass(frozen=True)
class SaveEnded(ForWorker):
    """The launcher has committed this save or given it up, so the next may begin."""

    step: int
    committed: bool


@dataclass(frozen=True)
class SnapshotStarted(Message):
    urgent = False
    step: int


@dataclass(frozen=True)
class SnapshotTaken(Message):
    """This rank's part of a snapshot is whole and finite in its supervisor's memory, unless there is an `error`."""

    step: int
    slot: int = 0
    bytes: int = 0
    blocked_seconds: float = 0.0
    total_seconds: float = 0.0
    previous: str | None = None
    """The snapshot that counts until this one does. Its copy must not be overwritten."""
    error: str | None = None
    differing: list[ReplicaDifference] = field(default_factory=list)


@dataclass(frozen=True)
class SnapshotEnded(ForWorker):
    """The next snapshot may begin. If this one is `kept`, that may overwrite the one before it."""

    step: int
    kept: bool


@dataclass(frozen=True)
class Leaving(Message):
    """This rank's loop is over, and its last save has ended."""

    step: int
