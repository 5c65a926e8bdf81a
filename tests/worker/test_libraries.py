"""The examples of the manual's page on libraries, run as they stand there."""

import re
from pathlib import Path

import pytest
from support.harness import LOCAL, ROOT, program

KILLED_ONCE = Path(__file__).with_name("programs") / "killed_once.py"
SETTINGS = [LOCAL, "run.steps=12", "checkpoint.every_steps=5", "env.XLA_FLAGS=--xla_backend_optimization_level=0"]


@pytest.mark.parametrize("library", ["Flax NNX", "Equinox", "Grain"])
def test_a_killed_example_resumes_with_the_losses_of_an_unbroken_run(cli, library):
    if library == "Flax NNX":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    page = (ROOT / "docs/guides/libraries.md").read_text()
    script = cli.folder / "train.py"
    script.write_text(re.search(rf"## {library}\n.*?```python\n(.*?)```", page, re.DOTALL)[1])
    cli.run(*SETTINGS, *program(script))
    unbroken = cli.losses()
    assert unbroken[-1][1] < unbroken[0][1]

    cli.run_dir += "-killed"
    output = cli.run(*SETTINGS, *program(KILLED_ONCE, script, 7))

    assert (cli.status()["attempts"], cli.status()["resumed_from"]) == (2, 5)
    assert cli.losses() == unbroken
    assert "warning" not in output, output
