"""The verdict on real commands. tests/controller/test_exits.py has the forms of their output."""

import sys
from pathlib import Path

import pytest
from support.harness import ALONE, program

ENDINGS = Path(__file__).with_name("programs") / "endings.py"


def test_an_error_after_an_allocators_warning_is_restarted(cli):
    cli.run(*ALONE, *program(ENDINGS, "reset_after_a_warning"))
    [failure] = cli.report()["failures"]
    assert (failure["kind"], cli.status()["attempts"]) == ("error", 2)
    assert failure["message"].endswith("ConnectionResetError: [Errno 104] Connection reset by peer")


@pytest.mark.parametrize(
    ("ending", "kind"), [("out_of_memory_then_chatter", "oom"), ("out_of_memory_outlived", "error")]
)
def test_the_exception_that_ended_a_python_counts_wherever_it_is_in_the_output(cli, ending, kind):
    wrapper = ["sh", "-c", '"$@" || { echo training failed; exit 1; }', "sh"]
    cli.run(*ALONE, "faults.max_restarts=0", "--", *wrapper, sys.executable, ENDINGS, ending, code=1)
    assert cli.status()["failure"]["kind"] == kind
