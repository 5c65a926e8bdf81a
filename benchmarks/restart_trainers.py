"""One training function, under grug or under Ray Train: `restart_trainers.py grug|ray FOLDER`."""

import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

STEPS = 100_000
SAVE_EVERY = 10
SIZE = 1024


def training(mesh: Any, folder: str, rank: int) -> tuple[Any, Any]:
    """A function that makes the weights, and one that trains a step and notes when it ended."""
    import jax
    import jax.numpy as jnp

    @jax.jit
    def update(weights: Any) -> tuple[Any, Any]:
        # The weights are sharded over both processes, so this mean is an all-reduce.
        loss = jnp.mean(weights**2)
        return weights * (1 - 0.001 * loss), loss

    def init() -> Any:
        return jnp.linspace(0, 1, SIZE, device=jax.NamedSharding(mesh, jax.P("expert")))

    def train_step(weights: Any, step: int) -> tuple[Any, float]:
        weights, loss = update(weights)
        loss = float(loss)
        with open(f"{folder}/rank-{rank}", "a") as notes:
            print(time.time(), os.getpid(), step, file=notes)
        time.sleep(0.05)
        return weights, loss

    return init, train_step


def under_grug(folder: str) -> None:
    import grug

    with grug.Worker.start() as worker:
        init, train_step = training(worker.mesh, folder, worker.rank)
        weights = worker.restore_or_init(init)
        for step in worker.steps():
            weights, loss = train_step(weights, step)
            worker.finish_step(weights, loss=loss)


def is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def ray_worker(config: dict[str, str]) -> None:
    import jax
    import numpy as np
    import ray.train
    from ray._common.network_utils import find_free_port
    from ray.train.collective import broadcast_from_rank_zero

    rank = ray.train.get_context().get_world_rank()
    # JaxTrainer joins the processes only on GPUs and TPUs.
    host, port = broadcast_from_rank_zero((ray.util.get_node_ip_address(), find_free_port()) if rank == 0 else None)
    # JAX waits a second before it tries again to reach a coordinator that was not yet listening.
    while rank and not is_listening(host, port):
        time.sleep(0.02)
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(f"{host}:{port}", 2, rank, cluster_detection_method="deactivate")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("expert",))
    init, train_step = training(mesh, config["folder"], rank)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as saved, np.load(f"{saved}/{rank}.npz") as share:
            sharding = jax.NamedSharding(mesh, jax.P("expert"))
            weights, done = jax.make_array_from_process_local_data(sharding, share["weights"]), int(share["step"])
    else:
        weights, done = init(), 0
    for step in range(done + 1, STEPS + 1):
        weights, loss = train_step(weights, step)
        if step % SAVE_EVERY == 0:
            with tempfile.TemporaryDirectory() as saved:
                np.savez(Path(saved, f"{rank}.npz"), weights=weights.addressable_data(0), step=step)
                ray.train.report({"loss": loss}, checkpoint=ray.train.Checkpoint.from_directory(saved))


def under_ray(folder: str) -> None:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.jax import JaxTrainer

    JaxTrainer(
        ray_worker,
        train_loop_config={"folder": folder},
        scaling_config=ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
        run_config=RunConfig(name="run", storage_path=folder, failure_config=FailureConfig(max_failures=3)),
    ).fit()


if __name__ == "__main__":
    {"grug": under_grug, "ray": under_ray}[sys.argv[1]](sys.argv[2])
