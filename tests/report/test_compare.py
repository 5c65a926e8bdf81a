"""`grug compare`, as text and as JSON."""

import json
import math
import random
import re
import shutil
import tarfile

import pytest
from support.harness import ALONE, LOCAL, ROOT, SMALL_MODEL, eventually
from support.interface import json_fields
from support.made_up_run import MadeUpRun, falling_loss
from support.s3 import s3, s3_server  # noqa: F401

from grug.cli.main import main
from grug.rundir.lines import Rollback

RATE = "trainer.optimizer.learning_rate"


@pytest.fixture
def text(capsys):
    def compare(*runs, code=0):
        assert main(["compare", *(getattr(run, "url", str(run)) for run in runs)]) == code
        return "".join(capsys.readouterr())

    return compare


@pytest.fixture
def data(text):
    """The comparison of two runs, read as strict JSON."""
    return lambda *runs: json.loads(text(*runs, "--json"), parse_constant=pytest.fail)["comparisons"][0]


@pytest.fixture
def hero(tmp_path):
    return MadeUpRun(tmp_path / "hero").launch().train(400)


@pytest.fixture
def fork(tmp_path, hero):
    return lambda name="trial", at=100, parent=hero: MadeUpRun(tmp_path / name, parent=parent, at=at)


@pytest.fixture
def pair(tmp_path):
    return MadeUpRun(tmp_path / "a"), MadeUpRun(tmp_path / "b")


def loss_plus(gap):
    return lambda step: {"loss": falling_loss(step)["loss"] + gap(step)}


def differing(found, *fields):
    return [tuple(row[name] for name in ("key", "before", "after", *fields)) for row in found["differences"]]


def by_name(found):
    return {metric["name"]: metric for metric in found["metrics"]}


def test_a_fork_with_one_change_shows_that_change_and_its_effect(hero, fork, text):
    trial = fork().launch(f"{RATE}=0.001", "run.steps=300")
    trial.train(
        300,
        loss_plus(lambda step: -0.03 * (step > 101) - 0.02 * (step == 105)),
        seconds=lambda step: 1.05,
        mib=lambda *_: 1100,
    )
    assert text(hero, trial).splitlines() == [
        "trial: the loss parts from hero's at step 102, and ends 0.03 lower (-1%)",
        "loss: 2.97785 -> 2.94785 over the last 50 steps, lower at 50 of them and higher at 0",
        "step time: 5% longer (+5.0% to +5.0% along the way): median 1 s -> 1.05 s, mean 1 s -> 1.05 s",
        "host memory: highest rank 1000.0 MiB -> 1.1 GiB (+10.0%), median rank 1000.0 MiB -> 1.1 GiB",
        "trial is a fork of hero at step 100",
        "compared on 200 steps, from 101 to 300",
        "",
        "differences, hero -> trial:",
        f"  {RATE}: 0.005 (tiny.yaml:25) -> 0.001 (command line)",
        "",
        "metric  parts at  hero at the end  trial at the end  gap    largest gap",
        "loss    step 102  2.97785          2.94785           -0.03  -0.05 at step 105",
    ]


def test_the_manual_names_every_field_of_the_json(hero, fork, text):
    trial = fork().launch().train(150).launch("run.seed=1").train(200, loss_plus(lambda step: 1), hosts="other")
    fields = json_fields(json.loads(text(hero, trial, "--json")))
    manual = (ROOT / "docs/guides/comparing.md").read_text().partition("## JSON")[2]
    assert {field.rpartition(".")[2] for field in fields} - set(re.findall(r"`(\w+)`", manual)) == set()


def test_relations_are_found_in_either_order_and_after_a_move(tmp_path, hero, fork, data, text):
    one, two = fork("one").launch().train(200), fork("two", at=150).launch().train(200)
    grandchild = fork("grandchild", 160, one).launch().train(200)
    stranger = MadeUpRun(tmp_path / "stranger").launch().train(200)
    pairs = {"fork": (hero, one), "parent": (one, hero), "sibling": (one, two), "relative": (two, grandchild)}
    for relation, runs in pairs.items():
        found = data(*runs)
        assert (found["relation"], found["differences"]) == (relation, [])
    assert data(hero, grandchild)["relation"] == "relative"
    assert "forked from different checkpoints" in text(one, two)
    # Between unrelated runs, where each began is a difference like any other.
    found = data(stranger, one)
    assert found["relation"] == "unrelated"
    assert differing(found) == [("run.init_from", None, hero.url), ("run.init_step", 0, 100)]
    moved = shutil.move(hero.url, tmp_path / "moved")
    assert data(moved, one)["relation"] == "fork"
    assert "are copies of one run" in text(moved, shutil.copytree(moved, tmp_path / "copy"))


def test_several_runs_each_get_a_first_line_and_their_own_steps(hero, fork, text):
    same, rounded = fork("same").launch().train(200), fork("rounded", at=300).launch()
    rounded.train(450, loss_plus(lambda step: 2e-7 * (step > 310)))
    assert text(hero, same, rounded, fork("new")).splitlines()[:3] == [
        "same: the loss equals hero's exactly, on 100 steps",
        "rounded: the loss equals hero's up to rounding, on 100 steps: the largest gap is 2e-07",
        "new: no step in common with hero",
    ]


def test_a_gap_that_grows_from_rounding_has_two_first_steps(hero, fork, data, text):
    trial = fork().launch().train(200, loss_plus(lambda step: 0 if step < 110 else 1e-6 if step < 150 else 1e-3))
    loss = by_name(data(hero, trial))["loss"]
    assert (loss["first_differing_step"], loss["parting_step"]) == (110, 150)
    assert loss["mean_gap"] == pytest.approx((40e-6 + 51e-3) / 100) and loss["end"]["gap"] == pytest.approx(1e-3)
    assert "first differs at step 110, by no more than rounding" in text(hero, trial)


def test_a_gap_that_keeps_changing_its_sign_is_not_called_a_gain(hero, fork, text):
    trial = fork().launch().train(200, loss_plus(lambda step: -0.01 if step % 3 else 0.01))
    said = text(hero, trial)
    assert "at step 101, and ends on both sides of it, 0.0036 lower on average" in said
    assert "no difference in config, code or environment, so look at what is not recorded" in said


def test_runs_without_common_steps_say_why_and_still_show_their_differences(hero, fork, data, text):
    ahead = fork("ahead", at=400).launch("run.seed=1").train(500)
    assert "hero (finished) has steps 1 to 400, and ahead (finished) has steps 401 to 500. Resume hero" in text(
        hero, ahead
    )
    found = data(hero, ahead)
    assert (found["steps"], found["metrics"], found["step_time"], found["memory"]) == (None, [], None, None)
    assert differing(found) == [("run.seed", 0, 1)]
    waiting = fork("waiting").launch("env.NCCL_DEBUG=INFO", "allocator.arenas=4")
    assert differing(data(hero, waiting)) == [("allocator.arenas", 2, 4), ("env.NCCL_DEBUG", None, "INFO")]
    said = text(hero, fork("new"))
    assert "has no steps" in said and "the configs were not compared" in said


def test_redone_steps_count_once_and_a_parent_that_went_back_is_pointed_out(hero, fork, data):
    trial = fork().launch().train(180, loss_plus(lambda step: step > 150)).train(200, first=151)
    found = data(hero, trial)
    assert (by_name(found)["loss"]["first_differing_step"], found["warnings"]) == (None, [])
    assert found["step_time"]["compared"] == 98 and found["step_time"]["mean_seconds"] == {"before": 1, "after": 1}
    hero.train(300, first=51)
    assert [warning["kind"] for warning in data(hero, trial)["warnings"]] == ["other_state"]


def test_steps_that_one_run_left_out_are_named(hero, fork, data, text):
    trial = fork().launch()
    trial.directory.write_rollback(1, Rollback(100, 0, [(101, 103)], 0, trial.now))
    for step in (50, 120, 900):
        trial.directory.write_skip(step)
    found = data(hero, trial.train(200))
    assert found["steps"] == {"first": 104, "last": 200, "count": 96}
    assert found["skipped_steps"] == {"before": [], "after": [101, 102, 103, 120]}
    assert "only trial left out steps 101-103, 120" in text(hero, trial)


def test_metrics_may_be_sparse_vectors_missing_or_not_finite(pair, data, text):
    def metrics(step, own):
        shared = {"loss": 1.0, "load": [0.5, 0.5], "grid": [[1, 2], [3, 4]], "none": [], "time": 7, "flag": True}
        return shared | {"grows": [0] * (1 + (step > 20)), "never": math.nan} | own

    def before(step):
        return metrics(step, {"norm": 1.0, "old": 1, "experts": [1, 2]} | ({"eval": 3} if step % 10 == 0 else {}))

    def after(step):
        own = {"norm": math.inf if step == 7 else 1.0, "new": 1, "experts": [1, 2, 3], "load": [0.5, 0.5 - (step == 9)]}
        own |= {"loss": math.nan, "grid": [[1, 2], [3, math.nan]]} if step > 35 else {}
        return metrics(step, own | ({"eval": 2.5} if step % 4 == 0 else {}))

    runs = pair[0].launch().train(40, before), pair[1].launch().train(40, after)
    found = by_name(data(*runs))
    partings = {name: metric["parting_step"] for name, metric in found.items() if metric["parting_step"]}
    assert partings == {"loss": 36, "grid": 36, "norm": 7, "load": 9, "eval": 20}
    assert found["loss"]["not_finite"] == {"before": 0, "after": 5} and found["loss"]["mean_gap"] == 0
    assert (found["eval"]["reported"], found["eval"]["compared"]) == ({"before": 4, "after": 10}, 2)
    assert found["load"]["largest_gap"] == {"step": 9, "gap": 1} and "dropped" not in found
    lines = text(*runs).splitlines()
    assert lines[0] == "b: the loss parts from a's at step 36. It is not finite at 5 steps of b"
    assert {"only in a: old", "only in b: new", "never at the same step with the same shape: experts"} <= set(lines)
    assert "equal: flag, grows, metric_time, never, none" in lines


def test_a_loss_that_is_reported_less_often_has_not_parted(pair, text):
    runs = [
        run.launch().train(40, lambda step, every=every: {} if step % every else falling_loss(step))
        for run, every in zip(pair, (2, 4), strict=True)
    ]
    assert text(*runs).startswith("b: the loss equals a's exactly, on 10 steps")


@pytest.mark.parametrize(("slower", "verdict"), [(0, "no clear change"), (0.02, r"(1\.\d|2(\.\d)?)% longer")])
def test_step_time_is_judged_through_noise_and_saves(pair, text, slower, verdict):
    chance = random.Random(1)
    for run, scale in zip(pair, (1, 1 + slower), strict=True):
        run.launch().train(200, seconds=lambda step, scale=scale: scale * chance.gauss(17, 0.2) + 30 * (step % 50 == 0))
    assert re.search(f"step time: {verdict}", text(*pair))


def test_a_slow_spell_or_a_few_steps_make_no_verdict_on_step_time(hero, fork, text):
    spell = fork("spell").launch().train(300, seconds=lambda step: 1.2 if step < 220 else 0.999)
    assert "step time: no clear change (-0.1% to +20.0% along the way)" in text(hero, spell)
    assert "from noise needs 24 steps" in text(hero, fork("few").launch().train(110, seconds=lambda step: 2))
    assert "step time: not compared" in text(hero, fork("one").launch().train(101))


def test_memory_is_that_of_the_compared_steps_without_the_restore(tmp_path, data):
    hero = MadeUpRun(tmp_path / "hero").launch().train(400, mib=lambda step, rank: 100 if 90 < step <= 210 else 900)
    trial = MadeUpRun(tmp_path / "trial", parent=hero, at=100).launch()
    trial.train(200, mib=lambda step, rank: 900 if step == 101 else 100 + 50 * rank)
    assert data(hero, trial)["memory"] == {
        "highest_rank_bytes": {"before": 100 << 20, "after": 150 << 20},
        "median_rank_bytes": {"before": 100 << 20, "after": 125 << 20},
    }


@pytest.mark.parametrize(("at", "last"), [(0, 9), (100, 102), (103, 300), (140, 160), (150, 151), (395, 450)])
def test_reading_only_a_part_of_the_parent_changes_nothing(tmp_path, text, at, last):
    def mib(step, rank):
        return step * 37 % 101 + rank

    hero = MadeUpRun(tmp_path / "hero").launch().train(180, mib=mib, sets={50: {"checkpoint.keep_last": "3"}})
    hero.train(400, first=151, mib=mib, seconds=lambda step: step / 100)
    trial = MadeUpRun(tmp_path / "trial", parent=hero, at=at).launch().train(last)
    # With a third run that begins as early, every step is read.
    stranger = MadeUpRun(tmp_path / "stranger").launch().train(1)
    partly, wholly = (json.loads(text(hero, trial, *more, "--json"))["comparisons"][0] for more in ([], [stranger]))
    assert partly == wholly and partly["memory"]


def test_what_follows_from_being_another_run_is_left_out(pair, data):
    own = ["env.XLA_FLAGS=--xla_dump_to={grug.run_dir}/{grug.rank}", "env.AT={grug.coordinator}"]
    own += ["run.command=[train, '{grug.run_name}']", "cluster.accelerator=h100", "cluster.devices_per_process=4"]
    for day, run in enumerate(pair):
        node_env = {"LD_PRELOAD": f"/tmp/ray/session_2026-01-0{day}_10-00-00_123_4/libnccl.so"}
        run.launch(*own, f"cluster.address=head{day}:6379").train(5, node_env=lambda node, env=node_env: env)
    assert data(*pair)["differences"] == []


def test_the_code_the_allocator_and_each_nodes_variables_are_compared(pair, data, text):
    nodes = ["cluster.nodes=4", "run.command=[python, train.py]"]
    pair[0].launch(*nodes, "env.XLA_FLAGS=--xla_a=1 --xla_b=1", dirty=True).train(5)
    pair[1].launch(*nodes, "env.XLA_FLAGS=--xla_b=2 --xla_a=1", f"{RATE}=1", "run.steps=9", commit="b" * 40, dirty=True)
    odd = {"NCCL_ALGO": "Tree", "MALLOC_CONF": "narenas:9,thp:never"}
    pair[1].train(5, node_env=lambda node: odd if node == 1 else {}, jemalloc="5.2.1", world_size=6, hosts="other")
    found = data(*pair)
    assert set(map(repr, differing(found, "ranks"))) == {
        repr(row)
        for row in [
            (RATE, 0.005, 1.0, None),
            ("run.steps", 10_000_000, 9, None),
            ("git.commit", "a" * 40, "b" * 40, None),
            ("workers", 8, 6, None),
            ("allocator.version", "5.3.0", "5.2.1", None),
            ("allocator.arenas", 2, 9, [2, 3]),
            ("env.MALLOC_CONF thp", None, "never", [2, 3]),
            ("env.NCCL_ALGO", None, "Tree", [2, 3]),
            ("env.XLA_FLAGS --xla_b", "1", "2", None),
        ]
    }
    assert [warning["kind"] for warning in found["warnings"]] == ["uncommitted", "other_nodes"]
    assert "  env.NCCL_ALGO: not set -> Tree (node), on ranks 2-3\n" in text(*pair)


def test_the_config_is_that_of_the_compared_steps(tmp_path, data, text):
    decay = "allocator.dirty_decay_ms"
    hero = MadeUpRun(tmp_path / "hero").launch("run.seed=7").train(50)
    hero.launch().train(140, sets={80: {"checkpoint.keep_last": "5"}, 120: {decay: "0"}}).train(160)
    hero.launch(f"{RATE}=1", "checkpoint.keep_last=5").train(200).launch("run.seed=9").train(300)
    trial = MadeUpRun(tmp_path / "trial", parent=hero, at=100)
    # All the steps of this launch are done again.
    trial.launch("run.seed=3").train(110, sets={105: {decay: "5"}})
    trial.launch("checkpoint.keep_last=5").train(200, first=101)
    assert differing(data(hero, trial), "steps") == [
        (decay, 0, 10000, {"first": 121, "last": 160}),
        (RATE, 1.0, 0.005, {"first": 161, "last": 200}),
    ]
    assert f"{decay}: 0 (grug set) -> 10000 (default), from step 121 to 160" in text(hero, trial)


def test_a_long_command_shows_the_words_that_differ(pair, text):
    for run, rate in zip(pair, ("0.1", "0.2"), strict=True):
        words = ["python", "train.py", *(f"--flag{n}" for n in range(9)), "--lr", rate, "--fast", "--out", "x"]
        run.launch(f"run.command={json.dumps(words)}")
    assert '["...", "--lr", "0.1", "--fast", "..."] (command line) -> ["...", "--lr", "0.2", "--fast", "..."]' in text(
        *pair
    )


def test_secrets_stay_masked_and_control_characters_are_spelt_out(tmp_path, pair, text):
    for n, run in enumerate(pair):
        given = [f"env.HF_TOKEN=hush{n}", f"env.PROXY=http://me:hush{n}@proxy{n}:80", *["env.API_KEY=hush"][:n]]
        run.launch(*given).train(5, lambda step, n=n: {"\x1b[2J": n})
    said = text(*pair) + text(*pair, "--json") + text(*pair, "--html", tmp_path / "page.html")
    said += (tmp_path / "page.html").read_text()
    assert "hush" not in said and "\x1b" not in said
    assert "env.API_KEY: not set -> <secret>" in said and "http://me:<secret>@proxy1:80" in said


def test_folders_of_one_name_are_told_apart_by_their_paths(tmp_path, text):
    runs = [MadeUpRun(tmp_path / folder / "run").launch().train(5) for folder in ("x", "y")]
    assert text(*runs).startswith("y/run: the loss equals x/run's exactly")


def test_bad_input_is_refused(tmp_path, hero, text):
    (tmp_path / "link").symlink_to(hero.url)
    assert "give at least two run directories" in text(hero, code=2)
    assert f"{tmp_path}/nothing is not a run directory" in text(hero, tmp_path / "nothing", code=2)
    assert "link is given twice" in text(hero, tmp_path / "link", code=2)
    assert "cannot write in" in text(hero, hero, "--html", tmp_path / "no/page.html", code=2)


def test_runs_of_earlier_formats_are_compared(tmp_path, data, text):
    for name in ("format-1", "format-2"):
        with tarfile.open(ROOT / "tests/data" / name / "run.tar.xz") as archive:
            archive.extractall(tmp_path / name, filter="data")
    runs = tmp_path / "format-1/run", tmp_path / "format-2/run"
    found = data(*runs)
    assert found["steps"] == {"first": 1, "last": 5, "count": 5} and found["memory"] is None
    assert text(*runs, "--html", tmp_path / "page.html") and "<h2>Loss</h2>" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_a_parent_on_s3_is_compared_with_a_local_fork(tmp_path, s3, data):  # noqa: F811
    hero = MadeUpRun(f"{s3.url}/hero").launch().train(100)
    found = data(hero, MadeUpRun(tmp_path / "trial", parent=hero, at=50).launch("run.seed=1").train(80))
    assert (found["relation"], found["steps"]["count"], differing(found)) == ("fork", 30, [("run.seed", 0, 1)])


def test_a_real_fork_parts_from_its_parent_which_then_rolls_back(cli, data, text):
    cli.run(*ALONE, *SMALL_MODEL, "run.steps=8", "checkpoint.every_steps=2", "checkpoint.keep_last=9")
    trial = cli.folder / "trial"
    cli("fork", cli.run_dir, trial, "--from", "4", f"{RATE}=0.1")
    found = data(cli.run_dir, trial)
    assert (found["relation"], found["steps"]) == ("fork", {"first": 5, "last": 8, "count": 4})
    assert (differing(found), found["warnings"]) == ([(RATE, 0.005, 0.1)], [])
    # The first step's loss comes from the weights that both began with.
    assert (by_name(found)["learning_rate"]["parting_step"], by_name(found)["loss"]["parting_step"]) == (5, 6)
    cli("resume", cli.run_dir, "--from", "2", "--skip", "6-6")
    said = text(cli.run_dir, trial)
    assert "only run left out step 6" in said and "run has gone back to before the checkpoint of step 4" in said


def test_a_watched_command_is_compared_while_it_runs(cli, data, text):
    watched = [LOCAL, r"watch.step_pattern=step (?P<step>\d+) loss (?P<loss>\S+)", "env.OUT={grug.run_dir}/{grug.rank}"]
    script = (
        "for n in 1 2 3; do echo step $n loss 2.5; done; echo step 4 loss $LAST; until [ -e $GO ]; do sleep 0.1; done"
    )
    command = ["--", "sh", "-c", script]
    one, other = cli.folder / "one", cli.folder / "other"
    live = cli.start("run", "tiny", f"run.dir={other}", *watched, "env.LAST=nan", "env.GO=go", *command)
    cli("run", "tiny", f"run.dir={one}", *watched, "env.LAST=2.4", "env.GO=.", "allocator.arenas=3", *command)
    live.expect("step 4")
    found = eventually(lambda: (now := data(one, other))["steps"] and now["steps"]["last"] == 4 and now)
    assert by_name(found)["loss"]["parting_step"] == 4
    assert differing(found) == [("allocator.arenas", 3, 2), ("env.LAST", "2.4", "nan"), ("env.GO", ".", "go")]
    assert "not finite at 1 step of other" in text(one, other)
    (cli.folder / "go").touch()
    live.finish()
