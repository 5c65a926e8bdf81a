import json
import os
import signal

import numpy as np
import pyarrow
import pyarrow.parquet
from support.corpora import PROSE
from support.harness import LOCAL, SMALL_MODEL


def test_two_processes_train_on_a_mixture_validate_and_repeat_their_losses_after_a_kill(cli):
    pyarrow.parquet.write_table(pyarrow.table({"body": [f"{n} {PROSE}" for n in range(300)]}), cli.folder / "a.parquet")
    np.save(cli.folder / "b.npy", np.arange(5000) % 50)
    (cli.folder / "held-out.jsonl").write_text(json.dumps({"text": PROSE * 4}))
    sources = "{prose: {paths: a.parquet, text_key: body}, ids: {paths: b.npy, weight_from_step: {12: 0.1}}}"
    run = cli.launch(
        *(LOCAL, *SMALL_MODEL, f"trainer.data.sources={sources}", "trainer.data.microbatches=2"),
        *("trainer.data.end_token=0", "trainer.model.attend_across_documents=false"),
        *("trainer.eval={paths: held-out.jsonl, every_steps: 5}", "cluster.accelerator_profile.peak_flops=1e11"),
        *("run.steps=1e6", "checkpoint.every_steps=null"),
    )
    before = run.expect(r"validation at step (\d+): (.*)", 4)[:4]
    os.kill(cli.status()["workers"][1]["pid"], signal.SIGKILL)
    assert run.expect(r"validation at step 20: .*", 2)
    cli("stop", cli.run_dir)
    text = run.finish(75)
    assert all(text.count(f"validation at step {step}: {figures}") == 2 for step, figures in before)
    assert text.count("Tokenizing") == 2 and "has changed" not in text
    assert "MFU: median" in cli("report", cli.run_dir)
    metrics = cli.report()["metrics"]
    assert metrics["eval_loss"]["value"] < metrics["eval_loss"]["first"] - 0.5
