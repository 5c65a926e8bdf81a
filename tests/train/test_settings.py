import pytest

from grug.config.loading import load
from grug.config.resolved import Resolved
from grug.config.sections.data import DataConfig, SourceConfig
from grug.config.sections.trainer import ModelConfig, OptimizerConfig, TrainerConfig
from grug.errors import ConfigError

MESH = {"data": 1, "expert": 4}


def test_the_defaults_have_no_problems():
    assert TrainerConfig().problems(MESH) == []


@pytest.mark.parametrize(
    ("trainer", "mesh", "key", "advice"),
    [
        (TrainerConfig(data=DataConfig(batch=12)), {"data": 4, "expert": 3}, "mesh.expert", "use 1, 2 or 4."),
        (TrainerConfig(), {**MESH, "tensor": 1}, "mesh.tensor", "Remove it"),
        (TrainerConfig(ModelConfig(kv_heads=3)), MESH, "trainer.model.kv_heads", "Use 1, 2 or 4."),
        (TrainerConfig(ModelConfig(head_dim=7)), MESH, "trainer.model.head_dim", "such as 8"),
        (TrainerConfig(ModelConfig(top_k=9)), MESH, "trainer.model.top_k", "at most 8"),
        (TrainerConfig(ModelConfig(vocab=100)), MESH, "trainer.model.vocab", "at least 256"),
        (TrainerConfig(optimizer=OptimizerConfig(beta2=1)), MESH, "trainer.optimizer.beta2", "below 1"),
        (
            TrainerConfig(optimizer=OptimizerConfig(decay_until_step=10)),
            MESH,
            "trainer.optimizer.decay_until_step",
            "after trainer.optimizer.warmup_steps=10",
        ),
    ],
)
def test_a_problem_names_its_key_and_values_that_work(trainer, mesh, key, advice):
    [(found, message)] = trainer.problems(mesh)
    assert found == key and advice in message


SOURCE = "trainer.data.sources.web"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trainer.data.microbatches=17"], "more than trainer.data.batch=16"),
        (["trainer.data.end_token=256"], "below trainer.model.vocab=256"),
        (["trainer.data.cache_dir=http://host/cache"], "a local path, s3:// or gs://"),
        (["trainer.eval.every_steps=5"], "Set trainer.eval.paths"),
        ([f"{SOURCE}.weight=2"], f"Set {SOURCE}.paths"),
        ([f"{SOURCE}.paths=a", "trainer.data.paths=b"], "both set"),
        ([f"{SOURCE}.paths=a", f"{SOURCE}.weight_from_step.9=0"], "is 0 at step 9"),
        ([f"{SOURCE}.paths=a", f"{SOURCE}.weight_from_step.0=1"], "The first is 1"),
        ([f"{SOURCE}.paths=a", f"{SOURCE}.weight_from_step.5=-1"], "at least 0"),
        (["trainer.optimizer.decay_from_step=50"], "has no end"),
        (["trainer.optimizer={decay_from_step: 5, decay_until_step: 9}"], "is in the warm-up"),
        (["trainer.optimizer={decay_from_step: 50, decay_until_step: 50}"], "after trainer.optimizer.decay_from_step"),
    ],
)
def test_data_and_schedules_that_cannot_work_are_refused_with_their_origin(words, message):
    with pytest.raises(ConfigError, match=f"command line: .*{message}"):
        load("tiny", words, shell={})


def test_a_stored_mixture_takes_a_later_weight_as_an_override():
    stored = load("tiny", [f"{SOURCE}={{paths: [a], weight_from_step: {{100: 2}}}}"], shell={}).to_json()
    resumed = load(Resolved.from_json(stored), [f"{SOURCE}.weight_from_step.20=0.5"], shell={})
    assert resumed.config.trainer.data.sources == {"web": SourceConfig(("a",), 1, {20: 0.5, 100: 2})}
    assert resumed.config.trainer.data.stages() == {1: {"web": 1}, 20: {"web": 0.5}, 100: {"web": 2}}
