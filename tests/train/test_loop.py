"""The loop in one process. Whole launches are tested with the launcher."""

from contextlib import nullcontext
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from support.meshes import mesh_of, run_once

from grug.config.schema import LaunchConfig
from grug.config.sections.data import DataConfig, EvalConfig
from grug.config.sections.trainer import ModelConfig, OptimizerConfig, TrainerConfig
from grug.errors import RunFailed
from grug.model.transformer import Transformer
from grug.train.compiler import QUICK_CPU_OPTIONS
from grug.train.loop import train
from grug.train.validation import is_due

pytestmark = pytest.mark.slow

MODEL = ModelConfig(layers=1, hidden=32, head_dim=8, expert_hidden=16, router_bias_rate=1e-3, remat=False)
CONFIG = LaunchConfig(trainer=TrainerConfig(MODEL, DataConfig(batch=8, sequence=32), OptimizerConfig(1e-2)))


@pytest.fixture(scope="module", autouse=True)
def least_compilation():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(QUICK_CPU_OPTIONS, "xla_backend_optimization_level", 0)
        yield


class RecordingWorker:
    """Keeps each step's metrics, and a host copy of its state to resume from."""

    rank, world_size = 0, 1

    def __init__(self, mesh, steps, restored=None):
        self.config, self.mesh, self._steps, self._restored = CONFIG, mesh, steps, restored
        self.last_step = steps[-1]
        self.metrics, self.saved, self.states = [], [], []

    def track(self, *_, **__):
        pass

    def phase(self, name, timeout):
        return nullcontext()

    def restore_or_init(self, init_state, like):
        if self._restored is None:
            return init_state()
        return jax.device_put(self._restored, jax.jit(init_state).lower().compile().output_shardings)

    def steps(self):
        return iter(self._steps)

    def finish_step(self, state, **metrics):
        self.metrics.append(metrics)
        self.saved.append(jax.tree.map(lambda leaf: np.array(leaf.copy()), state))
        self.states.append(state)

    def losses(self):
        train(self)
        return [float(metrics["loss"]) for metrics in self.metrics]


@pytest.fixture(scope="module")
def unbroken():
    worker = RecordingWorker(mesh_of(data=1, expert=4), range(1, 61))
    return worker, worker.losses()


def test_the_loss_falls_two_nats_from_uniform(unbroken):
    worker, losses = unbroken
    assert losses[0] == pytest.approx(np.log(256), abs=0.05)
    assert losses[-1] < losses[0] - 2
    last = worker.metrics[-1]
    assert last["tokens"] == 256 and 0 < last["dropped"] < 1
    assert last["expert_load"].sum() == pytest.approx(1)
    assert worker.saved[-1].router_bias.any()


def test_each_step_donates_the_state_before_it(unbroken):
    worker, _ = unbroken
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(worker.states[-2]))


def test_a_resume_on_the_same_mesh_repeats_the_losses_bit_for_bit(unbroken):
    worker, losses = unbroken
    assert RecordingWorker(worker.mesh, range(41, 61), worker.saved[39]).losses() == losses[40:]


def test_a_resume_on_another_ep_size_follows_the_same_losses(unbroken):
    worker, losses = unbroken
    resumed = RecordingWorker(mesh_of(data=2, expert=2), range(41, 44), worker.saved[39])
    assert resumed.losses() == pytest.approx(losses[40:43], rel=1e-4)


def test_a_diverged_step_ends_the_run():
    worker = RecordingWorker(mesh_of(data=1), range(1, 20))
    worker.config = replace(CONFIG, trainer=replace(CONFIG.trainer, optimizer=OptimizerConfig(1e30)))
    with pytest.raises(RunFailed, match=r"diverged at step \d+.*learning_rate"):
        train(worker)
    assert all(np.isfinite(metrics["grad_norm"]) for metrics in worker.metrics[:-1])


def test_validation_scores_every_token_once_with_no_drops_and_changes_no_loss(unbroken, tmp_path):
    (tmp_path / "held-out.txt").write_text(text := "The naïve reader of a manual skips the notes. " * 7)
    data, held_out = replace(CONFIG.trainer.data, cache_dir=str(tmp_path)), EvalConfig((f"{tmp_path}/held-out.txt",), 4)
    worker = RecordingWorker(unbroken[0].mesh, range(1, 11))
    worker.config = replace(CONFIG, trainer=replace(CONFIG.trainer, data=data, eval=held_out))
    assert worker.losses() == unbroken[1][:10]
    assert [step for step, metrics in enumerate(worker.metrics, 1) if "eval_loss" in metrics] == [4, 8, 10]

    ids, state, last = np.array(list(f"{text}\n\n".encode())), worker.saved[-1], worker.metrics[-1]
    inputs = np.pad(ids[:-1], (0, -(len(ids) - 1) % 32)).reshape(-1, 32)
    ample = Transformer(replace(MODEL, capacity_factor=8.0), mesh_of(data=1))
    logits, _ = run_once(ample.logits, state.params, state.router_bias, inputs, np.ones_like(inputs, bool))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.reshape(-1, 256)[: len(ids) - 1], ids[1:])
    assert len(inputs) > 8 and last["dropped"] > 0
    assert last["eval_loss"] == pytest.approx(float(losses.mean()), rel=1e-5)
    assert last["eval_bits_per_byte"] == pytest.approx(last["eval_loss"] / np.log(2))


def test_a_validation_whose_step_is_skipped_comes_with_the_next_step():
    trainer = TrainerConfig(eval=EvalConfig(("a",), 4))
    assert [is_due(trainer, before, step, 99) for before, step in ((2, 3), (3, 6), (6, 7))] == [False, True, False]
