"""Forking a live run, and keeping and deleting its checkpoints, while it saves and deletes at every step."""

from pathlib import Path

from support.harness import LOCAL, eventually, loop

from grug.report.summary import read_report
from grug.rundir.directory import RunDirectory

PACED = Path(__file__).parent / "programs/paced_parent.py"


def test_a_live_parent_on_s3_keeps_the_checkpoint_and_its_fork_has_its_losses(cli, bucket):
    cli.run_dir, fork = f"{bucket.url}/parent", f"{bucket.url}/fork"
    cadence = ["checkpoint.every_steps=1", "checkpoint.keep_last=1"]
    parent = cli.launch(LOCAL, "run.name=parent", "run.steps=100000", *cadence, *loop(PACED, "PacedParent"))
    parent.expect("saved step 2")

    forked = cli.start("fork", cli.run_dir, fork)
    step = int(forked.expect(r"forked from \S+ at step (\d+)")[0])
    forked.expect("saved step", 3)
    cli("stop", fork)
    forked.finish(75)

    report = read_report(RunDirectory.existing(fork))
    losses = [(each["step"], each["loss"]) for each in report["steps"]]
    assert (report["name"], report["parent"]["dir"], report["parent"]["step"]) == ("fork", cli.run_dir, step)
    eventually(lambda: cli.saved_steps()[-1] >= losses[-1][0], "the parent to catch up")
    assert losses == cli.losses()[step : step + len(losses)] and len(losses) >= 3
    [row] = [row for row in cli.json("checkpoints", cli.run_dir) if row["permanent"]]
    assert (row["step"], row["kept_for"], row["forks"]) == (step, ["fork"], [fork])
    assert f"step {step}: sound" in cli("checkpoints", cli.run_dir, "--verify")

    kept = int(cli("save", cli.run_dir, "--keep").split()[2])
    cli("checkpoints", cli.run_dir, "--delete", step)
    eventually(lambda: cli.saved_steps()[-1] > kept + 1, "retention to pass it")
    assert cli.saved_steps()[0] == kept
    cli("checkpoints", cli.run_dir, "--release", kept)
    eventually(lambda: kept not in cli.saved_steps(), "its deletion")
    cli("stop", cli.run_dir, "--force")
    parent.finish(75)
