"""Writes one of this folder's samples with the real trainer. See README.md."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from support.harness import Harness
from support.peers import MOE, digests_by, launch_levanter, link_maxtext

HERE = Path(__file__).parent
SMALL_MAXTEXT = (
    *("decoder_block=mixtral", "num_experts=2", "num_experts_per_tok=2", "sparse_matmul=false"),
    *("base_num_decoder_layers=1", "base_emb_dim=8", "base_mlp_dim=8", "base_moe_mlp_dim=8", "head_dim=4"),
    *("base_num_query_heads=2", "base_num_kv_heads=2", "vocab_size=32", "max_target_length=16", "mu_dtype=bfloat16"),
    *("per_device_batch_size=2", "attention=dot_product", "dtype=float32", "dataset_type=synthetic"),
    *("enable_goodput_recording=false", "monitor_goodput=false", "enable_tensorboard=false", "jax_cache_dir=''"),
)


def levanter(cli, python):
    sizes = {"hidden_dim": 8, "moe_intermediate_dim": 8, "head_dim": 4}
    settings = ("cluster.processes_per_node=2", "run.steps=4", "checkpoint.keep_every_steps=2")
    launch_levanter(cli, python, MOE | sizes, *settings).finish()
    return Path(cli.run_dir, "levanter"), "step-3"


def maxtext(cli, python):
    link_maxtext(cli, python)
    settings = (f"run.dir={cli.run_dir}", "run.steps=4", "checkpoint.every_steps=2")
    cli("run", "launch/maxtext-tiny.yaml", *settings, "--", python, "launch/maxtext_shim.py", *SMALL_MAXTEXT)
    return Path(cli.run_dir, "maxtext/checkpoints"), "3"


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(trainer, python):
    with tempfile.TemporaryDirectory() as scratch, Harness(scratch) as cli:
        steps, newest = {"levanter": levanter, "maxtext": maxtext}[trainer](cli, python)
        # Orbax writes its own path into these, and never reads it.
        for marker in steps.rglob("commit_success.txt"):
            marker.write_text(marker.read_text().replace(f"{steps.parent}/", ""))
        known = digests_by(python, trainer, steps / newest)
        (HERE / f"{trainer}.json").write_text(json.dumps(known, indent=1) + "\n")
        with tarfile.open(HERE / f"{trainer}.tar.xz", "w:xz") as archive:
            archive.add(steps, "checkpoints", filter=without_owner)


if __name__ == "__main__":
    main(*sys.argv[1:])
