"""The compile cache in real runs: it hits on every rank, and never serves another program."""

import re
import shutil
from pathlib import Path

import pytest
from support.harness import ALONE, LOCAL, ROOT, SMALL_MODEL, program

import grug

JITTED = Path(__file__).parent / "programs/jitted.py"


def use(cli):
    """Each rank's hits and misses."""
    return [(worker["compile_cache"]["hits"], worker["compile_cache"]["misses"]) for worker in cli.status()["workers"]]


@pytest.mark.both_ends
def test_a_wrapped_command_compiles_once_on_every_rank_and_again_only_when_it_must(cli):
    def run(*words):
        return re.findall(r"total (\S+)", cli.run(LOCAL, "recovery.compile_cache=shared", *program(JITTED, *words)))

    assert (run(2), use(cli)) == (["8.0"] * 2, [(0, 1)] * 2)
    torn = sorted((cli.folder / "shared/programs").iterdir())[0]
    torn.write_bytes(torn.read_bytes()[:-9])
    cli.run_dir += "-other"
    assert (run(2), sorted(use(cli))) == (["8.0"] * 2, [(0, 1), (1, 0)])
    assert "compile cache in this attempt: 1 found, 1 missed (on rank " in cli("status", cli.run_dir)
    output = cli.run(LOCAL, "recovery.compile_cache=shared", *program(JITTED, 2, "agree"))
    assert use(cli) == [(1, 0)] * 2
    assert output.count("agreed [True, False, False, True]") == 2
    assert (run(3), use(cli)) == (["12.0"] * 2, [(0, 1)] * 2)


def test_the_users_own_cache_and_a_cache_that_is_off_leave_the_run_directory_alone(cli):
    own = [f"env.JAX_COMPILATION_CACHE_DIR={cli.folder / 'own'}", "env.JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0"]
    for settings in (own, ["recovery.compile_cache=off"]):
        cli.run(LOCAL, *settings, *program(JITTED, 2))
        assert use(cli) == [(0, 0)] * 2 and not Path(cli.run_dir, "compile-cache").exists()
    assert list((cli.folder / "own").iterdir())


@pytest.mark.both_ends
def test_the_built_in_step_is_loaded_untraced_until_its_config_or_its_code_changes(cli):
    # A copy that the test may edit, and whose step says when it is traced.
    code = shutil.copytree(ROOT / "grug", cli.folder / "code/grug")
    (code / "config/presets").symlink_to(ROOT / "configs")
    step = code / "train/step.py"
    step.write_text(
        step.read_text().replace("        offloaded = self", '        print("TRACED")\n        offloaded = self')
    )

    def run(name, *words):
        cli.run_dir = str(cli.folder / name)
        settings = [*ALONE, *SMALL_MODEL, "run.steps=3", "recovery.compile_cache=shared", *words]
        output = cli.run(*settings, env={"PYTHONPATH": str(code.parent)})
        return "TRACED" in output, use(cli)[0][1] > 0, [loss for _, loss in cli.losses()]

    traced, missed, losses = run("first")
    assert traced and missed
    assert run("longer", "run.steps=4")[:2] == (False, False)
    # A setting that is in the key and not in the program. The step is then traced, and found by its text.
    for name in ("found", "found again"):
        assert run(name, "trainer.model.dropless_dispatch=rounds")[::2] == (True, losses)
    step.write_text(step.read_text().replace('"loss": loss.', '"loss": 2 * loss.'))
    assert run("edited") == (True, True, [2 * loss for loss in losses])
    traced, missed, others = run("faster", "trainer.optimizer.learning_rate=0.1")
    assert traced and missed and others[0] == 2 * losses[0] and others[2] != 2 * losses[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("false", "would be a folder of that name. Use auto, off, or a path"),
        ("OFF", "would be a folder of that name"),
        ("hdfs://host/cache", "cannot be on hdfs://"),
        ("s3:/bucket", "names no bucket. Write s3://BUCKET/PATH"),
    ],
)
def test_a_location_that_cannot_be_meant_is_refused(text, message):
    with pytest.raises(grug.ConfigError, match=f"command line: recovery.compile_cache.*{re.escape(message)}"):
        grug.load("tiny", [f"recovery.compile_cache={text}"], shell={})
