import jax
from support.meshes import run_once


def loss_and_gradients(model, params, bias, batch):
    """((cross-entropy, routing), gradients) of a Transformer."""

    def objective(*arguments):
        loss, routing = model.loss(*arguments)
        return loss.cross_entropy, routing

    return run_once(jax.value_and_grad(objective, has_aux=True), params, bias, batch)
