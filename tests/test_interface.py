"""A program written against a release keeps working. The interface may grow, and may lose or change nothing."""

import json
import re

import pytest
from support.harness import ALONE, SMALL_MODEL
from support.interface import assert_has_released_fields, config_defaults, python_interface, released

import grug
from grug.cli.main import main

RELEASED = released()
FLAGS = [(command, flag, value) for command, flags in RELEASED["flags"].items() for flag, value in flags.items()]


def is_compatible(before, now):
    """Whether every call that suited the parameters `before` means the same with those of `now`."""
    if before is None or now is None:
        return before == now

    def positional(parameters):
        return [each for each in parameters if each[1] != "KEYWORD_ONLY"]

    added = [each for each in now if each not in before]
    return (
        all(each in now for each in before)
        and positional(now)[: len(positional(before))] == positional(before)
        and all(default is not None or kind.startswith("VAR_") for _, kind, default in added)
    )


def test_every_released_name_has_its_attributes_and_signatures():
    now = python_interface()
    broken = [
        f"{name} {attribute}"
        for name, attributes in RELEASED["python"].items()
        for attribute, before in attributes.items()
        if attribute not in now.get(name, {}) or not is_compatible(before, now[name][attribute])
    ]
    assert broken == []
    assert set(RELEASED["python"]) <= set(now)


def test_errors_and_units_keep_their_bases():
    assert [error.exit_code for error in (grug.RunFailed, grug.ConfigError, grug.LaunchError)] == [1, 2, 3]
    assert issubclass(grug.Duration, float) and issubclass(grug.ByteSize, int)


def test_every_released_config_key_has_its_default():
    now = config_defaults()
    assert {key: now.get(key, "is gone") for key in RELEASED["config"]} == RELEASED["config"]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_command_shows_its_flags(command, capsys):
    assert main([command, "--help"]) == 0
    shown = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert set(RELEASED["flags"][command]) - {"--config_path"} <= shown


@pytest.mark.parametrize(("command", "flag", "value"), FLAGS)
def test_every_released_flag_is_accepted(command, flag, value, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = [command, flag, value, "absent"] if value else [command, flag, "absent"]
    assert main(words[:-1] if flag == "--config_path" else words) == 2
    # It gets as far as the config or the run directory, which is not there.
    error = capsys.readouterr().err
    assert "absent" in error and "unknown flag" not in error.lower()


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ("plan", ["tiny"]),
        ("plan --fit", ["tiny", "cluster.accelerator=h100", "cluster.devices_per_process=2", "--fit"]),
        ("plan --diff", ["tiny", "run.steps=7", "--diff", "tiny"]),
    ],
)
def test_plans_have_the_released_json_fields(document, words, capsys):
    main(["plan", *words, "--json"])
    assert_has_released_fields(document, json.loads(capsys.readouterr().out))


def test_a_run_has_the_released_json_fields(cli):
    cli.run(*ALONE, *SMALL_MODEL, "run.steps=4", "checkpoint.every_steps=2")
    assert_has_released_fields("status", cli.json("status", cli.run_dir))
    assert_has_released_fields("report", cli.json("report", cli.run_dir))
    assert_has_released_fields("doctor", cli.json("doctor", "tiny", *ALONE, f"run.dir={cli.run_dir}"))
    cli.run(*ALONE, "faults.max_restarts=0", "--", "false", code=1)
    assert_has_released_fields("report of a failure", cli.json("report", cli.run_dir))
