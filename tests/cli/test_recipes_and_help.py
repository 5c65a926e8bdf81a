import json
import sys
from dataclasses import dataclass, field

import pytest
from support.harness import LOCAL, ROOT

import grug
from grug.cli.main import main


@dataclass(frozen=True)
class Loader:
    """Feeds the model."""

    held_out: float = 0.05
    """Keeps 5% aside, %(default)s or {so}."""
    shards: int = 1
    threads: int = 1


@dataclass(frozen=True)
class MyConfig(grug.LaunchConfig):
    loader: Loader = field(default_factory=lambda: Loader(threads=4))
    dry_run: bool = False


RECIPE = MyConfig(run=grug.RunConfig(steps=7, seed=1), loader=Loader(shards=2, threads=4))


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Runs `grug.main` as a script would, and returns its stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def script(*words, config=RECIPE, code=0):
        monkeypatch.setattr(sys, "argv", ["recipe.py", *words])
        with pytest.raises(SystemExit) as caught:
            grug.main(config)
        assert caught.value.code == code
        return capsys.readouterr()

    return script


def test_a_file_the_shell_and_overrides_go_over_a_recipe(script, tmp_path, monkeypatch):
    (tmp_path / "more.yaml").write_text("run.seed: 2\nloader: {held_out: 0.5}")
    monkeypatch.setenv("MALLOC_CONF", "narenas:5")
    document = json.loads(script("plan", "more.yaml", "--dry-run", "yes", "--json").out)
    assert document["config"]["loader"] == {"held_out": 0.5, "shards": 2, "threads": 4}
    keys = ("loader.threads", "run.steps", "run.seed", "allocator.arenas", "dry_run")
    origins = ["default", "config object", "more.yaml:1", "shell", "command line"]
    assert [document["origins"][key] for key in keys] == origins


def test_a_recipe_with_a_mistake_exits_2_and_creates_nothing(script, tmp_path):
    assert "Did you mean loader.shards?" in script("run", "loader.shard=3", code=2).err
    assert "Did you mean --loader.shards?" in script("run", "--shards=3", code=2).err
    assert "Call the recipe" in script("run", config=lambda: RECIPE, code=2).err
    assert "usage: python recipe.py COMMAND" in script(code=2).err
    assert not list(tmp_path.iterdir())


def test_a_recipes_help_has_its_own_keys_values_and_docstrings(script):
    out = script("run", "--help").out
    assert out.startswith("usage: python recipe.py run [CONFIG]")
    assert "loader: Feeds the model." in out and "Keeps 5% aside, %(default)s or {so}." in out
    assert "loader.shards=2  (whole number)  from config object" in out


def test_help_gives_true_defaults_when_the_config_is_refused(script):
    out, err = script("plan", "loader.shard=3", "-h")
    assert "Did you mean loader.shards?" in err
    assert "loader.shards=1 " in out and "loader.threads=4 " in out


def test_help_shows_defaults_or_the_named_configs_values(capsys):
    assert main(["plan", "--help"]) == 0
    out = capsys.readouterr().out
    assert f"run.steps={grug.RunConfig().steps} " in out and "Train until this step." in out
    assert "checkpoint.staging_per_process=16GiB " in out
    assert main(["plan", "tiny", "--json", "env.HF_TOKEN=abc123", "--help"]) == 0
    out = capsys.readouterr().out
    assert "run.name=tiny  (text)  from tiny.yaml:" in out and "abc123" not in out
    assert main(["status", "--help"]) == 0
    assert "run.steps" not in capsys.readouterr().out


@pytest.mark.slow
def test_the_example_trainer_learns_the_slope_in_its_own_section(cli):
    cli.program = [sys.executable, str(ROOT / "launch/custom_trainer.py")]
    cli("run", LOCAL, f"run.dir={cli.run_dir}", "fit.slope=-2")
    report = cli.report()
    assert report["state"] == "finished" and cli.saved_steps()[-1] == 40
    assert report["steps"][-1]["slope"] == pytest.approx(-2, abs=0.05)
