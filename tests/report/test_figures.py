import math

import pytest
from support.large_run import BLOCKED_SECONDS, write_large_run

from grug.cli.main import main
from grug.report.cadence import suggest_cadence
from grug.report.export.__main__ import scalars
from grug.report.history import Attempt, History
from grug.report.summary import read_report
from grug.rundir.directory import RunDirectory
from grug.storage import open_store


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_large_run(tmp_path_factory.mktemp("large"))


@pytest.mark.slow
def test_the_wall_time_is_shared_out_whole(large):
    spent = read_report(large)["wall_seconds"]
    events = list(large.events(2))
    assert sum(spent.values()) == pytest.approx(events[-1]["time"] - large.attempt(1)["started"])
    assert spent["redone"] == pytest.approx(100 * 17.1, rel=0.01)
    assert spent["saving"] == 15 * BLOCKED_SECONDS
    assert spent["starting"] == pytest.approx(2 * 417, abs=1)


def test_an_attempt_whose_record_is_unreadable_keeps_its_steps(tmp_path):
    directory = RunDirectory(open_store(str(tmp_path)))
    attempt = directory.begin_attempt(directory.establish("run"), 1)
    directory.write_events(attempt, 1, [{"event": "step", "time": 5.0, "step": 1, "seconds": 1.0, "metrics": {}}])
    (tmp_path / "attempts/0001/attempt.json").write_text('{"run": ')
    assert [step["step"] for step in read_report(directory)["steps"]] == [1]


@pytest.mark.slow
def test_the_suggested_cadence_follows_the_stated_failure_rate(large, capsys):
    assert main(["report", large.url, "--failure-every", "6h"]) == 0
    assert "With a failure every 6h, checkpoint.every_time=7m " in capsys.readouterr().out
    advice = read_report(large)["suggested_cadence"]
    assert advice["every_seconds"] == pytest.approx(math.sqrt(2 * BLOCKED_SECONDS * 86400), abs=60)
    assert advice["lost_share"] < advice["present_lost_share"]
    assert main(["report", large.url, "--failure-every", "6"]) == 2
    assert "Give a unit" in capsys.readouterr().err


def test_a_saves_cost_counts_slowed_steps_and_no_cadence_is_shorter_than_its_writing():
    steps = [{"step": n, "seconds": 3.0 if n in (11, 12) else 1.0} for n in range(1, 30)]
    save = {"step": 10, "blocked_seconds": 2.5, "queued_seconds": 2.0, "total_seconds": 8.0, "time": 0}
    advice = suggest_cadence(History([Attempt(1, 0, 0, steps, [save])]), failure_every=1)
    assert (advice["save_cost_seconds"], advice["every_seconds"]) == (0.5 + 4, 6)


def test_metrics_with_the_names_of_a_steps_own_fields_are_kept_and_overwrite_nothing(tmp_path):
    directory = RunDirectory(open_store(str(tmp_path)))
    own = {"step": 1, "time": 5.0, "seconds": 1.0, "gap_seconds": 0.5}
    metrics = {"step": 10, "time": 20, "seconds": 30, "gap_seconds": 40, "metric_step": 50, "event": 60, "metrics": 70}
    attempt = directory.begin_attempt(directory.establish("run"), 1)
    directory.write_events(attempt, 1, [{"event": "step", **own, "metrics": metrics}])
    kept = {"metric_metric_step": 10, "metric_time": 20, "metric_seconds": 30, "metric_gap_seconds": 40}
    assert read_report(directory)["steps"] == [
        {**own, **kept, "metric_step": 50, "event": 60, "metrics": 70, "loss": None, "dropped": None}
    ]


def test_an_exported_metric_overwrites_no_other():
    metrics = {"step_seconds": 9, "load": [1, 2], "load_min": 7, "step": 3}
    assert scalars({"event": "step", "seconds": 0.5, "metrics": metrics}) == {
        "train/step_seconds": 0.5,
        "train/metric_step_seconds": 9,
        "train/load_min": 1,
        "train/load_max": 2,
        "train/metric_load_min": 7,
        "train/step": 3,
    }
