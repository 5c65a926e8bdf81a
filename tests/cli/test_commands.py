"""The parser and `--help` both follow each command's declaration."""

import pkgutil

import pytest

from grug.cli.arguments import parse
from grug.cli.commands import COMMANDS
from grug.cli.main import main


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_every_command_has_a_handler_and_explains_its_flags(command, capsys):
    assert callable(pkgutil.resolve_name(command.handler))
    assert main([command.name, "--help"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert shown.startswith(f"usage: grug {command.name} ")
    for flag in command.flags:
        assert f"[{flag.usage}]" in shown and f"{flag.usage} {flag.help}" in shown


def test_help_lists_only_the_settings_that_a_command_can_override(capsys):
    def help_of(name):
        main([name, "--help"])
        return capsys.readouterr().out

    assert "run.steps=100" in help_of("resume")
    assert "checkpoint.keep_last" in help_of("set") and "run.steps" not in help_of("set")


def test_a_flags_value_is_converted_and_the_last_one_counts():
    arguments = parse(COMMANDS["logs"], ["--rank=1", "here", "--follow", "--rank", "2"])
    assert (arguments.positionals, arguments.flags) == (["here"], {"--rank": 2, "--follow": True})


@pytest.mark.parametrize(
    ("argv", "problem"),
    [
        ("status", "give one run directory"),
        ("resume a b", "give one run directory"),
        ("report --json", "give a run directory"),
        ("set a", "give one run directory, and what to change"),
        ("set a checkpoint.keep_last=3 -- true", "give one run directory, and what to change"),
        ("stop a --force=yes", "unknown flag --force=yes"),
        ("logs a --rank --follow", "--rank: '--follow' is not a value"),
        ("logs a --rank one", "--rank: 'one' is not a whole number"),
        ("report a --failure-every 0", "--failure-every: '0' must be above 0"),
    ],
)
def test_bad_usage_is_refused_with_the_usage_line(argv, problem, capsys):
    assert main(argv.split()) == 2
    assert capsys.readouterr().err.startswith(f"{problem}\nusage: grug {argv.split()[0]} RUN_DIR")
