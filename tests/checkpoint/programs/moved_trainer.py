"""A loop that began under Orbax. As a worker it fails once at step 7, when the file `go` appears."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

OPTIMIZER = optax.chain(optax.clip(1.0), optax.adam(0.05, mu_dtype=jnp.bfloat16))
GRAPH = nnx.graphdef(nnx.eval_shape(lambda: nnx.Linear(8, 8, rngs=nnx.Rngs(0))))


def init_state(mesh):
    model = jax.device_put(nnx.state(nnx.Linear(8, 8, rngs=nnx.Rngs(0))), jax.NamedSharding(mesh, jax.P("expert")))
    return {"model": model, "optimizer": OPTIMIZER.init(model), "key": jax.random.key(1), "tokens": 0}


@jax.jit
def train_step(state):
    key, draw = jax.random.split(state["key"])
    batch = jax.random.normal(draw, (4, 8))
    loss, gradient = jax.value_and_grad(lambda model: jnp.mean(nnx.merge(GRAPH, model)(batch) ** 2))(state["model"])
    updates, optimizer = OPTIMIZER.update(gradient, state["optimizer"])
    model = optax.apply_updates(state["model"], updates)
    return {"model": model, "optimizer": optimizer, "key": key, "tokens": state["tokens"] + 4}, loss + state["tokens"]


if __name__ == "__main__":
    from support.loop import once, until

    import grug

    with grug.Worker.start() as worker:
        state = worker.restore_or_init(lambda: init_state(worker.mesh))
        for step in worker.steps():
            if step == 7:
                until("go")
                if worker.rank == 1 and once("failed"):
                    raise RuntimeError("a failure after the source has gone")
            state, loss = train_step(state)
            worker.finish_step(state, loss=loss)
