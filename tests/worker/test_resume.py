import re
import shutil
from pathlib import Path

from support.harness import ALONE, LOCAL, SMALL_MODEL, loop, program

PROGRAMS = Path(__file__).with_name("programs")
SCENARIOS = PROGRAMS / "resume.py"


def test_the_same_command_resumes_with_the_losses_of_an_unbroken_run(cli):
    settings = [LOCAL, *SMALL_MODEL, "checkpoint.every_steps=3"]
    cli.run(*settings, "run.steps=8")
    unbroken = cli.losses()
    assert cli.saved_steps() == [6, 8]

    cli.run_dir += "-resumed"
    cli.run(*settings, "run.steps=4")
    assert "resumed from step 4" in cli.run(*settings, "run.steps=8")
    assert cli.losses() == unbroken
    assert (cli.status()["resumed_from"], cli.status()["attempts"]) == (4, 2)

    output = cli("resume", cli.run_dir, "run.steps=10", "mesh.expert=2", "cluster.processes_per_node=1")
    assert "mesh: data=1 expert=4" in output and "resumed from step 8" in output
    assert "warning" not in output
    assert cli.losses()[-1][1] < unbroken[0][1] - 0.3

    refusal = cli("resume", cli.run_dir, "run.steps=12", "trainer.model.rope_theta=5e5", code=2)
    assert "would mean something else" in refusal and "trainer.model.rope_theta: 10000.0" in refusal
    assert (cli.status()["state"], cli.saved_steps()) == ("finished", [9, 10])


def test_a_resume_on_other_text_of_the_same_size_says_so(cli):
    settings = [*ALONE, *SMALL_MODEL, "trainer.data.paths=text.txt"]
    (cli.folder / "text.txt").write_text("one fish, two fish. " * 99)
    cli.run(*settings, "run.steps=1")
    (cli.folder / "text.txt").write_text("red fish, old fish. " * 99)
    assert "warning: trainer.data.paths: the corpus has changed since the checkpoint" in cli.run(
        *settings, "run.steps=2"
    )


def test_tracked_states_that_differ_are_warned_of_on_another_process_count(cli):
    command = loop(SCENARIOS, "TrackOwnRank")
    cli.run(LOCAL, "run.steps=1", *command)
    output = cli.run(*ALONE, "run.steps=2", *command)
    assert "has the shard of 0" in output and "warning: worker.track saved differing states of 2 ranks" in output


def test_resume_from_another_shell_keeps_state_loader_and_environment(cli):
    show = loop(SCENARIOS, "ShowSurroundings")
    shell = {"NCCL_DEBUG": "INFO", "HF_TOKEN": "hunter22"}
    cli.run(LOCAL, "run.steps=6", *show, env=shell)
    unbroken = cli.losses()

    cli.run_dir += "-resumed"
    cli.run(LOCAL, "run.steps=3", "env_from_shell=HF_TOKEN", *show, env=shell)
    cli.run_dir = shutil.move(cli.run_dir, cli.run_dir + "-moved")
    cli.program = ["env", "-C", "/", *cli.program]
    assert "HF_TOKEN" in cli("resume", cli.run_dir, code=2)
    output = cli("resume", cli.run_dir, "run.steps=6", env={"NCCL_DEBUG": "TRACE", "HF_TOKEN": "hunter22"})

    assert re.search(rf"\[rank 1\] 4 INFO {cli.folder.name} P\w*\('expert',\)", output)
    assert "changed since the last launch:\n  run.steps: 3 (command line) -> 6 (command line)\ntiny" in output
    assert cli.losses() == unbroken


def test_a_new_run_starts_from_anothers_checkpoint(cli):
    cli.run(*ALONE, "run.steps=4", "checkpoint.every_steps=2", *loop())
    source, second = cli.run_dir, cli.status()["checkpoints"][0]["path"]
    show = loop(SCENARIOS, "ShowStepsSeen")

    cli.run_dir += "-newest"
    assert "step 1 has seen 5" in cli.run(*ALONE, "run.steps=1", f"run.init_from={source}", *show)
    cli.run_dir += "-named"
    assert "step 1 has seen 3" in cli.run(*ALONE, "run.steps=1", f"run.init_from={second}", *show)
    shutil.rmtree(source)
    assert "step 2 has seen 4" in cli("resume", cli.run_dir, "run.steps=2")

    cli.run_dir += "-missing"
    assert "is no checkpoint" in cli.run(*ALONE, f"run.init_from={source}", *show, code=2)
    assert not Path(cli.run_dir).exists()


def test_damage_that_one_rank_sees_makes_all_fall_back_and_never_to_step_0(cli):
    def path(step):
        return Path(next(each["path"] for each in cli.status()["checkpoints"] if each["step"] == step))

    cli.run(LOCAL, "run.steps=8", "checkpoint.every_steps=2", "checkpoint.keep_last=4", *loop())
    unbroken = cli.losses()
    (path(6) / "weights/c.3").write_bytes(b"\1" * 68)
    (path(8) / "_grug/commit.json").unlink()

    output = cli("resume", cli.run_dir, "checkpoint.keep_last=1")

    assert "DAMAGED CHECKPOINT of step 8" in output and "DAMAGED CHECKPOINT of step 6" in output
    assert (cli.status()["resumed_from"], cli.saved_steps(), cli.losses()) == (4, [8], unbroken)
    assert [each["step"] for each in cli.status()["damaged_checkpoints"]] == [6, 8]

    last = path(8)
    (last / "momentum/c.0").unlink()
    output = cli("resume", cli.run_dir, code=1)
    assert "none can be read" in output and str(last) in output
    assert cli.losses() == unbroken


def test_a_loop_that_would_ignore_the_checkpoints_is_refused(cli):
    cli.run(*ALONE, "run.steps=2", *loop())
    assert "Call worker.restore_or_init()" in cli.run(*ALONE, *loop(SCENARIOS, "StepWithoutRestoring"), code=2)


def test_resuming_needs_no_more_memory_than_training(cli):
    command = program(PROGRAMS / "large_state.py")
    small_saves = [*ALONE, "checkpoint.staging_per_process=32MiB"]
    peaks = []
    for steps in (2, 4):
        cli.run(*small_saves, f"run.steps={steps}", *command)
        peaks.append(cli.status()["workers"][0]["peak_rss_bytes"])
    assert peaks[0] > 384 * 2**20
    assert peaks[1] < peaks[0] + 32 * 2**20
