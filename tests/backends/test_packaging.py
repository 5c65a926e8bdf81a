import zipfile
from pathlib import Path

import pytest

import grug
from grug.backends.ray import packaging


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def runtime_env(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def runtime_env(**wanted):
        config = grug.LaunchConfig(cluster=grug.ClusterConfig(runtime_env=wanted))
        return packaging.runtime_env(config, tmp_path_factory.mktemp("scratch"))

    return runtime_env


def test_what_git_ignores_and_what_is_not_code_stays_behind(tmp_path):
    files = {
        ".git/HEAD": "",
        ".gitignore": "*.log\n",
        "project/.gitignore": "data/\n!keep.log\n",
        **dict.fromkeys(["project/train.py", "project/a.log", "project/keep.log", "project/data/x"], ""),
        **dict.fromkeys(["project/env/pyvenv.cfg", "project/runs/a/run.json", "project/runs/a/owners/1"], ""),
        "project/notes.md": "",
    }
    write(tmp_path, files)
    (tmp_path / "project/loop").symlink_to(tmp_path / "project")
    shipped = packaging.shipped_files(tmp_path / "project", ["*.md"])
    assert [path.name for path in shipped] == [".gitignore", "keep.log", "train.py"]


def test_a_folder_too_large_to_ship_names_what_to_ignore(tmp_path, runtime_env):
    with open(tmp_path / "weights.bin", "wb") as file:
        file.truncate(2**30)
    with pytest.raises(grug.ConfigError, match=r"weights\.bin \(1\.0 GiB\)"):
        runtime_env()


def test_ray_gets_copies_of_modules_without_their_bytecode(tmp_path, runtime_env):
    write(tmp_path, {"a/lib/x.py": "old", "a/lib/__pycache__/x.pyc": "", "b/lib/y.py": ""})
    own, first, second, *others = runtime_env(py_modules=["a/lib/", "b/lib", "s3://b/c.zip", "d.whl"])["py_modules"]
    write(tmp_path, {"a/lib/x.py": "new"})
    assert [Path(folder).name for folder in (own, first, second)] == ["grug", "lib", "lib"]
    assert "__init__.py" in names_in(own) and not Path(own).samefile(Path(grug.__file__).parent)
    assert (names_in(first), names_in(second), others) == ({"x.py"}, {"y.py"}, ["s3://b/c.zip", "d.whl"])
    assert Path(first, "x.py").read_text() == "old"


def test_a_module_leaves_out_what_ray_would_and_keeps_what_only_its_repository_ignores(
    tmp_path, runtime_env, monkeypatch
):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*.so", "lib/.gitignore": "by-git", "lib/.rayignore": "by-ray"})
    write(tmp_path, dict.fromkeys(["lib/kernel.so", "lib/by-git", "lib/by-ray"], ""))
    kept = {".gitignore", ".rayignore", "kernel.so"}
    assert names_in(runtime_env(py_modules=["lib"])["py_modules"][1]) == kept
    monkeypatch.setenv("RAY_RUNTIME_ENV_IGNORE_GITIGNORE", "1")
    assert names_in(runtime_env(py_modules=["lib"])["py_modules"][1]) == kept | {"by-git"}


def test_what_is_deleted_while_a_folder_is_shipped_is_left_out(tmp_path, runtime_env, monkeypatch):
    write(tmp_path, dict.fromkeys(["a.swp", "b.swp", "train.py"], ""))
    listed = packaging.shipped_files

    def shipped_files(root, excludes):
        files = list(listed(root, excludes))
        (root / "a.swp").unlink()
        yield from files
        (root / "b.swp").unlink()

    monkeypatch.setattr(packaging, "shipped_files", shipped_files)
    with zipfile.ZipFile(runtime_env()["working_dir"]) as archive:
        assert archive.namelist() == ["train.py"]


def test_a_single_module_without_brackets_is_not_read_letter_by_letter(runtime_env):
    with pytest.raises(grug.ConfigError, match="py_modules is 'lib', which is not a list"):
        runtime_env(py_modules="lib")
