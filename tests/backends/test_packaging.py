import pytest

import grug
from grug.backends.ray import packaging


def test_what_git_ignores_and_what_is_not_code_stays_behind(tmp_path):
    files = {
        ".git/HEAD": "",
        ".gitignore": "*.log\n",
        "project/.gitignore": "data/\n!keep.log\n",
        **dict.fromkeys(["project/train.py", "project/a.log", "project/keep.log", "project/data/x"], ""),
        **dict.fromkeys(["project/env/pyvenv.cfg", "project/runs/a/run.json", "project/runs/a/owners/1"], ""),
        "project/notes.md": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "project/loop").symlink_to(tmp_path / "project")
    shipped = packaging.shipped_files(tmp_path / "project", ["*.md"])
    assert [path.name for path in shipped] == [".gitignore", "keep.log", "train.py"]


def test_a_folder_too_large_to_ship_names_what_to_ignore(tmp_path, monkeypatch):
    with open(tmp_path / "weights.bin", "wb") as file:
        file.truncate(2**30)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(grug.ConfigError, match=r"weights\.bin \(1\.0 GiB\)"):
        packaging.runtime_env(grug.LaunchConfig(), tmp_path)
