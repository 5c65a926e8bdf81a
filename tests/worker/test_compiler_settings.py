"""Ranks whose environments differ compile one program all the same."""

from pathlib import Path

import pytest
from support.harness import LOCAL, loop

from grug.config.env.compilation import differences

SCENARIOS = Path(__file__).parent / "programs/compiler_settings.py"


@pytest.mark.both_ends
def test_every_rank_takes_rank_0s_settings_and_keeps_its_own_paths(cli):
    flags = "--xla_cpu_enable_fast_math={grug.rank} --xla_gpu_cuda_data_dir=/cuda{grug.rank}"
    settings = [f"env.XLA_FLAGS={flags}", "env.JAX_ENABLE_X64={grug.rank}"]

    output = cli.run(LOCAL, "run.steps=2", *settings, *loop(SCENARIOS, "SaysItsSettings"))

    assert output.count("differs from rank 0 in JAX_ENABLE_X64, XLA_FLAGS --xla_cpu_enable_fast_math, and") == 1
    log = cli("logs", cli.run_dir, "--rank", "1")
    [said] = [line.split() for line in log.splitlines() if line.startswith("rank 1 has")]
    assert {"float32", "--xla_cpu_enable_fast_math=0", "--xla_gpu_cuda_data_dir=/cuda1"} <= set(said)
    assert "--xla_cpu_enable_fast_math=1" not in said and "compiling as rank 0 does" in log


def test_a_node_with_another_jax_is_refused(cli):
    output = cli.run(LOCAL, *loop(SCENARIOS, "AnotherJax"), code=3)
    assert "this node has jax 0.1.2" in output and "Install the same JAX on every node" in output


@pytest.mark.parametrize(
    ("name", "one", "other", "expected"),
    [
        ("XLA_FLAGS", "--xla_a --xla_b=1", "--xla_b=1 --xla_a", []),
        ("XLA_FLAGS", "--xla_dump_to=/a", "--xla_dump_hlo_as_text", []),
        ("XLA_FLAGS", None, "--xla_a=1", ["XLA_FLAGS --xla_a"]),
        ("LIBTPU_INIT_ARGS", "--xla_a 1 --port=1", "--xla_a=2 --port=2", ["LIBTPU_INIT_ARGS --xla_a"]),
        ("JAX_LOG_COMPILES", "1", None, []),
    ],
)
def test_only_what_changes_the_program_counts_as_a_difference(name, one, other, expected):
    assert differences({name: one}, {name: other}) == expected
