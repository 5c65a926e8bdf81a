"""All that the controller remembers. `State` lasts for a launch, and `Attempt` for one start of the gang."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from grug.checkpoint.cadence import is_permanent
from grug.checkpoint.catalog import Catalog, Checkpoint
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig, recovery_of
from grug.config.sections.recovery import RecoveryConfig
from grug.controller.alert_log import AlertLog
from grug.controller.bad_nodes import BadNodes
from grug.controller.effects import Effect, Record, Say, Send, StoreRollback, Warn
from grug.controller.events import Request, SetRequest, SettingChange, StopRequest
from grug.controller.failures import Failure
from grug.controller.hangs import Overdue, Watchdog
from grug.controller.holdings import Snapshot, Snapshots
from grug.controller.inspection import Inspections
from grug.controller.ledger import Ledger
from grug.controller.pace import Pace
from grug.controller.pool import Pool
from grug.controller.restarts import Outcome, RestartBudget
from grug.controller.spike_log import SpikeLog, Trial
from grug.controller.step_barrier import StepBarrier
from grug.controller.topology import Rank
from grug.protocol import EVERY_RANK, Envelope, InjectFault, Message, Metrics, Prepared, ShareSaved, Stacks

STORAGE_RETRY_SECONDS = 2.0
# A store takes up to about this long to give up on a request, and its error says more than a missed deadline.
STORAGE_ERROR_SECONDS = 30.0
_NEW_RUN_STORAGE_SECONDS = 30.0


class Phase(Enum):
    """A launch is in one of these at a time. docs/architecture.md gives the transitions and the deadlines."""

    NEW = auto()
    OPENING = auto()
    """The next attempt gets its number in the run directory."""
    PLACING = auto()
    """The gang's nodes are chosen, and the backend starts their supervisors."""
    RESERVING = auto()
    """Rank 0's supervisor reserves the coordinator's port."""
    PREPARING = auto()
    """Each supervisor works out and proves its worker's environment."""
    RECORDING = auto()
    """Those environments are stored. No worker starts before that."""
    STARTING = auto()
    """The workers start, and restore a checkpoint."""
    TRAINING = auto()
    STOPPING = auto()
    """The workers get their chance to save, for a stop, a preemption or a move."""
    DIAGNOSING = auto()
    """A deadline has passed, and the ranks' stacks are being collected."""
    AWAITING_CAUSE = auto()
    """Ranks have lost a peer, and the peer's own failure is not known yet."""
    SALVAGING = auto()
    """A rank has failed, and the save under way may still get all its shares."""
    KILLING = auto()
    SETTLING = auto()
    """The workers are gone, and what the attempt began in storage comes to an end."""
    ROLLING_BACK = auto()
    """The attempt has ended in a spike, and the record that takes the run back is being stored."""
    STORING = auto()
    """No worker is left, and the supervisors write the newest snapshot to storage before their memory goes."""
    CLOSING = auto()
    """The run has its verdict, and the last old checkpoints are being deleted."""
    ENDED = auto()


SETTING_UP = (Phase.RESERVING, Phase.PREPARING, Phase.RECORDING)
RUNNING = (Phase.STARTING, Phase.TRAINING, Phase.STOPPING)
ENDING = (Phase.DIAGNOSING, Phase.AWAITING_CAUSE, Phase.SALVAGING, Phase.KILLING, Phase.SETTLING)
WITHOUT_ATTEMPT = (Phase.NEW, Phase.OPENING, Phase.ROLLING_BACK, Phase.STORING, Phase.CLOSING, Phase.ENDED)


class Kind(Enum):
    """What the workers run. It selects a strategy."""

    WORKER = auto()
    COMMAND = auto()


@dataclass(frozen=True)
class InitSource:
    """The checkpoint that `run.init_from` names."""

    run_dir: str
    key: str | None
    """None if grug did not write it, and then `run_dir` is its own place."""
    format: str = "grug"


@dataclass(frozen=True)
class Launch:
    """What is known before the first event, and never changes."""

    run_id: str
    run_dir: str
    number: int = 1
    """The number of this launcher's lease."""
    earlier_attempts: int = 0
    total_steps: int | None = None
    source: InitSource | None = None
    node_env: dict[str, str] | None = field(default=None, repr=False)
    """The node's own environment, when the workers run on the launcher's machine."""
    unused_warning: str | None = None
    """Names the settings that a command will never see unless it is a grug.Worker."""
    epoch: float = 0.0
    """The Unix time at which the controller's clock reads 0."""
    smaller_sizes: tuple[int, ...] = ()
    """The numbers of nodes below `cluster.nodes` that the run may go on with."""
    line: int = 0
    """How many rollbacks the run had had before it."""
    evidence: Mapping[str, Any] | None = None
    """That of the last of those, if grug made it by itself."""
    is_replay: bool = True
    """Nothing has changed since the launch before, so a clean pass over that evidence's steps means something."""
    data: str = ""
    """A digest of the settings that choose the batches."""
    skipped_by_choice: frozenset[int] = frozenset()
    """The steps that rollbacks, or a fork's parent, leave out. They do not count against `faults.max_skips`."""


@dataclass(frozen=True)
class PlannedFault:
    """One of a drill's. It comes in the first such moment after `step`, or for `recovery` in the next restart."""

    step: int
    rank: int
    order: InjectFault


@dataclass
class Restore:
    """The ranks' search for a checkpoint that all of them can read."""

    offered: Snapshot | Checkpoint | InitSource | None = None
    answered: set[int] = field(default_factory=set)
    damage: str | None = None
    from_peer: bool = False
    done: bool = False


@dataclass
class Save:
    """The save under way. A rank begins none until its last has ended, so there is at most one."""

    checkpoint: Checkpoint
    began: float
    started: set[int] = field(default_factory=set)
    shares: dict[int, ShareSaved] = field(default_factory=dict)
    doomed: bool = False
    """A share is missing that can no longer come."""
    retried: bool = False
    """Storage has failed one of its requests."""
    commit_began: float | None = None


@dataclass
class StoringSnapshot:
    """A snapshot on its way to becoming a checkpoint, with no worker's help."""

    snapshot: Snapshot
    checkpoint: Checkpoint
    began: float
    asked: dict[int, int] = field(default_factory=dict)
    """For each rank whose share is not yet stored, the rank whose supervisor is writing it."""
    size: int = 0


@dataclass
class Standbys:
    """The processes that wait for the attempt after this one."""

    asked_for_port: bool = False
    port: int | None = None
    resolved: Resolved | None = None
    """The config that they were last prepared with."""
    refused: bool = False
    has_warned: bool = False


@dataclass(frozen=True)
class Outage:
    """Requests to storage are failing, and being made again."""

    message: str
    since: float
    last: float


@dataclass(frozen=True)
class RunWarning:
    message: str
    since: float


@dataclass
class MemorySamples:
    highest: dict[int, int] = field(default_factory=dict)
    """Each rank's highest resident bytes since the last record."""
    began: float | None = None
    due: float = -math.inf


@dataclass
class Attempt:
    number: int
    kind: Kind
    began: float
    saved_before: int | None
    """The step of the newest checkpoint when it began."""
    marked_step: int | None
    """The same, of the checkpoints that `watch.checkpoints` shows."""
    watchdog: Watchdog
    ranks: list[Rank] = field(default_factory=list)
    """Its topology. The world size is the length of this."""

    # Sets of ranks, so that "have all of them?" is a comparison of two lengths.
    prepared: dict[int, Prepared] = field(default_factory=dict)
    proven: set[int] = field(default_factory=set)
    in_loop: set[int] = field(default_factory=set)
    left: set[int] = field(default_factory=set)
    """Their loops have ended in good order."""
    failed: set[int] = field(default_factory=set)
    gone: set[int] = field(default_factory=set)
    lost: set[int] = field(default_factory=set)
    """Their supervisors are gone too."""

    port: int | None = None
    started: bool = False
    """The supervisors were told to start the workers."""
    restore: Restore = field(default_factory=Restore)
    resumed_from: int | None = None
    began_after: int = 0
    """That step or, in a new run, `run.init_step`."""
    barrier: StepBarrier = field(default_factory=StepBarrier)
    save: Save | None = None
    save_error: str | None = None
    """Why the last save failed, if it did."""
    last_save: Checkpoint | None = None
    """The save that ended last."""
    unconfirmed: dict[str, Save] = field(default_factory=dict)
    """Whole saves that training no longer waits for, and whose commit is still to be made or answered."""
    peers: list[int] = field(default_factory=list)
    """For each rank, the one on another node that keeps copies of its snapshots. Empty on a single node."""
    snapshot: Snapshot | None = None
    """The one under way. A rank begins none until its last has ended, so there is at most one."""
    snapshot_before: int | None = None
    """The step of the newest snapshot when it began."""
    owes_save: bool = False
    """It began from a snapshot, beyond a save that was due and never committed."""
    ended_in_save: bool = False
    standbys: Standbys = field(default_factory=Standbys)
    expects_worker: bool = False
    """The command has not started a grug.Worker, and there is reason to think that it will."""
    output_at: float = -math.inf
    highest_step: int | None = None
    """The highest step that any rank has finished or printed."""
    printed_step: int | None = None
    step_seconds: float = 0.0
    metrics: Metrics = field(default_factory=dict)
    memory: MemorySamples = field(default_factory=MemorySamples)

    cause: Failure | None = None
    """The first failure, unless a later one explains it."""
    preemption: str | None = None
    """Why it is to save and restart."""
    is_moving: bool = False
    """That is grug's own choice, to get onto other nodes."""
    has_tried_storing: bool = False
    """The snapshot that its placement endangers has had its chance to be stored."""
    placed_at: float = 0.0
    first_step_at: float | None = None
    noticed_at: float | None = None
    """When it last left training for a failure, a missed deadline, a preemption or a stop."""
    is_targeted: bool = False
    """A drill has asked for a fault."""
    was_harmed: bool = False
    terminated_at: float | None = None
    """When its commands were sent SIGTERM. From then on their exits are no failures."""
    cut_short: bool = False
    """It was ended with no further save."""
    overdue: Overdue | None = None
    phase_before_diagnosis: Phase = Phase.TRAINING
    stacks: dict[int, Stacks] = field(default_factory=dict)
    owing_stacks: set[int] = field(default_factory=set)
    stacks_path: str | None = None
    compiling_since: float | None = None
    """When a watched command was first found compiling, since its last step."""
    awaited_storage: set[type] = field(default_factory=set)
    """The kinds of effect, besides a commit, whose results its outcome waits for."""

    @property
    def step(self) -> int | None:
        """The last step that any rank has printed, or else that rank 0 has finished. None before training."""
        if self.printed_step is not None:
            return self.printed_step
        return (self.ranks[0].step or self.began_after) if self.restore.done else None

    @property
    def all_gone(self) -> bool:
        return len(self.gone) == len(self.ranks)

    @property
    def all_left(self) -> bool:
        return len(self.left) == len(self.ranks)

    @property
    def is_committing(self) -> bool:
        return self.save is not None and self.save.commit_began is not None

    def running_ranks(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.rank not in self.gone]

    def running_numbers(self) -> set[int]:
        return set(range(len(self.ranks))) - self.gone

    def add_failure(self, failure: Failure) -> None:
        if self.cause is None or failure.explains(self.cause):
            self.cause = failure


@dataclass
class Stop:
    """Why and how the launch is to end early."""

    reason: str | None = None
    by_keyboard: bool = False
    forced: bool = False
    """Workers do not save, and other commands get little time."""
    at_once: bool = False
    requests: list[StopRequest] = field(default_factory=list)

    @property
    def is_urgent(self) -> bool:
        return self.forced or self.at_once


@dataclass
class LiveChange:
    """The `grug set` under way: it is stored, then sent to the ranks, and then read back by each."""

    request: SetRequest
    stored: list[SettingChange] | None = None
    note: str | None = None
    """What comes of a change to the excluded nodes."""
    sent_at: float | None = None
    decay: dict[str, Any] = field(default_factory=dict)
    cadence: dict[str, Any] = field(default_factory=dict)
    owing_decay: set[int] = field(default_factory=set)
    owing_cadence: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""
    """Why there is no restart."""


class State:
    """`machine.handle` changes it in place, since a copy for each event would cost as much as the gang is large."""

    def __init__(
        self,
        launch: Launch,
        resolved: Resolved,
        now: float,
        *,
        checkpoints: Iterable[Checkpoint] = (),
        skipped: Iterable[int] = (),
        bad_nodes: BadNodes | None = None,
        lost_budget: Mapping[str, Any] | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        self.launch = launch
        self.resolved = resolved
        self.launched_at = self.now = now
        self.phase, self.phase_began = Phase.NEW, now
        self.timer = math.inf
        """When the present phase next does something unprompted."""
        self.effects: list[Effect] = []

        self.catalog = Catalog(checkpoints)
        self.committing: set[str] = set()
        self.in_doubt: set[str] = set()
        """Saves whose commit may have reached storage unconfirmed. They are never deleted."""
        self.deleting: set[str] = set()
        self.undeletable: set[str] = set()
        """Deletes that have failed since the last save."""
        self.marking: set[str] = set()
        self.unmarked: set[str] = set()
        """Damaged checkpoints whose mark could not be stored."""
        self.retention_changes: deque[tuple[str, Checkpoint]] = deque()
        """Each request's key, and the checkpoint as it is to be. Only the first is on its way to storage."""
        self.delete_requests: dict[str, str] = {}
        """By a checkpoint's key, that of the request which waits for its deletion."""
        self.snapshots = Snapshots()
        self.storing: StoringSnapshot | None = None
        self.markers: Mapping[int, str] = {}
        self.newest_marker: int | None = None
        self.highest_marker: int | None = None
        """The highest step that this launch has ever seen a marker of."""
        self.skipped = {*skipped, *launch.skipped_by_choice}
        self.skipped_by_choice = set(launch.skipped_by_choice)
        self.line = launch.line
        self.rollback: StoreRollback | None = None
        """The one that is being stored."""
        newest = self.catalog.newest
        self.spikes = SpikeLog(launch.data, newest.health if newest else None, self._last_trial(lost_budget))
        self.awaits_sound_step = False
        """A checkpoint has not expired yet, because no step has been taken from the one that replaces it."""
        self.next_skip: int | None = None
        self.longest_save_seconds: float | None = None
        self.stored_at: float | None = None
        """When the newest save of this launch began or, before one, when its training did."""

        self.attempt = self.new_attempt(launch.earlier_attempts)
        """The present attempt or, between two, the last. Before the first it has no ranks."""
        self.planned_faults: deque[PlannedFault] = deque()
        self.restarted = False
        self.has_started = False
        """An attempt has shown that the devices and the storage of this launch can work."""
        self.has_trained = False
        self.command_joined = False
        """The command has started a grug.Worker in some attempt."""
        self.empty_groups: set[str] = set()
        """The groups of workers that selected nobody in the last attempt, which the user has been told."""
        self.outage: Outage | None = None
        self.warnings: dict[str, RunWarning] = {}
        self.pace = Pace()
        self.ledger = ledger or Ledger(resolved.config.run.init_step)
        self.alerts = AlertLog()
        self.inspections = Inspections()
        self.budget = RestartBudget()
        self.lost_budget = lost_budget
        """As the launch before this one stored it, if its launcher was lost."""
        self.pool = Pool()
        self.bad_nodes = bad_nodes or BadNodes()
        self.backend_lost = False
        self.last_failure: Failure | None = None
        self.lease_lost: str | None = None
        self.stop = Stop()
        self.held_requests: list[Request] = []
        self.change: LiveChange | None = None
        self.verdict: Verdict | None = None

    def _last_trial(self, lost_budget: Mapping[str, Any] | None) -> Trial | None:
        """As with restarts, only a launch that follows a lost launcher takes over the count."""
        if (evidence := self.launch.evidence) is None:
            return None
        in_a_row = 0 if lost_budget is None else evidence["in_a_row"]
        is_judged = not self.launch.is_replay or self.stored_step >= evidence["until"]
        return Trial(self.launch.line, evidence, in_a_row, is_judged)

    @property
    def config(self) -> LaunchConfig:
        return self.resolved.config

    @property
    def recovery(self) -> RecoveryConfig:
        return recovery_of(self.config)

    @property
    def saved_step(self) -> int | None:
        """The step of the newest checkpoint, grug's own or one that `watch.checkpoints` shows."""
        return self.catalog.newest.step if self.catalog.newest else self.newest_marker

    @property
    def stored_step(self) -> int:
        """The step that a new launch would go on from."""
        return self.config.run.init_step if self.saved_step is None else self.saved_step

    @property
    def unstored_snapshot(self) -> Snapshot | None:
        """The newest snapshot that all ranks can get, if no checkpoint is as new."""
        snapshot, newest = self.snapshots.newest, self.catalog.newest
        return snapshot if snapshot is not None and (newest is None or newest.step < snapshot.step) else None

    @property
    def resumable_step(self) -> int:
        """The step that a restart would go on from."""
        snapshot = self.snapshots.newest
        return max(self.stored_step, snapshot.step if snapshot else 0)

    @property
    def unix_time(self) -> float:
        return self.launch.epoch + self.now

    @property
    def storage_seconds(self) -> float:
        """For how long the start of an attempt waits for storage. In a new run, a wrong address is as likely."""
        limit = self.config.faults.start_timeout
        return limit if self.restarted or self.launch.earlier_attempts else min(limit, _NEW_RUN_STORAGE_SECONDS)

    @property
    def phase_seconds(self) -> float:
        return self.now - self.phase_began

    def enter(self, phase: Phase) -> None:
        self.phase, self.phase_began, self.timer = phase, self.now, math.inf

    def new_attempt(self, number: int) -> Attempt:
        # Unless the config says, a command counts as a grug.Worker from the moment that one of its ranks joins.
        kind = Kind.WORKER if self.config.run.command is None or self.config.run.uses_worker else Kind.COMMAND
        watchdog = Watchdog(self.config.faults, 0, self.now)
        snapshot_before = self.snapshots.newest.step if self.snapshots.newest else None
        return Attempt(
            number, kind, self.now, self.saved_step, self.newest_marker, watchdog, snapshot_before=snapshot_before
        )

    def new_checkpoint(self, step: int, attempt: int) -> Checkpoint:
        """Enter a save into the catalog."""
        launch, permanent = self.launch, is_permanent(self.stored_step, step, self.config.checkpoint)
        checkpoint = Checkpoint(step, attempt, launch.run_id, permanent=permanent, launch=launch.number, line=self.line)
        self.catalog.put(checkpoint)
        return checkpoint

    def set_markers(self, markers: Mapping[int, str]) -> None:
        self.markers, self.newest_marker = markers, max(markers, default=None)
        if self.newest_marker is not None:
            self.highest_marker = max(self.newest_marker, self.highest_marker or 0)

    def step_after(self, step: int) -> int | None:
        """The next step to train, or None after the last."""
        return next((each for each in range(step + 1, self.config.run.steps + 1) if each not in self.skipped), None)

    def path(self, checkpoint: Checkpoint | InitSource) -> str:
        run_dir = checkpoint.run_dir if isinstance(checkpoint, InitSource) else self.launch.run_dir
        return f"{run_dir.rstrip('/')}/{checkpoint.key}" if checkpoint.key else run_dir

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def send(self, message: Message, rank: int = EVERY_RANK) -> None:
        self.emit(Send(Envelope(self.attempt.number, rank, message)))

    def record(self, kind: str, **fields: Any) -> None:
        self.emit(Record(self.attempt.number, kind, fields))

    def say(self, text: str) -> None:
        self.emit(Say(text))

    def warn(self, text: str) -> None:
        self.emit(Warn(text))
