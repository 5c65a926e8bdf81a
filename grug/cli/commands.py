"""The declaration of every command, which both the parser and `--help` read."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

from grug.config.units import Duration


class Target(Enum):
    """What a command's positional arguments name. Each value is its form in the usage line."""

    NONE = ""
    CONFIG = "CONFIG"
    OPTIONAL_CONFIG = "[CONFIG]"
    RUN_DIR = "RUN_DIR"
    PREFIX = "PREFIX"
    OPTIONAL_CACHE = "[CACHE]"
    RUN_DIRS = "RUN_DIR..."
    SEVERAL_RUN_DIRS = "RUN_DIR RUN_DIR..."
    RUN_AND_NEW_DIR = "RUN_DIR NEW_DIR"
    RUN_DIR_AND_OUT = "RUN_DIR OUT"


class Overrides(Enum):
    """Which settings a command can override. Each value is its form in the usage line."""

    NONE = ""
    ANY = "[OVERRIDE...]"
    LIVE = "SETTING=VALUE..."


@dataclass(frozen=True)
class Flag:
    name: str
    help: str
    metavar: str | None = None
    """What the help calls its value. None for a flag that takes no value."""
    convert: Callable[[str], object] = str
    """Reads the value, or raises a ValueError whose message follows the value: `is not a whole number`."""

    @property
    def usage(self) -> str:
        return f"{self.name} {self.metavar}" if self.metavar else self.name


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    """Its line in `grug --help`."""
    description: str
    handler: str
    """`module:function`. The function takes the parsed `Arguments` and returns the exit code."""
    target: Target
    overrides: Overrides = Overrides.NONE
    flags: tuple[Flag, ...] = ()
    takes_worker_command: bool = False
    """Whether it may end with `-- COMMAND...`."""

    @property
    def takes_config(self) -> bool:
        return self.target in (Target.CONFIG, Target.OPTIONAL_CONFIG)

    def usage_terms(self) -> list[str]:
        """What follows the command's name in its usage line."""
        terms = [self.target.value]
        if self.overrides is not Overrides.NONE:
            terms.append(self.overrides.value)
        terms += [f"[{flag.usage}]" for flag in self.flags]
        if self.takes_worker_command:
            terms.append("[-- COMMAND...]")
        return terms


def _whole_number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise ValueError("is not a whole number")
    return int(text)


def _positive_number(text: str) -> int:
    if not (number := _whole_number(text)):
        raise ValueError("must be above 0")
    return number


def _positive_duration(text: str) -> Duration:
    if not (seconds := Duration.parse(text)):
        raise ValueError("must be above 0")
    return seconds


def _checkpoint(text: str) -> int | str:
    """A step, or the name of one of a step's several checkpoints, alone or in its path."""
    if name := re.search(r"(?:^|/)(step-\d+-attempt-\d+-[0-9a-f]+)/*$", text):
        return name[1]
    try:
        return _whole_number(text)
    except ValueError:
        raise ValueError("is neither a step nor a checkpoint's name. `grug checkpoints` lists both") from None


def _spans(text: str) -> list[tuple[int, int]]:
    spans = []
    for part in text.split(","):
        if not (match := re.fullmatch(r" *([0-9]{1,9})(?: *- *([0-9]{1,9}))? *", part)):
            raise ValueError("is not a step or a range of steps, such as 41-45")
        spans.append((int(match[1]), int(match[2] or match[1])))
    if not all(0 < first <= last for first, last in spans):
        raise ValueError("must go upwards from step 1 or later, such as 41-45")
    return spans


_FROM = Flag("--from", "the checkpoint of this step; the newest by default", metavar="STEP", convert=_checkpoint)
_DESTINATIONS = (
    Flag("--address", "submit it to the cluster with this dashboard", metavar="URL"),
    Flag("--slurm", "submit it to Slurm"),
)

_COMMANDS = (
    Command(
        name="plan",
        summary="show what would run, and why",
        description="Show what would run and where each value came from. Nothing is started or created.",
        handler="grug.cli.plan:plan_command",
        target=Target.CONFIG,
        overrides=Overrides.ANY,
        flags=(
            Flag("--json", "print the whole config, its origins and every worker as one JSON document"),
            Flag(
                "--fit", "exit 2 unless a step fits in device memory: by the compiler for absent devices, or estimated"
            ),
            Flag(
                "--diff",
                "show only what differs from OTHER, a config or a run directory; the overrides are not applied to it",
                metavar="OTHER",
            ),
        ),
        takes_worker_command=True,
    ),
    Command(
        name="schema",
        summary="print the JSON Schema of a config",
        description="Print the JSON Schema that an editor needs to complete and check config files. Through a recipe "
        "script, it covers that script's own sections too.",
        handler="grug.cli.schema:schema_command",
        target=Target.NONE,
    ),
    Command(
        name="doctor",
        summary="check the nodes and the storage",
        description="Check versions, the allocator, devices, memory, the coordinator's port and storage on every "
        "node, and estimate the time of a save. It is safe beside a live run. Exits 3 if a check fails. Without a "
        "CONFIG, or without cluster.address, this machine is checked. COMMAND is not started.",
        handler="grug.cli.doctor:doctor_command",
        target=Target.OPTIONAL_CONFIG,
        overrides=Overrides.ANY,
        flags=(
            Flag("--json", "print the findings as one JSON document"),
            Flag("--test-alert", "send a test alert to each of alerts.url_from, and to alerts.command"),
        ),
        takes_worker_command=True,
    ),
    Command(
        name="run",
        summary="run it here, or continue it",
        description="Run here, or continue the run in run.dir from its newest checkpoint. Inside a Slurm allocation, "
        "a config with several nodes and no cluster.address runs on the allocation's.",
        handler="grug.cli.launch:run_command",
        target=Target.CONFIG,
        overrides=Overrides.ANY,
        takes_worker_command=True,
    ),
    Command(
        name="submit",
        summary="hand it to a Ray cluster, or to Slurm",
        description="Hand the run to a Ray cluster's Jobs API, with this folder and grug itself, and wait until it "
        "has started. Or, with --slurm, queue a batch job that requeues itself until the run has finished or failed.",
        handler="grug.cli.launch:submit_command",
        target=Target.CONFIG,
        overrides=Overrides.ANY,
        flags=(
            Flag(
                "--address",
                "the cluster's dashboard, such as http://HEAD:8265. RAY_API_SERVER_ADDRESS by default",
                metavar="URL",
            ),
            Flag("--slurm", "submit it with sbatch, whose options are in cluster.slurm"),
        ),
        takes_worker_command=True,
    ),
    Command(
        name="status",
        summary="whether a run is moving, when it ends, and what is wrong",
        description="Show whether a run is moving and how fast, when it will end, what a failure would lose, what is "
        "wrong, its recent failures, and the newest value of every metric.",
        handler="grug.cli.monitor:status_command",
        target=Target.RUN_DIR,
        flags=(
            Flag("--json", "print it as one JSON document, with every worker. With --watch, one on each line"),
            Flag("--watch", "keep it on screen until the run ends"),
        ),
    ),
    Command(
        name="ls",
        summary="one line for each run under a prefix",
        description="List the runs in a folder or under a bucket's prefix, up to five folders deep, with their states, "
        "steps and warnings.",
        handler="grug.cli.monitor:ls_command",
        target=Target.PREFIX,
        flags=(Flag("--json", "print a JSON list"),),
    ),
    Command(
        name="tokens",
        summary="list and prune tokenized corpora",
        description="List the corpora that the built-in trainer has tokenized. CACHE is a trainer.data.cache_dir or a "
        "run directory, and by default your own cache folder.",
        handler="grug.cli.tokens:tokens_command",
        target=Target.OPTIONAL_CACHE,
        flags=(
            Flag("--prune", "delete those that no run has read for this long", metavar="TIME", convert=Duration.parse),
            Flag("--json", "print a JSON list"),
        ),
    ),
    Command(
        name="logs",
        summary="the workers' output",
        description="Print the workers' output.",
        handler="grug.cli.monitor:logs_command",
        target=Target.RUN_DIR,
        flags=(
            Flag("--rank", "only this rank; every rank by default", metavar="N", convert=_whole_number),
            Flag("--attempt", "this attempt; the newest by default", metavar="N", convert=_whole_number),
            Flag("--follow", "keep printing until the run ends"),
            Flag("--tail", "begin with the newest N lines", metavar="N", convert=_whole_number),
            Flag("--timestamps", "put before each line when it was written, in UTC"),
        ),
    ),
    Command(
        name="stacks",
        summary="what every rank of a live run is doing",
        description="Print the Python stacks of a live run's ranks, with those that are alike together. The run goes "
        "on undisturbed.",
        handler="grug.cli.inspection:stacks_command",
        target=Target.RUN_DIR,
        flags=(Flag("--rank", "only this rank; every rank by default", metavar="N", convert=_whole_number),),
    ),
    Command(
        name="profile",
        summary="trace a few steps of a live run",
        description="Capture the next steps of a live run with JAX's profiler, into the run directory, for XProf or "
        "Perfetto.",
        handler="grug.cli.inspection:profile_command",
        target=Target.RUN_DIR,
        flags=(
            Flag("--rank", "this rank; 0 by default", metavar="N", convert=_whole_number),
            Flag("--steps", "how many; 3 by default", metavar="N", convert=_positive_number),
        ),
    ),
    Command(
        name="save",
        summary="make a live run save now",
        description="Make a live run save at its next step, and wait until that checkpoint is committed.",
        handler="grug.cli.control:save_command",
        target=Target.RUN_DIR,
        flags=(Flag("--keep", "keep that checkpoint for good"),),
    ),
    Command(
        name="set",
        summary="change a setting of a live run",
        description="Change the decay, the cadence, a deadline, a fault policy or the excluded nodes of a live run, "
        "and wait until that is in effect. It lasts across restarts, and `grug report` compares before and after.",
        handler="grug.cli.control:set_command",
        target=Target.RUN_DIR,
        overrides=Overrides.LIVE,
    ),
    Command(
        name="stop",
        summary="make a live run save and exit",
        description="Make all ranks of a live run save at one step and exit, and wait until they have. A command "
        "that does not use grug.Worker is sent SIGTERM, and has 30 s to exit. A Slurm job is cancelled, queued or not, "
        "and never requeued.",
        handler="grug.cli.control:stop_command",
        target=Target.RUN_DIR,
        flags=(Flag("--force", "end the workers without a save"),),
    ),
    Command(
        name="resume",
        summary="continue a run with its stored config, or roll it back",
        description="Continue a run with its stored config, command and environment, from the folder that it was "
        "launched in. Only secrets are read from this shell. A run that was submitted is submitted again.",
        handler="grug.cli.relaunch:resume_command",
        target=Target.RUN_DIR,
        overrides=Overrides.ANY,
        flags=(
            replace(_FROM, help="go back to the checkpoint of this step. The later ones are superseded, not deleted"),
            Flag("--skip", "leave these steps' batches out for good. Give it as often as you like", "A-B", _spans),
            *_DESTINATIONS,
        ),
        takes_worker_command=True,
    ),
    Command(
        name="fork",
        summary="start a new run from a run's checkpoint",
        description="Start a run in NEW_DIR that goes on from a checkpoint of RUN_DIR, with the same step, optimizer, "
        "data position, config and command. RUN_DIR may be live, and keeps that checkpoint for good. The fork of a "
        "submitted run is submitted to the same cluster; cluster.address=null runs it here.",
        handler="grug.cli.relaunch:fork_command",
        target=Target.RUN_AND_NEW_DIR,
        overrides=Overrides.ANY,
        flags=(_FROM, *_DESTINATIONS),
        takes_worker_command=True,
    ),
    Command(
        name="checkpoints",
        summary="list, verify, keep or delete checkpoints",
        description="List a run's checkpoints with their ages, sizes and why each is kept. With a checkpoint's path "
        "for RUN_DIR, show its tree, or verify it alone. All of it is safe beside a live run. Where a step has several "
        "checkpoints, give one's name for STEP.",
        handler="grug.cli.checkpoints:checkpoints_command",
        target=Target.RUN_DIR,
        flags=(
            Flag("--json", "print a JSON list"),
            Flag("--verify", "read every checksum, mark what is damaged, and exit 1 if anything is"),
            Flag("--keep", "keep this checkpoint for good", metavar="STEP", convert=_checkpoint),
            Flag("--release", "leave this checkpoint to checkpoint.keep_last again", "STEP", _checkpoint),
            Flag("--delete", "delete this checkpoint, unless it is the only sound one", "STEP", _checkpoint),
        ),
    ),
    Command(
        name="report",
        summary="a run's steps and saves, and where its time went",
        description="Show each run's steps and saves, its goodput, where its wall time went, the effect of each "
        "`grug set`, and cadences for saves and snapshots. RUN_DIR may also be the folder of a soak or a drill.",
        handler="grug.cli.report:report_command",
        target=Target.RUN_DIRS,
        flags=(
            Flag("--json", "print it as JSON: for several runs, a list"),
            Flag("--html", "write one self-contained page, with charts", metavar="FILE"),
            Flag(
                "--failure-every",
                "the mean time between failures that the cadence assumes; 24h by default",
                metavar="DURATION",
                convert=_positive_duration,
            ),
        ),
    ),
    Command(
        name="compare",
        summary="what differs between runs, and where their losses part",
        description="Compare each later run with the first: the config and the environment, the first step at which "
        "the losses part, the gap in each metric, step time and memory.",
        handler="grug.cli.compare:compare_command",
        target=Target.SEVERAL_RUN_DIRS,
        flags=(
            Flag("--json", "print it as one JSON document"),
            Flag("--html", "write one self-contained page, with the runs' charts overlaid", metavar="FILE"),
        ),
    ),
    Command(
        name="export",
        summary="write a run's weights as a Hugging Face model",
        description="Write the weights, config and tokenizer of a run of the built-in trainer to a new folder that "
        "`transformers` loads. It needs the extra `huggingface`, and no device.",
        handler="grug.cli.export:export_command",
        target=Target.RUN_DIR_AND_OUT,
        flags=(
            _FROM,
            Flag("--dtype", "float32, bfloat16 or float16; as it was saved by default", metavar="TYPE"),
        ),
    ),
    Command(
        name="soak",
        summary="compare allocator policies over many saves",
        description="Run the config from step 0 under each allocator policy in turn, and recommend one. The trials go "
        "into a new folder under run.dir, and touch nothing else there.",
        handler="grug.cli.soak:soak_command",
        target=Target.CONFIG,
        overrides=Overrides.ANY,
        flags=(
            Flag("--repeats", "how often each policy runs; 3 by default", metavar="N"),
            Flag("--policy", "one of your own, as 'NAME: OVERRIDE...'. Give it as often as you like", metavar="TEXT"),
            Flag(
                "--only",
                "with commas between: no-saves, system, purge-at-once, plain-10s, default, purge-off",
                metavar="NAMES",
            ),
            Flag("--json", "print the result as one JSON document"),
            Flag("--html", "write it as one self-contained page", metavar="FILE"),
        ),
        takes_worker_command=True,
    ),
    Command(
        name="drill",
        summary="rehearse faults, and measure what they cost",
        description="Run the config from step 0 twice: unbroken, and with seeded kills, hangs and preemptions. Show "
        "the goodput, where each recovery's time went, and whether the losses match. Exits 1 if they do not, or if the "
        "run fails. Both runs go into a new folder under run.dir, and touch nothing else there.",
        handler="grug.cli.drill:drill_command",
        target=Target.CONFIG,
        overrides=Overrides.ANY,
        flags=(
            Flag("--faults", "how many; 6 by default", metavar="N", convert=_positive_number),
            Flag("--seed", "chooses their steps, ranks and delays; 0 by default", metavar="N", convert=_whole_number),
            Flag("--json", "print the result as one JSON document"),
            Flag("--html", "write it as one self-contained page", metavar="FILE"),
        ),
        takes_worker_command=True,
    ),
)

COMMANDS = {command.name: command for command in _COMMANDS}
