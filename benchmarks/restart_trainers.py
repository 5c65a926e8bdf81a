"""One training function, under grug or under Ray Train: `restart_trainers.py grug|ray FOLDER`."""

import os
import socket
import sys
import time
from typing import Any

STEPS = 100_000
SAVE_EVERY = 120
LAYERS, WIDTH, VOCAB, ROWS, SEQUENCE = 2, 64, 256, 32, 64


def training(mesh: Any, folder: str, rank: int) -> tuple[Any, Any]:
    """A small transformer with Adam: a function that makes its state, and one that trains a step and notes its end."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax

    optimizer = optax.adam(1e-3)
    everywhere, by_row = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("expert"))

    def loss_of(params: Any, tokens: Any) -> Any:
        x = params["embed"][tokens[:, :-1]]
        for layer in params["layers"]:
            q, k, v = jnp.split((jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], 12, -1), 3, axis=2)
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["out"]
            x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
        return optax.softmax_cross_entropy_with_integer_labels(x @ params["embed"].T, tokens[:, 1:]).mean()

    @jax.jit(out_shardings=everywhere, donate_argnums=0)
    def update(state: Any, tokens: Any) -> tuple[Any, Any]:
        loss, gradients = jax.value_and_grad(loss_of)(state["params"], tokens)
        updates, moments = optimizer.update(gradients, state["moments"])
        return {"params": optax.apply_updates(state["params"], updates), "moments": moments}, loss

    @jax.jit(out_shardings=everywhere)
    def init() -> Any:
        keys = iter(jax.random.split(jax.random.key(0), 1 + 4 * LAYERS))
        shapes = {
            "qkv": (WIDTH, 3 * WIDTH),
            "out": (WIDTH, WIDTH),
            "up": (WIDTH, 4 * WIDTH),
            "down": (4 * WIDTH, WIDTH),
        }
        layers = [
            {name: 0.02 * jax.random.normal(next(keys), each) for name, each in shapes.items()} for _ in range(LAYERS)
        ]
        params = {"embed": 0.02 * jax.random.normal(next(keys), (VOCAB, WIDTH)), "layers": layers}
        return {"params": params, "moments": optimizer.init(params)}

    def train_step(state: Any, step: int) -> tuple[Any, float]:
        rows = np.random.default_rng([step, rank]).integers(VOCAB, size=(ROWS // 2, SEQUENCE + 1), dtype=np.int32)
        state, loss = update(state, jax.make_array_from_process_local_data(by_row, rows))
        loss = float(loss)
        with open(f"{folder}/rank-{rank}", "a") as notes:
            print(time.time(), os.getpid(), step, file=notes)
        return state, loss

    return init, train_step


def under_grug(folder: str) -> None:
    # As a script has them at its top.
    import jax  # noqa: F401
    import optax  # noqa: F401

    import grug

    with grug.Worker.start() as worker:
        init, train_step = training(worker.mesh, folder, worker.rank)
        state = worker.restore_or_init(init)
        for step in worker.steps():
            state, loss = train_step(state, step)
            worker.finish_step(state, loss=loss)


def is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def ray_worker(config: dict[str, str]) -> None:
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    import ray.train
    from ray._common.network_utils import find_free_port
    from ray.train.collective import broadcast_from_rank_zero

    rank = ray.train.get_context().get_world_rank()
    # JaxTrainer joins the processes only on GPUs and TPUs.
    host, port = broadcast_from_rank_zero((ray.util.get_node_ip_address(), find_free_port()) if rank == 0 else None)
    # JAX waits a second before it tries again to reach a coordinator that was not yet listening.
    while rank and not is_listening(host, port):
        time.sleep(0.02)
    # Orbax needs the preemption service only to save on a signal. It would keep SIGTERM from ending a worker.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_compilation_cache_dir", f"{config['folder']}/jax-cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.distributed.initialize(f"{host}:{port}", 2, rank, cluster_detection_method="deactivate")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("expert",))
    init, train_step = training(mesh, config["folder"], rank)
    options = ocp.CheckpointManagerOptions(save_interval_steps=SAVE_EVERY, max_to_keep=2)
    manager = ocp.CheckpointManager(f"{config['folder']}/orbax", options=options)
    if (done := manager.latest_step()) is None:
        state, done = init(), 0
    else:
        everywhere = jax.NamedSharding(mesh, jax.P())
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), jax.eval_shape(init))
        state = manager.restore(done, args=ocp.args.StandardRestore(like))
    for step in range(done + 1, STEPS + 1):
        state, _ = train_step(state, step)
        if step % SAVE_EVERY == 0:
            manager.save(step, args=ocp.args.StandardSave(state))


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
