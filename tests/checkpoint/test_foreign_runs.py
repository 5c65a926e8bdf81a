"""A run that Orbax has saved goes on under grug."""

import runpy
from pathlib import Path

import orbax.checkpoint as ocp
import pytest
from support.harness import LOCAL, ROOT, eventually, program
from support.imports import upload
from support.meshes import mesh_of

from grug.storage import open_store

TRAINER = Path(__file__).parent / "programs/moved_trainer.py"


def test_a_moved_run_has_the_losses_of_the_unbroken_one_and_outlives_its_source(cli, s3):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    trainer = runpy.run_path(str(TRAINER))
    state, unbroken = trainer["init_state"](mesh_of(expert=4)), []
    with ocp.CheckpointManager(cli.folder / "old") as manager:
        for step in range(1, 10):
            state, loss = trainer["train_step"](state)
            unbroken.append((step, pytest.approx(float(loss), rel=1e-6)))
            if step in (2, 3):
                manager.save(step, args=ocp.args.StandardSave(state))
    upload(cli.folder / "old", s3.url)

    # Only the config says how to reach the bucket.
    cli.env = {name: value for name, value in cli.env.items() if name != "AWS_ENDPOINT_URL"} | s3.env
    endpoint = f"env.AWS_ENDPOINT_URL={cli.env.pop('AWS_ENDPOINT_URL')}"
    cli.env["PYTHONPATH"] = str(ROOT / "tests")
    settings = (f"run.init_from={s3.url}", "run.init_step=3", "run.steps=8", "checkpoint.every_steps=6")
    run = cli.launch(LOCAL, endpoint, *settings, *program(TRAINER))
    run.expect(f"{s3.url}/3")
    eventually(cli.saved_steps, "a checkpoint")
    open_store(s3.url).delete("")
    s3.proxy.reset()
    (cli.folder / "go").touch()
    run.finish()
    assert (cli.status()["attempts"], cli.status()["resumed_from"]) == (2, 6)

    cli("resume", cli.run_dir, "run.steps=9")
    assert cli.losses() == unbroken[3:]
    assert s3.proxy.requests == []
