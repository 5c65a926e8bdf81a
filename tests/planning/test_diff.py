import json

from support.harness import LOCAL


def differences(cli, *words, env=None):
    found = json.loads(cli("plan", *words, "--json", env=env))
    return {change["key"]: (change["before"], change["after"]) for change in found["changes"]}


def test_two_configs_differ_by_setting_and_by_single_flag(cli):
    (cli.folder / "a.yaml").write_text("extends: tiny\nenv: {XLA_FLAGS: --kept=1 --changed=1, OLD: x}")
    (cli.folder / "b.yaml").write_text("extends: a.yaml\nenv: {XLA_FLAGS: --changed=2, OLD: null, LANG: null}")
    assert differences(cli, "b.yaml", "run.seed=3", "--diff", "a.yaml") == {
        "run.seed": (0, 3),
        "env.XLA_FLAGS --changed": ("1", "2"),
        "env.OLD": ("x", None),
        "env.LANG": (None, None),
    }
    assert "env.XLA_FLAGS --changed: 1 (a.yaml:2) -> 2 (b.yaml:2)" in cli("plan", "b.yaml", "--diff=a.yaml")
    assert cli("plan", "tiny", "--diff", "tiny") == "No difference from tiny.\n"


def test_the_order_of_mesh_axes_is_a_difference(cli):
    (cli.folder / "a.yaml").write_text("extends: tiny\nmesh: {expert: 4, data: 1}")
    assert differences(cli, "a.yaml", "--diff", "tiny") == {"mesh": ("data=1 expert=4", "expert=4 data=1")}


def test_a_run_directory_is_compared_with_the_shell_that_launched_it(cli):
    same = ["tiny", LOCAL, "run.dir=run", "run.command=true"]
    cli("run", *same, "env.API_KEY=hunter22", env={"NCCL_DEBUG": "INFO", "CUDA_HOME": "/opt/cuda"})
    assert differences(cli, *same, "--diff", "run", env={"MALLOC_CONF": "narenas:4"}) == {
        "allocator.arenas": (2, 4),
        "env.MALLOC_CONF narenas": ("2", "4"),
        "env.NCCL_DEBUG": ("INFO", None),
        "env.API_KEY": ("<secret>", None),
        "env_from_shell": (["API_KEY"], []),
    }
    assert "CUDA_HOME=/opt/cuda  (ranks 0-1)" in cli("plan", *same, "--diff", "run")
