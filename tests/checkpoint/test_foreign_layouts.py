"""Which checkpoint a folder that Orbax or Levanter wrote stands for, and what is said when none will do."""

import json
import shutil
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest
from support.gcs import gcs  # noqa: F401
from support.imports import found_in, unpack, upload

from grug.checkpoint.foreign import layouts
from grug.errors import ConfigError
from grug.storage import open_store

TREE = {"w": np.arange(4.0)}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    with ocp.CheckpointManager(folder, metadata={"note": "beside the steps"}) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave(TREE))
    return folder


@pytest.fixture
def steps(written, tmp_path):
    return shutil.copytree(written, tmp_path / "steps")


def refusal(place):
    with pytest.raises(ConfigError) as caught:
        layouts.locate(open_store(str(place)))
    return str(caught.value)


def unfinish(step):
    """As Orbax leaves a save to a bucket, where it cannot rename."""
    (step / "commit_success.txt").unlink()
    record = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    (step / "_CHECKPOINT_METADATA").write_text(json.dumps(record | {"commit_timestamp_nsecs": None}))


def test_a_manager_gives_its_newest_step_and_a_step_or_an_item_gives_itself(steps):
    assert found_in(steps) == ("orbax", f"{steps}/10", 10)
    assert found_in(f"{steps}/9/") == ("orbax", f"{steps}/9", 9)
    assert found_in(steps / "9/default") == ("orbax", f"{steps}/9/default", 9)
    assert found_in((steps / "9").rename(steps / "best")) == ("orbax", f"{steps}/best", None)


def test_steps_may_have_a_prefix_but_only_one(tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix="ckpt", step_format_fixed_length=4)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(7, args=ocp.args.PyTreeSave(TREE))
    (tmp_path / "logs_9").mkdir()
    assert found_in(tmp_path) == ("orbax", f"{tmp_path}/ckpt_0007", 7)
    shutil.copytree(tmp_path / "ckpt_0007", tmp_path / "best_3")
    assert refusal(tmp_path).endswith(f"newest steps:\n  {tmp_path}/best_3\n  {tmp_path}/ckpt_0007")


@pytest.mark.parametrize("on_bucket", [False, True])
def test_unfinished_steps_are_passed_over_and_refused_by_name(steps, gcs, on_bucket):  # noqa: F811
    shutil.copytree(steps / "10", steps / "12.orbax-checkpoint-tmp")
    (steps / "13").mkdir()
    (steps / "13/_CHECKPOINT_METADATA").touch()
    unfinish(steps / "10")
    place = upload(steps, gcs.url) if on_bucket else steps
    assert found_in(place) == ("orbax", f"{place}/9", 9)
    for name in ("10", "13", "12.orbax-checkpoint-tmp", "12.orbax-checkpoint-tmp/default"):
        assert refusal(f"{place}/{name}").startswith(f"{place}/{name} is a save that Orbax has not finished")
    open_store(str(place)).delete("9")
    assert "no complete step was found" in refusal(place)


def test_a_step_with_no_marker_is_complete_by_its_record_or_by_its_rename(steps, gcs):  # noqa: F811
    for marker in steps.rglob("commit_success.txt"):
        marker.unlink()
    (steps / "10/_CHECKPOINT_METADATA").unlink()
    assert found_in(steps)[2] == 10
    assert found_in(upload(steps, gcs.url))[2] == 9


@pytest.mark.parametrize(
    ("content", "fault"), [(None, "is missing"), ('{"tree_me', "is cut short or damaged"), ("{}", "lists no tree")]
)
def test_a_damaged_newest_step_is_refused_and_no_older_one_taken(steps, content, fault):
    file = steps / "10/default/_METADATA"
    file.unlink() if content is None else file.write_text(content)
    assert refusal(steps).startswith(str(file)) and fault in refusal(steps)


def test_a_step_with_no_arrays_is_refused(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.JsonSave({"position": 3}))
    assert "holds no arrays that grug can read" in refusal(tmp_path)


def test_maxtext_is_found_below_its_run_and_has_done_one_step_more_than_it_says(tmp_path):
    steps, _ = unpack("maxtext", tmp_path)
    assert found_in(tmp_path) == found_in(steps) == ("orbax", f"{steps}/3", 4)
    assert found_in(steps / "2/items")[2] == 3


def test_levanter_is_found_by_its_step_its_folder_or_the_folder_above_its_id(tmp_path):
    steps = unpack("levanter", tmp_path)[0].rename(tmp_path / "k3xq9z")
    assert found_in(tmp_path) == found_in(steps) == found_in(steps / "step-3") == ("levanter", f"{steps}/step-3", 4)
    shutil.copytree(steps, tmp_path / "other")
    assert refusal(tmp_path).endswith(f"\n  {steps}/step-3\n  {tmp_path}/other/step-3")
    (steps / "step-3/metadata.json").unlink()
    assert found_in(steps) == ("levanter", f"{steps}/step-2", 3)
    assert "Levanter has not finished" in refusal(steps / "step-3")
    (steps / "step-2/metadata.json").write_text('{"step": ')
    assert refusal(steps).startswith(f"{steps}/step-2/metadata.json is cut short")


def test_other_folders_are_left_to_others(tmp_path, steps):
    model = tmp_path / "model"
    shutil.copytree(steps, model / "checkpoints")
    for name in ("config.json", "metadata.json", "manifest.json", "1"):
        (model / name).write_text("[]")
    for place in (model, model / "config.json", tmp_path / "absent", tmp_path):
        assert layouts.locate(open_store(str(place))) is None


def test_a_checkpoint_of_grugs_own_is_not_taken_for_orbaxs(steps):
    (steps / "10/_grug").mkdir()
    assert "is a checkpoint of grug's" in refusal(steps)


def test_the_missing_extra_is_named_only_if_the_workers_lack_it_too(steps, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax", None)
    assert refusal(steps).endswith("pip install 'grug-launch[orbax]'")
    assert layouts.locate(open_store(str(steps)), workers_here=False) == ("orbax", f"{steps}/10")
