import jax
import numpy as np
import pytest
from support.meshes import mesh_of
from support.saved_runs import save_in_run

from grug.checkpoint.arrays.verifying import verify
from grug.errors import StorageError
from grug.storage import open_store
from grug.storage.local import LocalStore


@pytest.fixture
def key(tmp_path):
    weights = jax.device_put(np.arange(8, dtype=np.float32), jax.NamedSharding(mesh_of(expert=4), jax.P("expert")))
    return save_in_run(tmp_path, 1, {"weights": weights, "empty": np.zeros(0), "count": 3}, tracks={"at": 1})


def damage(folder, key):
    return verify(open_store(str(folder)), key, lambda *_: None)


def test_a_sound_checkpoint_is_read_to_its_last_byte(tmp_path, key):
    progress = []
    assert verify(open_store(str(tmp_path)), key, lambda *now: progress.append(now)) == []
    assert progress == sorted(progress) and progress[-1] == (40, 40)


def test_a_change_to_any_file_is_found_and_named_once(tmp_path, key):
    files = [file for file in (tmp_path / key).rglob("*") if file.is_file() and file.name != "commit.json"]
    assert len(files) == 14
    for file in files:
        sound = file.read_bytes()
        for altered in (sound[:-1], bytes([sound[0] ^ 1]) + sound[1:], None):
            file.unlink() if altered is None else file.write_bytes(altered)
            assert [message.split()[0] for message in damage(tmp_path, key)] == [str(file)]
        file.write_bytes(sound)


def test_every_damaged_file_is_named_though_the_list_of_checksums_is_one(tmp_path, key):
    for name in ("weights/c.0", "weights/c.3", "_grug/checksums/0.json"):
        (tmp_path / key / name).write_bytes(b"")
    assert len(damage(tmp_path, key)) == 3


def test_storage_that_does_not_answer_is_no_damage(tmp_path, key):
    class Failing(LocalStore):
        def download(self, key, consume):
            raise StorageError("no answer")

    with pytest.raises(StorageError):
        verify(Failing(str(tmp_path)), key, lambda *_: None)
