"""The training state and the step that advances it. Nothing here touches a device until it is called."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from grug.config.env.profiles import uses_ragged_dispatch
from grug.config.schema import LaunchConfig
from grug.model.parameters import Params, initial_params, initial_weight, param_specs
from grug.model.routing import nudge_bias
from grug.model.transformer import Batch, Transformer
from grug.offload.memory import on_host
from grug.shapes import attention_kernel, compute_dtype_name, weights
from grug.train.compiler import is_on_cpu, quick_cpu_options
from grug.train.data.batches import batch_shape
from grug.train.optimizer import apply_gradients, initial_moments

Metrics = dict[str, Array]


class TrainState(NamedTuple):
    """All that a checkpoint holds. No shape depends on the mesh, the batch or the sequence length."""

    params: Params
    router_bias: Array
    """[layers, experts]. It is learned, but not by gradient."""
    optimizer: optax.ScaleByAdamState


class Training:
    """The jitted functions of one config on one mesh, which may be abstract or of devices that are not present."""

    def __init__(self, config: LaunchConfig, mesh: Mesh | AbstractMesh, end_token: int = 0) -> None:
        """`end_token` matters only if attention stops at it."""
        self._config = config
        model = replace(config.trainer.model, dropless_dispatch="ragged" if uses_ragged_dispatch(config) else "rounds")
        offload = config.offload
        self.model = Transformer(
            model,
            mesh,
            jnp.dtype(compute_dtype_name(config)),
            offload.activations,
            "plain" if is_on_cpu(mesh) else attention_kernel(config)[0],
            None if model.attend_across_documents else end_token,
        )
        self.batch_sharding = NamedSharding(mesh, self.model.batch_spec)
        replicated: Any = NamedSharding(mesh, PartitionSpec())
        specs = param_specs(config.trainer.model, mesh.shape)
        params: Any = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
        moments = on_host(params) if offload.optimizer else params
        self.state_sharding = TrainState(
            on_host(params) if offload.master_weights else params,
            replicated,
            optax.ScaleByAdamState(replicated, moments, moments),
        )

        self.init_state: Callable[[], TrainState] = jax.jit(self._init_state, out_shardings=self.state_sharding)
        if offload.optimizer or offload.master_weights:
            self.init_state = self._init_by_leaf

    @cached_property
    def step(self) -> Any:
        """The jitted step. Choosing its options takes compiles, which a restart from the cache does without."""
        mesh = self.batch_sharding.mesh
        return jax.jit(
            self._step,
            in_shardings=(self.state_sharding, self.batch_sharding),
            out_shardings=(self.state_sharding, NamedSharding(mesh, PartitionSpec())),
            donate_argnums=0,
            compiler_options=quick_cpu_options(mesh),
        )

    @property
    def validation_shape(self) -> tuple[int, int]:
        """That of a microbatch, so that validation needs less memory than a step does."""
        data = self._config.trainer.data
        return batch_shape(data, self.batch_sharding)[0] // data.microbatches, data.sequence

    @cached_property
    def evaluate(self) -> Callable[[Params, Array, Batch], Array]:
        """The compiled sum of the losses of a batch of `validation_shape`, with no drops."""
        config = replace(self.model.config, capacity_factor=None, z_loss=0, router_z_loss=0)
        model, mesh = replace(self.model, config=config, offload_activations=False), self.batch_sharding.mesh

        def total(params: Params, router_bias: Array, batch: Batch) -> Array:
            return model.loss(params, router_bias, batch)[0].cross_entropy * jnp.sum(batch.mask)

        state, batch = self.abstract_inputs()
        batch = jax.tree.map(lambda rows: rows.update(shape=self.validation_shape), batch)
        jitted = jax.jit(
            total, out_shardings=NamedSharding(mesh, PartitionSpec()), compiler_options=quick_cpu_options(mesh)
        )
        return jitted.lower(state.params, state.router_bias, batch).compile()

    def abstract_inputs(self) -> tuple[TrainState, Batch]:
        """The step's arguments as shapes and shardings, for compiling it ahead of time."""
        # Tracing the random weights would take a quarter of a restart.
        shapes = {
            name: jax.ShapeDtypeStruct(each.shape, jnp.float32) for name, each in weights(self.model.config).items()
        }
        state = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            jax.eval_shape(self._state_of, shapes),
            self.state_sharding,
        )
        shape = batch_shape(self._config.trainer.data, self.batch_sharding)
        rows: list[Any] = [
            jax.ShapeDtypeStruct(shape, dtype, sharding=self.batch_sharding)
            for dtype in (jnp.int32, jnp.int32, jnp.bool_)
        ]
        return state, Batch(*rows)

    def _init_state(self) -> TrainState:
        return self._state_of(initial_params(self.model.config, self._config.run.seed))

    def _state_of(self, params: Params) -> TrainState:
        model = self.model.config
        return TrainState(params, jnp.zeros((model.layers, model.experts), jnp.float32), initial_moments(params))

    def _init_by_leaf(self) -> TrainState:
        """Creates offloaded state one array at a time.

        As a single program, it would build much of the state on the device before moving any to the host.
        """
        described = weights(self.model.config)

        def create(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> Array:
            if path[0].name == "params":
                make = partial(initial_weight, path[1].key, described[path[1].key], self._config.run.seed)
                return jax.block_until_ready(jax.jit(make, out_shardings=leaf.sharding)())
            zeros = jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=leaf.sharding)
            return jax.block_until_ready(zeros(leaf.shape, leaf.dtype))

        return jax.tree.map_with_path(create, self.abstract_inputs()[0])

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        trainer = self._config.trainer
        grads, metrics = (self._accumulate if trainer.data.microbatches > 1 else self._gradients)(state, batch)
        params, moments, update_metrics = apply_gradients(
            trainer, state.params, state.optimizer, grads, self.state_sharding.params
        )
        load = metrics.pop("load")
        router_bias = nudge_bias(state.router_bias, load, trainer.model.router_bias_rate)
        metrics |= {"expert_load": jnp.mean(load, axis=0), **update_metrics}
        return TrainState(params, router_bias, moments), metrics

    def _gradients(self, state: TrainState, batch: Batch) -> tuple[Params, Metrics]:
        model = self.model.config
        offloaded = self._config.offload.master_weights

        def objective(variables: Params) -> tuple[Array, Metrics]:
            params, stand_ins = (state.params, variables) if offloaded else (variables, None)
            loss, routing = self.model.loss(params, state.router_bias, batch, stand_ins)
            total = loss.cross_entropy + model.balance_loss * routing.imbalance
            metrics = {"loss": loss.cross_entropy, "dropped": routing.dropped, "imbalance": routing.imbalance}
            for name, weight, z in (
                ("z_loss", model.z_loss, loss.z),
                ("router_z_loss", model.router_z_loss, routing.z),
            ):
                if z is not None:
                    total, metrics[name] = total + weight * z, z
            return total, metrics | {"load": routing.load}

        zeros = {name: jnp.zeros(value.shape, value.dtype) for name, value in state.params.items()}
        return jax.grad(objective, has_aux=True)(zeros if offloaded else state.params)

    def _accumulate(self, state: TrainState, batch: Batch) -> tuple[Params, Metrics]:
        """The mean over the microbatches, each weighted by its real tokens. No row leaves its device."""
        count, devices = self._config.trainer.data.microbatches, self.batch_sharding.num_devices
        mesh, tokens = self.batch_sharding.mesh, jnp.maximum(jnp.sum(batch.mask), 1)

        def split(rows: Array) -> Array:
            rows = rows.reshape(devices, count, -1, rows.shape[1]).swapaxes(0, 1).reshape(count, -1, rows.shape[1])
            return jax.lax.with_sharding_constraint(
                rows, NamedSharding(mesh, PartitionSpec(None, *self.model.batch_spec))
            )

        def add(total: Params, part: Batch) -> tuple[Params, Metrics]:
            share = jnp.sum(part.mask) / tokens
            grads, metrics = optax.tree.scale(share, self._gradients(state, part))
            return optax.tree.add(total, grads), metrics

        specs = param_specs(self.model.config, mesh.shape)
        zeros = {
            name: jax.lax.with_sharding_constraint(
                jnp.zeros(value.shape, value.dtype), NamedSharding(mesh, specs[name])
            )
            for name, value in state.params.items()
        }
        grads, metrics = jax.lax.scan(add, zeros, jax.tree.map(split, batch))
        return grads, jax.tree.map(partial(jnp.sum, axis=0), metrics)
