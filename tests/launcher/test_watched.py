"""A trainer that knows nothing of grug, in a virtual environment that has no grug."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from support.harness import LOCAL, eventually

import grug
from grug.checkpoint.watcher import step_of
from grug.supervisor.steps import StepReader

WATCH = [r"watch.step_pattern=step (?P<step>\d+) loss=(?P<loss>\S+)", "watch.checkpoints={grug.run_dir}/v2-*/DONE"]
TRAINER = """
    import glob, importlib.util, os, signal, sys, time
    assert importlib.util.find_spec("grug") is None
    rank, folder = int(os.environ["GRUG_RANK"]), os.environ["GRUG_RUN_DIR"]

    def once(name):
        return not os.path.exists(name) and not open(name, "w").close()

    def save():
        if rank == 0:
            os.makedirs(f"{folder}/v2-{step}", exist_ok=True)
            open(f"{folder}/v2-{step}/DONE", "w").close()

    signal.signal(signal.SIGTERM, lambda *_: (save(), sys.exit(0)))
    step = max([int(path.split("-")[-1][:-5]) for path in glob.glob(f"{folder}/v2-*/DONE")], default=0)
    last = 8
    exec(sys.argv[1])
    while step < last:
        time.sleep(0.02)
        exec(sys.argv[2])
        step += 1
        if rank == 0:
            print(f"step {step} loss={1 / step}")
        if step % 2 == 0:
            save()
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (folder / "trainer.py").write_text(textwrap.dedent(TRAINER))
    return folder / "bin/python"


@pytest.fixture
def trainer(python):
    def words(start="", each_step=""):
        # Behind a wrapper that runs another Python first, and does not exec.
        wrapper = ["sh", "-c", '"$0" -c pass; "$0" "$@"; exit $?', python, python.parents[1] / "trainer.py"]
        return [LOCAL, *WATCH, "--", *wrapper, start, each_step]

    return words


def test_it_gets_the_policy_progress_and_a_budget_that_its_checkpoints_refill(cli, trainer):
    crash = "if rank == 0 and step in (3, 5) and once(str(step)): sys.exit(9)"
    output = cli.run(
        "faults.max_restarts=1", "checkpoint.keep_last=5", *trainer("print('pid', rank, os.getpid())", crash)
    )
    report = cli.report()
    assert (report["state"], report["attempts"], report["resumed_from"], report["step"]) == ("finished", 3, 4, 8)
    assert cli.losses() == [(step, 1 / step) for step in range(1, 9)]
    assert cli.saved_steps() == [2, 4, 6, 8]
    for worker in report["workers"]:
        assert (worker["allocator"]["arenas"], worker["allocator"]["reuse_large"]) == (2, True)
        assert f"pid {worker['rank']} {worker['pid']}" in output
    assert "warning: checkpoint.keep_last cannot reach" in output


def test_it_has_a_step_deadline_and_its_stacks_are_collected(cli, trainer):
    hang = "if step == 3: time.sleep(1000)"
    output = cli.run("faults.step_timeout=1s", "faults.max_restarts=0", *trainer("", hang), code=1)
    assert (cli.status()["failure"]["kind"], cli.status()["failure"]["step"]) == ("hang", 4)
    assert "trainer.py" in output and "faults.step_timeout=1s" in output


def test_its_long_compile_is_no_hang(cli):
    command = cli.script("""
        import time, jax
        print("step 1 loss=1")
        jax.jit(lambda x: time.sleep(4) or x)(1.0)
        print("step 2 loss=1")
    """)
    cli.run(LOCAL, *WATCH, "faults.step_timeout=2s", "faults.max_restarts=0", *command)


def test_its_exit_0_after_a_preemption_or_a_stop_is_not_finishing(cli, trainer):
    run = cli.launch("faults.max_restarts=0", *trainer("last = 10**6"))
    workers = eventually(
        lambda: os.path.exists(f"{cli.run_dir}/v2-2") and (now := cli.status())["step"] and now["workers"]
    )
    assert eventually(lambda: cli.status()["workers"][1]["rss_bytes"]) > 0
    os.kill(workers[1]["pid"], signal.SIGTERM)
    run.expect("restarting after a preemption")
    run.expect("started: ", 2)
    assert "stopped; its newest checkpoint" in cli("stop", cli.run_dir)
    run.finish(75)
    assert (cli.status()["state"], cli.status()["attempts"]) == ("stopped", 2)


def test_a_restart_that_begins_below_its_checkpoint_is_killed_before_it_saves(cli, trainer):
    forget = "step = 0; restarted = not once(f'started{rank}')"
    each = "if restarted and step: time.sleep(1000)\nif rank == 0 and step == 5: sys.exit(1)"
    output = cli.run(*trainer(forget, each), code=1)
    assert "began at step 1, below its checkpoint of step 4" in output
    assert (cli.status()["attempts"], cli.saved_steps()) == (2, [2, 4])


def test_a_plan_names_the_settings_that_no_placeholder_passes_on(cli):
    given = ["checkpoint.every_steps=5", "offload.optimizer=true", "run.steps=9", "allocator.arenas=4"]
    output = cli("plan", "tiny", *given, "env.EVERY={grug.config.checkpoint}", "--", "x", "{grug.config.run.steps}")
    assert output.startswith("warning: offload.optimizer cannot reach")
    assert "warning" not in cli("plan", "tiny", *given[:1])


@pytest.mark.parametrize("override", ["step_pattern=step (", r"step_pattern=step \d+", "checkpoints=ckpt/DONE"])
def test_a_pattern_that_cannot_work_is_refused(override):
    with pytest.raises(grug.ConfigError, match=f"watch.{override.partition('=')[0]}"):
        grug.load("tiny", [f"watch.{override}"], command=["x"])


@pytest.mark.parametrize(
    ("pattern", "path", "step"),
    [
        ("/run7/step-*/v2.json", "/run7/step-0040/v2.json", 40),
        ("/r/**/[0-9]*/commit", "/r/seed3/120/commit", 120),
        ("/r/*/commit", "/r/latest/commit", None),
    ],
)
def test_a_markers_step_is_in_what_the_wildcards_match(pattern, path, step):
    assert step_of(pattern, path) == step


def test_steps_are_read_through_colours_and_separators_and_never_go_back():
    lines = ["\x1b[32mstep\x1b[0m 1,200", "noise", "step 1,200", "step 7", "step 1,210"]
    assert [seen.step for seen in StepReader(r"step ([\d,]+)").read(lines)] == [1200, 1210]


def test_a_stop_lets_it_finish_its_save_although_its_wrapper_dies_of_the_signal(cli, trainer):
    slow = "last = 10**6; signal.signal(15, lambda *_: (time.sleep(1), open(f'saved{rank}', 'w'), sys.exit(0)))"
    run = cli.launch(*trainer(slow + "; print('ready')"))
    run.expect("ready", 2)
    run.expect("step 3 loss")
    run.process.terminate()
    run.finish(75)
    assert (cli.folder / "saved0").exists() and (cli.folder / "saved1").exists()
