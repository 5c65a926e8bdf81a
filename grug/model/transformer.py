"""The decoder on a mesh.

The whole model runs inside one `shard_map`, so every collective is written out. Each device takes its own sequences,
gathers a layer's weights when it reaches that layer, and trades tokens with the devices that hold other experts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike

from grug.config.sections.trainer import ModelConfig
from grug.model.attention import Positions, attention, positions_of
from grug.model.blocks import map_rows, rms_norm
from grug.model.moe import RoutingSums, mixture
from grug.model.parameters import Params, as_local, gather, on_device_as, param_specs
from grug.model.routing import imbalance
from grug.offload.memory import HOST
from grug.shapes import Kernel, weights, wide_axes

# These stay in float32. Rounding would change the router's choices, and the embedding's gradient for a common token is
# a sum of many small terms.
FLOAT32_MATRICES = ("router", "embedding")
LAYER_INPUT = "layer_input"

# Each weight's shard and, if it is in host memory, the stand-in that receives its gradient. See `Transformer.loss`.
Shards = dict[str, tuple[Array, Array | None]]


class Batch(NamedTuple):
    """The input of one step. Each array is [batch, sequence]."""

    tokens: Array
    targets: Array
    mask: Array
    """False on padding."""


class Routing(NamedTuple):
    """What the routers did with a whole batch, padding aside."""

    load: Array
    """[layers, experts]: the share of choices that named each expert."""
    imbalance: Array
    dropped: Array
    """The share of choices, over all layers, that did not reach their expert."""
    z: Array | None
    """The mean squared log-sum-exp of the routers' logits, if the model has a loss on it."""


class Loss(NamedTuple):
    """Means over the real tokens of a batch."""

    cross_entropy: Array
    """In nats."""
    z: Array | None
    """The squared log-sum-exp of the logits, if the model has a loss on it."""


@dataclass(frozen=True)
class Transformer:
    """Computes the model's logits or loss on a mesh.

    It holds no arrays. `params` is as in `grug.shapes.weights`, and `router_bias` is [layers, experts]. Weights in host
    memory are fetched a layer at a time.
    """

    config: ModelConfig
    mesh: Mesh | AbstractMesh
    dtype: DTypeLike = jnp.float32
    offload_activations: bool = False
    kernel: Kernel = "plain"
    end_token: int | None = None
    """If there is one, attention stops at it."""

    @property
    def batch_spec(self) -> PartitionSpec:
        return PartitionSpec(wide_axes(self.mesh.shape) or None)

    def logits(self, params: Params, router_bias: Array, tokens: Array, mask: Array) -> tuple[Array, Routing]:
        """[batch, sequence, vocab], in float32."""
        return self._run(params, {}, router_bias, tokens, mask, _logits)

    def loss(
        self, params: Params, router_bias: Array, batch: Batch, stand_ins: Params | None = None
    ) -> tuple[Loss, Routing]:
        """How well the model predicts the batch's targets.

        JAX puts a gradient in the same memory as its variable. To keep the gradients of offloaded weights on the
        device, differentiate with respect to `stand_ins`: device arrays of the same shapes, whose values are not read.
        """
        head = partial(_token_losses, with_z=bool(self.config.z_loss))
        losses, routing = self._run(params, stand_ins or {}, router_bias, batch.tokens, batch.mask, head, batch.targets)
        tokens = jnp.maximum(jnp.sum(batch.mask), 1)
        return jax.tree.map(lambda each: jnp.sum(jnp.where(batch.mask, each, 0)) / tokens, losses), routing

    def _run(
        self,
        params: Params,
        stand_ins: Params,
        router_bias: Array,
        tokens: Array,
        mask: Array,
        head: Callable[..., Any],
        *rest: Array,
    ) -> tuple[Any, Routing]:
        described, specs = weights(self.config), param_specs(self.config, self.mesh.shape)

        def on_device(params: Params, stand_ins: Params, bias: Array, rows: tuple[Array, ...]) -> tuple[Any, Routing]:
            tokens, mask, *rest = rows
            local = {
                name: jax.tree.map(
                    partial(as_local, weight=described[name], mesh=self.mesh.shape), (shard, stand_ins.get(name))
                )
                for name, shard in params.items()
            }
            stacked = {name: pair for name, pair in local.items() if described[name].layers is not None}
            unstacked = self._gather_weights({name: pair for name, pair in local.items() if name not in stacked})

            positions = positions_of(self.config, tokens, mask, self.end_token)
            x, sums = self._layers(stacked, bias, unstacked["embedding"][tokens].astype(self.dtype), positions)
            x = rms_norm(x, unstacked["final_norm"], self.config.norm_epsilon)
            return head(x, unstacked["unembedding"], *rest), self._summarize(sums)

        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(specs, {name: specs[name] for name in stand_ins}, PartitionSpec(), self.batch_spec),
            out_specs=(self.batch_spec, PartitionSpec()),
            # Splash does not say over which axes its results vary.
            check_vma=self.kernel != "splash",
        )(params, stand_ins, router_bias, (tokens, mask, *rest))

    def _layers(self, stacked: Shards, router_bias: Array, x: Array, positions: Positions) -> tuple[Array, RoutingSums]:
        model = self.config

        def one_layer(x: Array, own: tuple[Shards, Array]) -> tuple[Array, RoutingSums]:
            shards, bias = own
            layer = self._gather_weights(shards)
            x = checkpoint_name(x, LAYER_INPUT)
            x += attention(
                model, self.kernel, layer, rms_norm(x, layer["attention_norm"], model.norm_epsilon), positions
            )
            flat = rms_norm(x, layer["moe_norm"], model.norm_epsilon).reshape(-1, model.hidden)
            y, sums = mixture(model, layer, bias, flat, positions.mask.ravel())
            return x + y.reshape(x.shape), sums

        policy = None
        if self.offload_activations:
            policy = jax.checkpoint_policies.save_and_offload_only_these_names(
                names_which_can_be_saved=[],
                names_which_can_be_offloaded=[LAYER_INPUT],
                offload_src="device",
                offload_dst=HOST,
            )
        body = jax.checkpoint(one_layer, prevent_cse=False, policy=policy) if model.remat or policy else one_layer
        return jax.lax.scan(body, x, (stacked, router_bias))

    def _gather_weights(self, shards: Shards) -> Params:
        described = weights(self.config)

        def dtype(name: str) -> DTypeLike:
            return jnp.float32 if described[name].std is None or name in FLOAT32_MATRICES else self.dtype

        return {
            name: gather(on_device_as(*pair), described[name], self.mesh.shape, dtype(name))
            for name, pair in shards.items()
        }

    def _summarize(self, sums: RoutingSums) -> Routing:
        # Shares are taken over the whole batch, so the balance loss is the same on every mesh.
        # The sums are floats because a large batch makes more choices, over all layers, than int32 holds.
        sums = jax.tree.map(lambda each: each.astype(jnp.float32), sums)
        total = jax.lax.psum(sums, wide_axes(self.mesh.shape))
        choices = jnp.maximum(jnp.sum(total.counts, axis=-1, keepdims=True), 1)
        load = total.counts / choices
        probability = total.probability * self.config.top_k / choices
        z = None if total.z is None else jnp.sum(total.z) * self.config.top_k / jnp.sum(choices)
        return Routing(load, imbalance(load, probability), jnp.sum(total.dropped) / jnp.sum(choices), z)


def _logits(x: Array, unembedding: Array) -> Array:
    return jnp.matmul(x, unembedding, preferred_element_type=jnp.float32)


def _token_losses(x: Array, unembedding: Array, targets: Array, *, with_z: bool) -> Loss:
    """Each is [batch, sequence]."""
    vocab = unembedding.shape[1]

    def of_token(x: Array, target: Array) -> Loss:
        logits = _logits(x, unembedding)
        total = jax.nn.logsumexp(logits)
        return Loss(total - jnp.sum(jnp.where(jnp.arange(vocab) == target, logits, 0)), total**2 if with_z else None)

    losses = map_rows(of_token, x.reshape(targets.size, -1), targets.ravel(), scratch_per_row=vocab)
    return jax.tree.map(lambda each: each.reshape(targets.shape), losses)
