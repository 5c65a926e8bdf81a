"""The product as a new user gets it."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from support.harness import ROOT

import grug


def test_the_wheel_trains_tiny_in_a_folder_with_its_own_configs_and_launch_script(cli, tmp_path_factory):
    built = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", built], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", built / "venv"], check=True)
    install = ["install", "--quiet", "--offline", "--no-deps", "--python", built / "venv", *built.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "uv", "pip", *install], check=True)
    # The dependencies are borrowed. A folder named in a .pth file does not bring its own .pth files, so the
    # checkout stays out of reach.
    [packages] = built.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (cli.folder / "configs").mkdir()
    (cli.folder / "configs/tiny.yaml").write_text("this: is not grug's")
    for name in ("launch.py", "jax.py"):
        shutil.copy(ROOT / "tests/programs/not_for_import.py", cli.folder / name)
    cli.program = [str(built / "venv/bin/grug")]

    output = cli("run", "tiny", "run.steps=100", env={"MALLOC_CONF": "dirty_decay_ms:5000"})

    report = cli.json("report", "runs/tiny")
    assert report["state"] == "finished"
    assert [step["step"] for step in report["steps"]] == list(range(1, report["total_steps"] + 1))
    assert report["steps"][-1]["loss"] < report["steps"][0]["loss"] - 2
    assert all(0 <= step["dropped"] <= 1 for step in report["steps"])
    assert [(each["allocator"]["dirty_decay_ms"], each["allocator"]["arenas"]) for each in report["workers"]] == [
        (5000, 2)
    ] * 2
    assert report["checkpoints"][-1]["step"] == report["saves"][-1]["step"] == report["total_steps"]
    assert "tokens/s" in output and "\x1b" not in output
    environment = Path(cli.folder, "runs/tiny/attempts/0001/environment.json").read_text()
    assert str(packages / "grug") in environment


def test_every_public_name_imports_and_is_no_submodule():
    submodules = {path.stem for path in Path(grug.__file__).parent.iterdir()}
    for name in grug.__all__:
        assert getattr(grug, name).__name__ == name
        assert name not in submodules
