"""Turns grug's settings into MaxText's, then becomes MaxText's trainer. maxtext.yaml runs it in each worker.

MAXTEXT_PYTHON launch/maxtext_shim.py [CONFIG.yml] [KEY=VALUE...]

MaxText's environment has no grug, so this uses the standard library alone.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

TRAINER = "maxtext.trainers.pre_train.train"
AXES = (
    *("data", "fsdp", "fsdp_transpose", "expert", "pipeline", "tensor", "tensor_sequence"),
    *("context", "context_usp_ulysses", "context_autoregressive", "autoregressive", "diloco"),
)

# MaxText's key, its value, and the setting of grug's that decides it.
Flag = tuple[str, object, str]


class Refusal(Exception):
    """A mistake that MaxText would report late, or not at all."""


def hardware(accelerator: str) -> str:
    if accelerator == "cpu":
        return "cpu"
    return "tpu" if accelerator.startswith("v") else "gpu"


def mesh_flags(mesh: Mapping[str, int], slices: int) -> Iterator[Flag]:
    """MaxText sizes each axis twice: within a slice (ici) and across slices (dcn)."""
    for axis in mesh:
        if axis not in AXES:
            raise Refusal(f"mesh.{axis} is not an axis of MaxText's. Use one of {', '.join(AXES)}.")
    # MaxText's own default for fsdp is -1.
    within = {"data": 1, "fsdp": 1, **mesh}
    # grug lets only the data axis cross slices.
    within["data"] //= slices
    yield "num_slices", slices, "cluster.slices"
    yield "dcn_data_parallelism", slices, "cluster.slices"
    for axis, size in within.items():
        yield f"ici_{axis}_parallelism", size, f"mesh.{axis}"


def flags(settings: Mapping[str, Any]) -> Iterator[Flag]:
    yield "hardware", hardware(settings["accelerator"]), "cluster.accelerator"
    yield "steps", settings["steps"], "run.steps"
    yield "init_weights_seed", settings["seed"], "run.seed"
    yield "data_shuffle_seed", settings["seed"], "run.seed"
    # The period cannot be off, but MaxText counts from 0 and so never reaches `steps`.
    yield "checkpoint_period", settings["every_steps"] or settings["steps"], "checkpoint.every_steps"
    yield "save_checkpoint_on_start", False, "checkpoint.every_steps"
    yield "max_num_checkpoints_to_keep", settings["keep_last"], "checkpoint.keep_last"
    # Without this, SIGTERM ends MaxText with no save.
    yield "enable_autocheckpoint", True, "`grug stop`"
    if settings["offload"]["optimizer"]:
        yield "optimizer_memory_host_offload", True, "offload.optimizer"
    if settings["offload"]["master_weights"]:
        yield "parameter_memory_host_offload", True, "offload.master_weights"
    if settings["offload"]["activations"]:
        yield "remat_policy", "custom", "offload.activations"
        yield "decoder_layer_input", "offload", "offload.activations"
    yield from mesh_flags(settings["mesh"], settings["slices"])


def arguments(own: Sequence[str], settings: Mapping[str, Any], env: Mapping[str, str]) -> list[str]:
    """The user's own arguments, and then grug's."""
    if not own:
        raise Refusal("no model is given. End grug's command with: -- PYTHON launch/maxtext_shim.py CONFIG.yml")
    if env["GRUG_RUN_DIR"].startswith("s3://"):
        raise Refusal("run.dir is on S3, where MaxText cannot save. Use gs:// or a shared file system.")
    added = list(flags(settings))
    given = {word.partition("=")[0] for word in own}
    for key in ("base_output_directory", "run_name", "checkpoint_dir"):
        if key in given:
            raise Refusal(f"the recipe puts MaxText's output under run.dir. Remove {key} from the command.")
    for key, _, setting in added:
        if key in given or f"M_{key.upper()}" in env:
            place = "the command" if key in given else f"env.M_{key.upper()}"
            raise Refusal(f"{place} gives {key}, which the recipe sets for {setting}. Remove it.")
    return [*own, *(f"{key}={str(value).lower()}" for key, value, _ in added)]


def environment(settings: Mapping[str, Any], env: Mapping[str, str]) -> dict[str, str]:
    """MaxText learns its place in the gang in a different way on each kind of hardware."""
    rank, size, host = env["GRUG_RANK"], env["GRUG_WORLD_SIZE"], env["GRUG_COORDINATOR_HOST"]
    kind = hardware(settings["accelerator"])
    if kind == "tpu":
        # JAX takes the rank and the size from the slice.
        return {**env, "JAX_COORDINATOR_ADDRESS": env["GRUG_COORDINATOR"]}
    if kind == "cpu":
        # MaxText adds the port, which is always 1234.
        ranks = {"JOB_INDEX": "0", "JOB_COMPLETION_INDEX": rank, "PROCESSES_IN_JOB": size, "JAX_PROCESS_COUNT": size}
        return {**env, **ranks, "JAX_COORDINATOR_ADDRESS": host}
    # Despite their names, NNODES and NODE_RANK count processes.
    joined = {**env, "NNODES": size, "NODE_RANK": rank}
    joined |= {"JAX_COORDINATOR_IP": host, "JAX_COORDINATOR_PORT": env["GRUG_COORDINATOR_PORT"]}
    joined.pop("SLURM_STEP_GPUS", None)
    # MaxText hands a numeric mask to JAX as device ids. CUDA numbers the masked devices from 0 again, so a process
    # masked to GPU 3 would ask for the fourth of its one device. JAX does the masking instead.
    if joined.get("CUDA_VISIBLE_DEVICES", "").replace(",", "").isdecimal():
        joined["JAX_LOCAL_DEVICE_IDS"] = joined.pop("CUDA_VISIBLE_DEVICES")
    return joined


def main() -> None:
    try:
        if "MAXTEXT_SHIM_SETTINGS" not in os.environ:
            raise Refusal("grug's settings are missing. Start it with: grug run launch/maxtext.yaml -- COMMAND")
        settings = json.loads(os.environ["MAXTEXT_SHIM_SETTINGS"])
        words = arguments(sys.argv[1:], settings, os.environ)
        if importlib.util.find_spec("maxtext") is None:
            raise Refusal(f"{sys.executable} has no MaxText. Begin the command with the Python of its environment.")
    except Refusal as refusal:
        print(f"{sys.argv[0]}: {refusal}", file=sys.stderr)
        sys.exit(2)
    os.execve(sys.executable, [sys.executable, "-m", TRAINER, *words], environment(settings, os.environ))


if __name__ == "__main__":
    main()
