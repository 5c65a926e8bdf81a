"""Whether a command starts a grug.Worker, as its source shows."""

import pytest

from grug.supervisor.source import starts_worker

LOOP = "import grug\nwith grug.Worker.start() as worker: ...\n"


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def judge(command, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return starts_worker(command, {"PATH": "/usr/bin:/bin"})

    return judge


@pytest.mark.parametrize(
    ("command", "files"),
    [
        (["python", "train.py"], {"train.py": LOOP}),
        (["python", "train.py"], {"train.py": b"\xef\xbb\xbf" + LOOP.replace("\n", "\r\n").encode()}),
        (["python", "train.py"], {"train.py": "from grug import Worker as W\nW.start()"}),
        (["python", "-m", "app"], {"app/__init__.py": "", "app/__main__.py": "from . import a", "app/a.py": LOOP}),
        (["python", "src/main.py"], {"src/main.py": "def main():\n    import loop", "src/loop.py": LOOP}),
        (["bash", "run.sh"], {"run.sh": "exec python -u train.py --fast", "train.py": LOOP}),
        (["sh", "-c", "ulimit -n 4096 && python train.py"], {"train.py": LOOP}),
    ],
)
def test_a_start_is_found_through_scripts_and_the_users_own_imports(judge, command, files):
    assert judge(command, files)


@pytest.mark.parametrize(
    "source",
    [
        "import grug\ngrug.load('tiny')",
        "# grug.Worker.start()",
        "from rq import Worker\nWorker.start()",
        "(",
        b"\0\xff",
    ],
)
def test_other_source_starts_none(judge, source):
    assert not judge(["python", "train.py"], {"train.py": source, "unrelated.py": LOOP})
