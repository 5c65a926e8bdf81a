"""Runs the real Levanter and MaxText through their recipes, and asks each what its checkpoint holds."""

import json
import subprocess
from pathlib import Path

from support.harness import LOCAL, ROOT, program
from support.namespaces import ISOLATED, can_isolate

WORDS = ["<eos>", *(f"w{number}" for number in range(63))]
SIZES = {"max_seq_len": 16, "hidden_dim": 16, "intermediate_dim": 16, "num_layers": 1, "num_heads": 2}
MOE = {"type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_dim": 16, "head_dim": 8}


def launch_levanter(cli, python, model, *overrides, tracker="noop"):
    """Start launch/levanter.yaml on a tokenizer, a corpus and a Levanter config that are made here."""
    assert can_isolate(), "Levanter can ask a cloud's metadata service, so it runs in a network namespace"
    if not (cli.folder / "launch").exists():
        (cli.folder / "launch").symlink_to(ROOT / "launch")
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
    return cli.start(
        *("run", "launch/levanter.yaml", LOCAL, f"run.dir={cli.run_dir}", f"env.LEVANTER_PYTHON={python}"),
        *("env.XLA_FLAGS=--xla_backend_optimization_level=0", *overrides),
    )


def link_maxtext(cli, python):
    """Put what launch/maxtext-tiny.yaml names into the folder in which `cli` launches."""
    (cli.folder / "launch").symlink_to(ROOT / "launch")
    (cli.folder / ".tools").mkdir()
    (cli.folder / ".tools/maxtext-env").symlink_to(Path(python).parents[1])


def digests_by(python, trainer, folder):
    """Each array's type and hash, as the trainer's own environment restores it."""
    command = [*ISOLATED, python, Path(__file__).with_name("digests.py"), trainer, folder]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def assert_a_worker_starts_with(cli, known, init_from, init_step):
    """Two processes of a loop of grug's own get every array that `digests_by` found."""
    (cli.folder / "known.json").write_text(json.dumps(known))
    settings = (f"run.dir={cli.folder}/own", f"run.init_from={init_from}", f"run.init_step={init_step}")
    worker = program(ROOT / "tests/launch/programs/record_digests.py", "known.json")
    env = {"PYTHONPATH": str(ROOT / "tests")}
    text = cli("run", "tiny", LOCAL, *settings, f"run.steps={init_step + 1}", *worker, env=env)
    assert json.loads((cli.folder / "started_with.json").read_text()) == known
    assert "warning" not in text.lower(), text
