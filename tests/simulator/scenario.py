"""What one simulation is made of, and how a seed chooses it."""

import math
import random
from dataclasses import dataclass, field, replace

from grug import CheckpointConfig, Duration, FaultsConfig, RecoveryConfig

DEADLINES = {
    "node_timeout": Duration(5),
    "start_timeout": Duration(40),
    "step_timeout": Duration(12),
    "save_timeout": Duration(25),
}

# Each of these has one rank or node at fault.
CULPABLE = ("kill", "crash", "hang", "freeze", "lose_node")
# So has each of these, and it lasts. They have a part only in runs with a choice of nodes.
OF_NODES = ("ecc", "dead_device", "bad_memory", "lose_mount", "silence")
MOVES = ("exclude", "lose_spare")
PREEMPTIONS = ("preempt", "drain")
STOPS = ("stop", "force_stop", "sigterm", "sigint")
# A run that meets only these finishes in one attempt.
HARMLESS = (
    "save",
    "set",
    "bad_set",
    "unknown_request",
    "delay",
    "slow_deletes",
    "suspend",
    "brief_outage",
    "busy_device",
)
# Nor do these, which have a part only in the seeds that manage checkpoints.
OF_RETENTION = ("save_and_keep", "keep", "release", "delete")
# Nor do these.
OF_LOOKING = ("stacks", "profile", "set_faults")
# These have a part only in runs with standbys or snapshots, and do no harm by themselves.
OF_RECOVERY = ("kill_standby", "rot", "stall_copies", "set_snapshots")
# These have a part only in the seeds with spikes. The first three come back with their batches.
OF_NUMBERS = ("bad_batch", "nan_batch", "odd_batch", "bit_flip", "passing_nan", "skew")
OTHERS = (
    *("oom", "nan", "corrupt", "lose_backend", "take_lease"),
    *("partition", "long_delay", "drop_from", "drop_to", "cut_from", "cut_to", "outage", "refusal", "stall"),
)
# A fault can follow a phase of the controller, one of its effects or a message, to hit a window that time would miss.
MOMENTS = (
    *("OPENING", "PLACING", "RESERVING", "PREPARING", "RECORDING", "STARTING", "TRAINING", "STOPPING", "DIAGNOSING"),
    *("AWAITING_CAUSE", "SALVAGING", "KILLING", "SETTLING", "CLOSING", "Commit", "Delete", "StoreChange"),
    *("Offer", "AskPosition", "AtStep", "SaveStarted", "ShareSaved", "SaveEnded", "Leaving"),
)
RECOVERY_MOMENTS = ("SnapshotStarted", "SnapshotTaken", "SnapshotCopied", "SnapshotEnded")


@dataclass(frozen=True)
class Fault:
    kind: str
    """The name of a function in `faults`."""
    on: str = "NEW"
    """One of MOMENTS, the kind of another fault, or `step N` for when a rank begins that step."""
    nth: int = 1
    after: float = 0.0
    rank: int = 0
    seconds: float = math.inf
    """How long it lasts, if it is of a kind that lasts."""


@dataclass(frozen=True)
class Scenario:
    faults: tuple[Fault, ...] = ()
    seed: int = 0
    program: str = "built-in"
    """`built-in`, `script` for a command that turns out to be a grug.Worker, or `watched` for one that is not."""
    nodes: int = 2
    free_nodes: int = 1
    """How many more the cluster has."""
    spare_nodes: int = 0
    min_nodes: int | None = None
    group: int = 1
    """The nodes of an expert group."""
    domain: int = 1
    """The nodes of an NVLink domain."""
    repair_seconds: float = 10.0
    """Until a new node joins in place of one that has died."""
    ranks_per_node: int = 1
    steps: int = 8
    stored_steps: tuple[int, ...] = ()
    """The checkpoints of an earlier launch."""
    checkpoint: CheckpointConfig = field(default_factory=lambda: CheckpointConfig(every_steps=2))
    policy: FaultsConfig = field(default_factory=lambda: FaultsConfig(**DEADLINES))
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    workers: dict = field(default_factory=dict)
    time_limit: Duration | None = None
    step_pattern: str | None = r"step (\d+)"
    step_seconds: float = 1.0
    import_seconds: float = 0.0
    """How long a grug.Worker takes to join."""
    tick_seconds: float = 0.25
    coupled: bool = True
    """Each step has a collective."""
    peers_complain: bool = True
    """A collective raises once a peer has died. Otherwise it waits for ever."""
    slow_step: int | None = None
    """A step with a compile or an evaluation that takes longer than the step deadline."""
    slow_seconds: float = 20.0


def from_seed(seed):
    """In every fifth seed, a user looks at the ranks and changes a policy, also right after a fault."""
    scenario, rng = _with_numbers(seed), random.Random(f"looking {seed}")
    if seed % 5 != 3:
        return scenario
    moments = [*MOMENTS, *["TRAINING"] * 8, *(fault.kind for fault in scenario.faults * 3)]
    kinds = rng.choices(OF_LOOKING, k=rng.randint(2, 6))
    added = [_fault(rng, kind, rng.choice(moments), 1, rng.choice([0, 0, 0.1, 2])) for kind in kinds]
    return replace(scenario, faults=(*scenario.faults, *added))


def _with_numbers(seed):
    """In every eleventh seed the numbers go wrong, once the run has shown how they go otherwise."""
    scenario, rng = _with_retention(seed), random.Random(f"numbers {seed}")
    if seed % 11 != 4:
        return scenario
    steps = rng.randint(22, 36)
    faults = [
        Fault(kind, f"step {rng.randint(12, steps - 4)}")
        for kind in rng.choices(OF_NUMBERS, k=rng.choice([1, 1, 1, 2]))
    ]
    for fault in scenario.faults[: rng.choice([0, 0, 1, 2, 4])]:
        moment = rng.choice([faults[0].kind, faults[0].kind, "StoreRollback", "RollbackStored", "KILLING"])
        faults.append(replace(fault, on=moment, nth=1, after=rng.choice([0, 0.1, rng.uniform(0, 20)])))
    if rng.random() < 0.15:
        faults.append(Fault("lose_launcher", rng.choice([faults[0].kind, "StoreRollback"]), after=rng.uniform(0, 12)))
    policy = replace(
        scenario.policy,
        on_spike=rng.choice(["warn", "rollback", "rollback", "rollback", "stop"]),
        on_non_finite=rng.choice(["stop", "rollback", "rollback"]),
        max_rollbacks=rng.choice([1, 6, 6, 6]),
    )
    return replace(scenario, faults=tuple(faults), steps=steps, policy=policy)


def _with_retention(seed):
    """In every seventh seed, a user keeps, releases and deletes checkpoints, and rolls the run back."""
    scenario, rng = _with_nodes(seed), random.Random(f"retention {seed}")
    if seed % 7 != 2 or scenario.program == "watched":
        return scenario
    faults = list(scenario.faults[: rng.randint(0, 4)])
    for kind in rng.choices((*OF_RETENTION, "roll_back"), k=rng.randint(2, 8)):
        moment = rng.choice(["Commit", "Commit", "Delete", "SaveEnded", "StoreRetention", "Offer", "Leaving"])
        faults.append(_fault(rng, kind, moment, rng.randint(1, 4), rng.choice([0, 0, 0.1, 0.5])))
    checkpoint = replace(scenario.checkpoint, every_steps=rng.choice([1, 2]), keep_last=rng.randint(1, 3))
    return replace(scenario, faults=tuple(faults), checkpoint=checkpoint)


def _with_nodes(seed):
    """Every fourth seed has a choice of nodes, and faults of theirs."""
    scenario, rng = _with_recovery(seed), random.Random(f"nodes {seed}")
    if seed % 4 != 1:
        return scenario
    group, groups = rng.choice([1, 1, 2]), rng.randint(1, 3)
    kinds = (*OF_NODES, *MOVES, "lose_node", "lose_node", "drain", "bug", "lose_launcher")
    if rng.random() < 0.5:
        faults = [_fault(rng, rng.choice(kinds), "TRAINING", 1, round(rng.uniform(0, 6), 2))]
    else:
        faults = [*scenario.faults[: rng.randint(0, 3)], *_timed(rng, rng.choices(kinds, k=rng.randint(1, 4)), 40)]
    return replace(
        scenario,
        faults=tuple(faults),
        nodes=group * groups,
        group=group,
        domain=group + rng.choice([0, 1]),
        free_nodes=rng.choice([0, 1, 2, 4]),
        spare_nodes=rng.choice([0, 1, 2]),
        min_nodes=rng.choice([None, group]),
        repair_seconds=rng.choice([10, 25, math.inf]),
        steps=rng.choice([scenario.steps, scenario.steps, 50]),
    )


def _with_recovery(seed):
    """Every third seed has snapshots, and half of those have standbys."""
    scenario, rng = _without_recovery(seed), random.Random(f"recovery {seed}")
    if seed % 3:
        return scenario
    if rng.random() < 0.4:
        kind, moment = rng.choice((*CULPABLE, "lose_node", "lose_node")), rng.choice(RECOVERY_MOMENTS)
        faults = [_fault(rng, kind, moment, rng.randint(2, 6), rng.choice([0, 0.1]))]
    else:
        faults = [*scenario.faults, *_timed(rng, rng.choices(OF_RECOVERY, k=rng.choice([0, 1, 2])), 25)]
    if len(faults) > 1 and rng.random() < 0.3:
        faults[1] = replace(faults[1], on="STORING", nth=1, after=rng.choice([0, 0.5]))
    return replace(
        scenario,
        faults=tuple(faults),
        program=rng.choice(["built-in", "script"]),
        recovery=RecoveryConfig(standby=rng.random() < 0.5, snapshot_every_steps=rng.choice([1, 1, 2, 3])),
        free_nodes=int(rng.random() < 0.6),
        checkpoint=replace(scenario.checkpoint, every_steps=rng.choice([None, None, 3, 5])),
    )


def _without_recovery(seed):
    rng = random.Random(f"scenario {seed}")
    steps, step_seconds = rng.randint(3, 10), rng.uniform(0.3, 2)
    usual = 8 + steps * step_seconds
    return Scenario(
        faults=_faults(rng, usual),
        seed=seed,
        program=rng.choice(["built-in", "built-in", "script", "watched"]),
        nodes=rng.randint(1, 3),
        ranks_per_node=rng.choice([1, 1, 2]),
        steps=steps,
        stored_steps=rng.choice([(), (), (1,), (1, 2)]),
        checkpoint=CheckpointConfig(
            every_steps=rng.choice([None, 1, 2, 3]),
            every_time=rng.choice([None, None, Duration(4)]),
            at_end=rng.random() < 0.9,
            keep_last=rng.choice([1, 1, 2]),
            keep_every_steps=rng.choice([None, None, 4]),
        ),
        policy=FaultsConfig(on_oom=rng.choice(["raise", "skip"]), max_restarts=rng.choice([0, 1, 3, 3]), **DEADLINES),
        time_limit=Duration(rng.randint(10, 60)) if rng.random() < 0.08 else None,
        step_seconds=step_seconds,
        tick_seconds=rng.choice([0.5, 1.0, 2.0]),
        coupled=rng.random() < 0.8,
        peers_complain=rng.random() < 0.7,
        slow_step=rng.randint(2, steps) if rng.random() < 0.2 else None,
        slow_seconds=rng.uniform(10, 25),
        import_seconds=rng.choice([0, 0, 0, 12]),
    )


def _faults(rng, usual_seconds):
    choice = rng.random()
    if choice < 0.3:
        # One real fault at most, so that the promises about a lone fault are tried often.
        lone = rng.choice(CULPABLE * 2 + PREEMPTIONS + STOPS + HARMLESS)
        return _timed(rng, [lone, *rng.choices(HARMLESS, k=rng.randint(0, 3))], usual_seconds)
    every_kind = CULPABLE + PREEMPTIONS + STOPS + HARMLESS + OTHERS + ("save", "save", "save", "outage")
    if choice < 0.8:
        return _timed(rng, rng.choices(every_kind, k=rng.randint(2, 7)), usual_seconds)
    # A fault in each of several attempts in a row, and others among them.
    kinds = rng.choices(CULPABLE + PREEMPTIONS + ("oom", "partition"), k=rng.randint(2, 4))
    series = [_fault(rng, kind, "TRAINING", nth, round(rng.uniform(0, 5), 2)) for nth, kind in enumerate(kinds, 1)]
    return (*series, *_timed(rng, rng.choices(every_kind, k=rng.randint(0, 3)), 3 * usual_seconds))


def _timed(rng, kinds, usual_seconds):
    """Each comes at some time, at one of the moments, or right after the fault before it."""
    faults = []
    for kind in kinds:
        choice = rng.random()
        if faults and choice < 0.35:
            on, nth, after = faults[-1].kind, 1, rng.choice([0, 0.02, 0.5, 2])
        elif choice < 0.7:
            on, nth, after = "NEW", 1, round(rng.uniform(0, usual_seconds * rng.choice([1, 1, 1, 3])), 2)
        else:
            on, nth, after = rng.choice(MOMENTS), rng.choice([1, 1, 2, 3]), rng.choice([0, 0, 0.02, 0.5])
        faults.append(_fault(rng, kind, on, nth, after))
    return tuple(faults)


def _fault(rng, kind, on, nth, after):
    return Fault(kind, on, nth, after, rank=rng.randrange(6), seconds=rng.choice([0.5, 3, 10, 30, 100, math.inf]))
