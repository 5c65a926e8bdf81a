import pytest

from grug.config.loading import load
from grug.config.sizes import resized
from grug.fit.estimate import estimate
from grug.fit.verdict import check_fit
from grug.planning.plan import plan
from grug.planning.sizes import usable_sizes

GiB = 2**30


@pytest.fixture(scope="module")
def hero():
    return plan(load("hero"))


@pytest.fixture(scope="module")
def hero_tpu():
    return plan(load("hero-tpu"))


def test_the_hero_is_535b_parameters_on_704_gpus(hero):
    assert round(hero.model["parameters"] / 1e9, 1) == 535.3
    assert hero.resolved.mesh == {"data": 11, "expert": 64}
    assert len(hero.workers) == 704
    assert [worker.env["CUDA_VISIBLE_DEVICES"] for worker in hero.workers[-5:]] == ["3", "0", "1", "2", "3"]


def test_the_hero_has_its_batch_cadence_and_offload(hero):
    config = hero.resolved.config
    assert (config.trainer.data.batch, config.trainer.data.sequence) == (11_264, 4_096)
    assert vars(config.checkpoint) == {
        "every_steps": None,
        "every_time": 3600,
        "at_end": True,
        "keep_last": 1,
        "keep_every_steps": 6000,
        "staging_per_process": 16 * GiB,
    }
    assert config.offload.optimizer and config.offload.master_weights and config.offload.activations
    assert config.run.gc_every_steps == 100


def test_every_worker_of_the_hero_gets_its_environment(hero):
    variables = {
        "JAX_ENABLE_PGLE": "false",
        "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "192",
        "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.75",
    }
    flags = {
        "--xla_gpu_enable_latency_hiding_scheduler=true",
        "--xla_gpu_memory_limit_slop_factor=85",
        "--xla_gpu_enable_command_buffer=",
        "--xla_gpu_nccl_termination_timeout_seconds=600",
        "--xla_gpu_experimental_parallel_collective_overlap_limit=1",
    }
    for worker in hero.workers:
        assert variables.items() <= worker.env.items()
        assert flags <= set(worker.env["XLA_FLAGS"].split())


def test_the_hero_fits_its_hosts_and_their_pinned_memory(hero):
    assert hero.host_memory.peak < hero.host_memory.limit == 890 * 10**9
    assert hero.host_memory.per_process["offloaded_state"] < 192 * 10**9


def test_the_tpu_counterpart_trains_the_same_model_with_an_expert_group_in_each_slice(hero, hero_tpu):
    config = hero_tpu.resolved.config
    assert (config.trainer, config.checkpoint) == (hero.resolved.config.trainer, hero.resolved.config.checkpoint)
    assert hero_tpu.resolved.mesh["data"] == config.cluster.slices > 1
    assert "--xla_tpu_scoped_vmem_limit_kib=50000" in hero_tpu.workers[0].env["LIBTPU_INIT_ARGS"].split()


def test_both_plan_without_warnings_and_leave_room(hero, hero_tpu):
    for planned in (hero, hero_tpu):
        resolved = planned.resolved
        assert not resolved.warnings
        assert planned.host_memory.problem is None
        needed = sum(item.bytes for item in estimate(resolved.config, resolved.mesh))
        assert needed < 0.8 * resolved.config.cluster.profile.device_memory


def test_both_recover_from_memory_and_hold_each_replicated_weight_only_once(hero, hero_tpu):
    for planned in (hero, hero_tpu):
        config = planned.resolved.config
        assert config.recovery.standby and config.recovery.snapshot_every_steps == 10
        share = 12 * planned.model["parameters"] / config.cluster.world_size
        assert planned.host_memory.per_process["snapshots"] == pytest.approx(5 * share, rel=0.05)


def test_the_hero_has_two_spares_and_can_lose_one_of_its_groups(hero):
    assert (hero.spare_nodes, usable_sizes(hero.resolved)) == (2, [176, 160])
    smaller = hero.sizes[-1]
    assert (smaller.resolved.mesh, smaller.padded_rows) == ({"data": 10, "expert": 64}, 18 * 640 - 11_264)
    assert hero.host_memory.peak < smaller.host_memory.peak < smaller.host_memory.limit
    assert smaller.host_memory.per_process["offloaded_state"] < 192 * 10**9
    fit = check_fit(hero, 160)
    assert check_fit(hero).device_bytes < fit.device_bytes < 0.8 * fit.device_limit_bytes


@pytest.mark.slow
@pytest.mark.usefixtures("absent_cudnn")
def test_the_heros_step_lowers_for_ten_groups_with_the_same_state_on_each_device(hero):
    from jax.sharding import AbstractMesh

    from grug.train.step import Training

    full, smaller = (
        Training(size.resolved.config, AbstractMesh(tuple(size.resolved.mesh.values()), tuple(size.resolved.mesh)))
        for size in hero.sizes
    )
    state, batch = smaller.abstract_inputs()
    for name, before in full.abstract_inputs()[0].params.items():
        now = state.params[name]
        assert now.sharding.shard_shape(now.shape) == before.sharding.shard_shape(before.shape), name
    text = smaller.step.trace(state, batch).lower(lowering_platforms=("cuda",)).as_text()
    assert any("pinned_host" in line and "18x4096x6144xbf16" in line for line in text.splitlines())


def test_the_tpu_counterpart_has_no_spare_and_would_not_fit_on_seven_slices(hero_tpu):
    assert (hero_tpu.spare_nodes, usable_sizes(hero_tpu.resolved)) == (0, [256])
    seven = resized(hero_tpu.resolved, 224)
    assert sum(item.bytes for item in estimate(seven.config, seven.mesh)) > seven.config.cluster.profile.device_memory


@pytest.mark.parametrize("nodes", [16, 128])
def test_a_smaller_hero_is_not_warned_of_the_presets_min_nodes(nodes):
    resolved = load("hero", [f"cluster.nodes={nodes}"])
    assert (resolved.warnings, usable_sizes(resolved)) == ((), [nodes])
