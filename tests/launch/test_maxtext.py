"""What launch/maxtext.yaml and its shim give MaxText, with no MaxText installed."""

import json
import re
import runpy
import subprocess
import sys

import pytest
from support.harness import ROOT

import grug
from grug.checkpoint.markers import MarkerGlob
from grug.planning.plan import RankInfo, materialize
from grug.planning.unused import unused_settings

RECIPE = str(ROOT / "launch/maxtext.yaml")
SHIM = str(ROOT / "launch/maxtext_shim.py")
shim = runpy.run_path(SHIM)


def worker_env(*overrides, rank=0):
    resolved = grug.load(RECIPE, ["run.dir=gs://bucket/moe", *overrides])
    cluster = resolved.config.cluster
    node, local = divmod(rank, cluster.ranks_per_node)
    return materialize(resolved, RankInfo(rank, cluster.world_size, local, node, "head:4321"), {}).env


def received(*overrides, rank=0):
    """MaxText's keys and its environment in one rank."""
    env = worker_env(*overrides, rank=rank)
    settings = json.loads(env["MAXTEXT_SHIM_SETTINGS"])
    config, *words = shim["arguments"](["moe.yml"], settings, env)
    assert config == "moe.yml"
    return dict(word.split("=") for word in words), shim["environment"](settings, env)


def test_a_gpu_rank_joins_the_gang_with_its_own_device():
    keys, env = received("cluster.accelerator=h100", "cluster.nodes=2", "mesh.expert=8", rank=11)
    assert keys.items() >= {"hardware": "gpu", "ici_fsdp_parallelism": "2", "ici_expert_parallelism": "8"}.items()
    assert (env["JAX_COORDINATOR_IP"], env["JAX_COORDINATOR_PORT"]) == ("head", "4321")
    assert (env["NNODES"], env["NODE_RANK"], env["JAX_LOCAL_DEVICE_IDS"]) == ("16", "11", "3")
    assert "CUDA_VISIBLE_DEVICES" not in env
    assert env["M_BASE_OUTPUT_DIRECTORY"] == "gs://bucket/moe"


def test_tpu_slices_divide_the_data_axis():
    cluster = ["cluster.accelerator=v5p", "cluster.nodes=8", "cluster.slices=2"]
    keys, env = received(*cluster, "mesh.expert=4", "mesh.data=4", rank=5)
    axes = ("dcn_data", "ici_data", "ici_fsdp", "ici_expert")
    assert [keys[f"{axis}_parallelism"] for axis in axes] == ["2", "2", "2", "4"]
    assert (keys["hardware"], keys["num_slices"]) == ("tpu", "2")
    assert (env["JAX_COORDINATOR_ADDRESS"], env["MEGASCALE_SLICE_ID"]) == ("head:4321", "1")


def test_steps_cadence_and_offload_become_maxtexts_keys():
    offload = [f"offload.{kind}=true" for kind in ("optimizer", "master_weights", "activations")]
    keys, _ = received("run.steps=900", "run.seed=7", "checkpoint.every_steps=50", "checkpoint.keep_last=3", *offload)
    expected = {
        "steps": "900",
        "init_weights_seed": "7",
        "checkpoint_period": "50",
        "max_num_checkpoints_to_keep": "3",
        "optimizer_memory_host_offload": "true",
        "parameter_memory_host_offload": "true",
        "remat_policy": "custom",
        "decoder_layer_input": "offload",
    }
    assert keys.items() >= expected.items()
    plain, _ = received("run.steps=900", "checkpoint.every_steps=null")
    assert plain["checkpoint_period"] == "900"
    assert "remat_policy" not in plain


def test_only_settings_that_maxtext_lacks_are_warned_about():
    lacking = ["checkpoint.every_time=1h", "checkpoint.keep_every_steps=40"]
    resolved = grug.load(RECIPE, ["run.seed=1", "checkpoint.keep_last=3", "offload.optimizer=true", *lacking])
    assert sorted(unused_settings(resolved)) == ["checkpoint.every_time", "checkpoint.keep_every_steps"]


def test_the_watch_follows_training_steps_and_committed_checkpoints(tmp_path):
    watch = grug.load(RECIPE).config.watch
    line = "metric_logger.py:318] completed step: 7, seconds: 0.021, total_weights: 128, loss: 6.142, lm_loss: 6.1"
    assert re.search(watch.step_pattern, line).groupdict() == {"step": "7", "loss": "6.142"}
    folder = tmp_path / "maxtext/checkpoints"
    for name in ("20/commit_success.txt", "40.orbax-checkpoint-tmp/commit_success.txt", "60/items/commit_success.txt"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).touch()
    assert list(MarkerGlob(watch.checkpoints.replace("{grug.run_dir}", str(tmp_path)), {}).find()) == [20]


@pytest.mark.parametrize(
    ("overrides", "words", "message"),
    [
        ([], [], "no model is given"),
        ([], ["steps=5"], "the command gives steps, which the recipe sets for run.steps"),
        ([], ["run_name=other"], "Remove run_name"),
        (["env.M_CHECKPOINT_PERIOD=5"], ["moe.yml"], "env.M_CHECKPOINT_PERIOD gives checkpoint_period"),
        (["mesh.model=1"], ["moe.yml"], "mesh.model is not an axis"),
        (["run.dir=s3://bucket/moe"], ["moe.yml"], "MaxText cannot save"),
        ([], ["moe.yml"], "has no MaxText"),
    ],
)
def test_a_mistake_is_named_before_maxtext_starts(overrides, words, message):
    # -S hides any MaxText that this Python has.
    command = [sys.executable, "-S", SHIM, *words]
    done = subprocess.run(command, env=worker_env(*overrides), capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr
