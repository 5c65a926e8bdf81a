"""The whole training step of the built-in trainer, beside MaxText's and Levanter's, on four CPU devices.

python benchmarks/training_step.py [capped] [dropless] [--repeats N]

`grug run` launches each one, so all have the same allocator and are timed alike. The peers' layers are
unrolled, which is faster for both than their default scan, and the fastest peer counts.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from measure import GRUG, interleaved, judge, spread

ROOT = Path(__file__).parents[1]
LAYERS, HIDDEN, HEADS, KV_HEADS, EXPERTS, TOP_K, WIDTH, VOCAB = 2, 256, 8, 4, 8, 2, 512, 4096
BATCH, SEQUENCE, DEVICES = 16, 256, 4
STEPS, WARM_UP, TARGET = 12, 4, 0.8


def step_seconds(folder: Path, *words: str) -> float:
    """The median time from the end of one step to the end of the next."""
    with tempfile.TemporaryDirectory() as run:
        cluster = ["cluster.backend=local", "cluster.processes_per_node=1", f"cluster.devices_per_process={DEVICES}"]
        shared = [f"run.dir={run}/run", f"run.steps={STEPS}", "checkpoint.every_steps=1000", "faults.max_restarts=0"]
        env = os.environ | {"HF_HUB_OFFLINE": "1", "MARIN_PREFIX": str(folder), "XDG_CACHE_HOME": str(folder)}
        command = [*GRUG, "run", words[0], *cluster, *shared, *words[1:]]
        if (done := subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)).returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}")
        steps = json.loads(subprocess.check_output([*GRUG, "report", f"{run}/run", "--json"]))["steps"]
    # The last step may wait for a save.
    return statistics.median(after["time"] - before["time"] for before, after in pairwise(steps[WARM_UP:-1]))


def write_corpus(folder: Path) -> None:
    words = ["<eos>", *(f"w{number}" for number in range(VOCAB - 1))]
    files = {
        "tokenizer.json": {
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(words)}, "unk_token": "<eos>"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"},
        "text.jsonl": {"text": " ".join(random.Random(0).choices(words[1:], k=200_000))},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def grug(folder: Path, groups: int, capacity: str) -> float:
    model = {"layers": LAYERS, "hidden": HIDDEN, "heads": HEADS, "kv_heads": KV_HEADS, "head_dim": HIDDEN // HEADS}
    model |= {"experts": EXPERTS, "top_k": TOP_K, "expert_hidden": WIDTH, "vocab": VOCAB}
    data = {"batch": BATCH, "sequence": SEQUENCE, "paths": [f"{folder}/text.jsonl"], "tokenizer": str(folder)}
    words = [f"trainer.model={json.dumps(model)}", f"trainer.data={json.dumps(data)}", f"mesh.expert={groups}"]
    # The peers' rate. A higher one skews the router within these few steps.
    training = ["trainer.model.balance_loss=0.01", "trainer.optimizer.learning_rate=3e-5"]
    return step_seconds(folder, "tiny", *words, *training, f"trainer.model.capacity_factor={capacity}")


def maxtext(folder: Path, python: str, groups: int, *settings: str) -> float:
    model = {"base_num_decoder_layers": LAYERS, "base_emb_dim": HIDDEN, "base_num_query_heads": HEADS}
    model |= {"base_num_kv_heads": KV_HEADS, "head_dim": HIDDEN // HEADS, "vocab_size": VOCAB, "num_experts": EXPERTS}
    model |= {"num_experts_per_tok": TOP_K, "base_mlp_dim": WIDTH, "base_moe_mlp_dim": WIDTH}
    model |= {"max_target_length": SEQUENCE, "per_device_batch_size": BATCH // DEVICES}
    fixed = "decoder_block=mixtral attention=dot_product dtype=float32 dataset_type=synthetic remat_policy=none"
    fixed += " load_balance_loss_weight=0.01 learning_rate=3e-5 enable_dropout=false megablox=false scan_layers=false"
    quiet = "enable_goodput_recording=false monitor_goodput=false enable_tensorboard=false log_config=false"
    command = [python, "launch/maxtext_shim.py", *(f"{key}={value}" for key, value in model.items())]
    command += [*fixed.split(), *quiet.split(), "jax_cache_dir=''", "enable_checkpointing=false", *settings]
    return step_seconds(folder, "launch/maxtext-tiny.yaml", f"mesh.expert={groups}", "--", *command)


def levanter(folder: Path, python: str) -> float:
    model = {"type": "mixtral", "num_layers": LAYERS, "hidden_dim": HIDDEN, "num_heads": HEADS, "max_seq_len": SEQUENCE}
    model |= {"num_kv_heads": KV_HEADS, "n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K, "rzl_coef": None}
    model |= {"intermediate_dim": WIDTH, "tokenizer": str(folder), "gradient_checkpointing": False}
    # With a balance loss its step fails, on logging that loss inside the gradient. So it does less work than the rest.
    model |= {"lbl_coef": None}
    source = {"source": {"type": "url", "train_urls": [f"{folder}/text.jsonl"]}}
    trainer = {"tracker": {"type": "noop"}, "train_batch_size": BATCH, "watch": {"watch_targets": []}}
    config = {
        "data": {"tokenizer": str(folder), "cache_dir": f"{folder}/tokens", "components": {"text": source}},
        "model": model | {"scan_layers": False},
        "optimizer": {"learning_rate": 3e-5},
        "trainer": trainer | {"log_jaxprs": False, "log_xla_hlo": False},
    }
    (path := folder / "train_lm.yaml").write_text(json.dumps(config))
    return step_seconds(folder, "launch/levanter.yaml", f"env.LEVANTER_PYTHON={python}", f"env.LEVANTER_CONFIG={path}")


def installed(peer: str) -> str:
    return subprocess.check_output([ROOT / f"scripts/install-{peer}"], text=True).strip()


def main(parts: Sequence[str], repeats: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        write_corpus(folder := Path(temporary))
        in_maxtext = partial(maxtext, folder, installed("maxtext"))
        # Levanter's Mixtral drops nothing, and has no expert axis.
        cases = {
            "capped": {
                "grug": partial(grug, folder, DEVICES, "1.25"),
                "MaxText": partial(in_maxtext, DEVICES, "sparse_matmul=false", "capacity_factor=1.25"),
            },
            "dropless": {
                "grug": partial(grug, folder, 1, "null"),
                "MaxText, every expert": partial(in_maxtext, 1, "sparse_matmul=false"),
                "MaxText, ragged_dot": partial(in_maxtext, 1, "sparse_matmul=true"),
                "Levanter": partial(levanter, folder, installed("levanter")),
            },
        }
        for part in parts:
            seconds = interleaved(cases[part], repeats)
            for name, each in seconds.items():
                print(f"{part}, {name}: {spread([1000 * one for one in each])} ms", flush=True)
            ours, *theirs = map(statistics.median, seconds.values())
            judge(f"{part}: grug over the fastest peer", ours / min(theirs), TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="capped|dropless")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    main(options.parts or ["capped", "dropless"], options.repeats)
