"""A short version of scripts/stress-checkpoints."""

import sys

from support.harness import ROOT


def test_a_run_killed_in_and_between_saves_resumes_exactly(cli):
    cli.program = [sys.executable, str(ROOT / "scripts/stress-checkpoints")]
    output = cli("--kills=4", "--seed=0", env={"TMPDIR": str(cli.folder)})
    assert "4 kills, 2 proven inside saves" in output
