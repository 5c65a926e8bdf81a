"""The real Levanter through launch/levanter.yaml, on CPU. `scripts/test-optional levanter` runs these."""

import json
import os
import signal
import subprocess

import pytest
from support.harness import LOCAL, ROOT, eventually
from support.namespaces import ISOLATED, can_isolate

PYTHON = os.environ.get("GRUG_TEST_LEVANTER_PYTHON")
WORDS = ["<eos>", *(f"w{number}" for number in range(63))]
SIZES = {"max_seq_len": 16, "hidden_dim": 16, "intermediate_dim": 16, "num_layers": 1, "num_heads": 2}
MOE = {"type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_dim": 16, "head_dim": 8}

pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="needs Levanter: scripts/test-optional levanter"),
    pytest.mark.timeout(900),
]


def launch(cli, model, *overrides, tracker="noop"):
    """Start the recipe on a tokenizer, a corpus and a Levanter config that are made here."""
    assert can_isolate(), "Levanter can ask a cloud's metadata service, so it runs in a network namespace"
    cli.program = [*ISOLATED, *cli.program]
    cli.env |= {"HF_HUB_OFFLINE": "1", "MARIN_PREFIX": str(cli.folder / "marin")}
    folder = str(cli.folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    files = {
        "tokenizer.json": {
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<eos>"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"},
        "text.jsonl": {"text": " ".join(WORDS[1:] * 200)},
        "train_lm.yaml": {
            "data": {
                "tokenizer": folder,
                "cache_dir": f"{folder}/tokens",
                "components": {"text": {"source": {"type": "url", "train_urls": [f"{folder}/text.jsonl"]}}},
            },
            "model": SIZES | model | {"num_kv_heads": 2, "tokenizer": folder},
            "trainer": {
                "tracker": {"type": tracker},
                "train_batch_size": 4,
                # Each of these would trace or compile the step once more.
                **{"watch": {"watch_targets": []}, "log_jaxprs": False, "log_xla_hlo": False},
            },
        },
    }
    for name, content in files.items():
        (cli.folder / name).write_text(json.dumps(content))
    (cli.folder / "launch").symlink_to(ROOT / "launch")
    return cli.start(
        *("run", "launch/levanter.yaml", LOCAL, f"run.dir={cli.run_dir}", f"env.LEVANTER_PYTHON={PYTHON}"),
        *("env.XLA_FLAGS=--xla_backend_optimization_level=0", *overrides),
    )


def test_a_killed_rank_and_a_stopped_run_both_resume_from_the_newest_checkpoint(cli):
    without_grug = subprocess.run([PYTHON, "-I", "-m", "grug"], capture_output=True, text=True)
    assert without_grug.returncode == 1 and without_grug.stderr.endswith("No module named grug\n")
    run = launch(cli, MOE, "cluster.processes_per_node=2", "run.steps=1e6", "checkpoint.keep_every_steps=10")
    run.expect(r"\[rank 0\] train: 1/")
    saved = eventually(cli.saved_steps, "a checkpoint")[-1]
    workers = cli.status()["workers"]
    policy = {"kind": "jemalloc", "dirty_decay_ms": 10000, "arenas": 2, "reuse_large": True}
    assert [{key: worker["allocator"][key] for key in policy} for worker in workers] == [policy] * 2
    os.kill(workers[1]["pid"], signal.SIGKILL)

    # Levanter's step-N holds N + 1 steps.
    (done,) = map(int, set(run.expect(r"Resuming training from step (\d+)", times=2)))
    assert done > saved
    eventually(lambda: cli.saved_steps()[-1] > done, "a checkpoint of the second attempt")
    assert (cli.status()["attempts"], cli.status()["resumed_from"]) == (2, done - 1)
    assert [(failure["rank"], failure["kind"]) for failure in cli.report()["failures"]] == [(1, "killed")]
    cli("stop", cli.run_dir)
    run.finish(75)

    newest = cli.saved_steps()[-1]
    text = cli("resume", cli.run_dir, f"run.steps={newest + 5}")
    assert text.count(f"Resuming training from step {newest + 1}\n") == 2
    assert (cli.status()["state"], cli.status()["step"], cli.saved_steps()[-1]) == ("finished", newest + 5, newest + 4)
    assert [step for step, _ in cli.losses()] == list(range(1, newest + 6))


def test_levanter_saves_by_time_and_takes_the_other_settings(cli):
    run = launch(
        cli,
        {"type": "llama"},
        *("run.name=010", "run.steps=6", "run.seed=7", "offload.activations=true", "checkpoint.every_time=1ms"),
        *("checkpoint.keep_last=3", "checkpoint.staging_per_process=1GiB"),
        tracker="json_logger",
    )
    run.expect(r"\[rank 0\] train: 1/")
    text = run.finish()
    parsed = json.loads(run.expect(r'\{"tracker": "json_logger", "event": "hparams".*')[0])["hparams"]
    trainer = parsed["trainer"]
    assert (trainer["id"], trainer["seed"], trainer["num_train_steps"]) == ("010", 7, 6)
    assert trainer["checkpointer"]["keep_last_temporary_checkpoints"] == 3
    assert trainer["checkpointer"]["write"]["max_staged_host_bytes"] == 2**30
    assert parsed["model"]["gradient_checkpointing"]["save_carries"] == "offload"
    assert "Saving temporary checkpoint at step 2." in text
    assert cli.saved_steps()[-1] == 5
