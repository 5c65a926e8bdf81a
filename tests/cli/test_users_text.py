"""Users' text stays text, and the password of a URL reaches the workers and nothing else."""

import json
import shlex
from pathlib import Path

import pytest
from support.harness import ALONE, LOCAL

from grug.cli.main import main
from grug.config.env.passwords import mask_passwords
from grug.rundir.directory import RunDirectory
from grug.storage import open_store

PASSWORD = "hunter2-xyz"
PROXY = f"http://alice:{PASSWORD}@127.0.0.1:3128"
MASKED = "http://alice:<secret>@127.0.0.1:3128"
RETITLE = "\x1b]0;title\x07"


@pytest.mark.parametrize(
    "text",
    [
        "http://alice:{}@proxy:3128",
        "--db=postgres://alice:{}@db/name?x=a@b",
        "redis://:{}@cache",
        "https://alice@example.com:{}@proxy/",
        "http://alice:{}@[::1]:80",
        "alice:{}@proxy:3128",
        "--proxy=alice:{}@proxy.example.com",
        "'http://a:{0}@one,http://b:{0}@two' refused",
    ],
)
@pytest.mark.parametrize("password", ["x", "1234", "p%40ss:w0rd!", "p@ss#?$"])
def test_a_password_is_masked_and_the_rest_of_its_url_is_kept(text, password):
    masked = text.format("<secret>")
    assert mask_passwords(text.format(password)) == masked == mask_passwords(masked)


def test_a_key_with_a_slash_in_it_is_masked():
    assert mask_passwords("s3://KEY:wJalrXUtnFEMI/K7MDENG+bPx@bucket/a@b") == "s3://KEY:<secret>@bucket/a@b"


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/users/@alice",
        "http://host:8080?to=alice@example.com",
        '{"url":"http://host:80","to":"alice@example.com"}',
        "git+ssh://git@github.com:org/repo@v1",
        "docker://ubuntu:24.04@sha256:1234",
        "ubuntu:24.04@sha256:1234",
        "mailto:alice@example.com",
        "curl http://alice:$PASSWORD@host http://alice:${pw}@host",
        "12:30@node.example.com",
    ],
)
def test_what_only_resembles_a_password_is_left_alone(text):
    assert mask_passwords(text) == text


@pytest.mark.parametrize("flags", [[], ["--json"], ["--diff", "tiny"], ["--diff", "tiny", "--json"]])
def test_a_plan_masks_passwords(flags, capsys):
    settings = [f"env.https_proxy={PROXY}", f"cluster.runtime_env={{pip: ['{PROXY}/a.whl']}}"]
    assert main(["plan", "tiny", *flags, *settings, "--", "curl", "-x", PROXY]) == 0
    shown = "".join(capsys.readouterr())
    assert shown.count(MASKED) >= 3 and PASSWORD not in shown


def test_a_password_reaches_the_workers_and_comes_back_from_the_shell_at_a_resume(cli):
    database = "postgres://bob:swordfish@127.0.0.1/runs"
    command = ["--", "sh", "-c", 'echo "$ftp_proxy $0" | tee -a seen; exit 1', database]
    shown = cli.run(*ALONE, "faults.max_restarts=0", f"env.ftp_proxy={PROXY}", *command, code=1)
    assert "No difference" in cli(
        "plan", "tiny", "--diff", cli.run_dir, f"run.dir={cli.run_dir}", *ALONE, "faults.max_restarts=0",
        f"env.ftp_proxy={PROXY}", *command,
    )  # fmt: skip

    refusal = cli("resume", cli.run_dir, code=2)
    exports = [shlex.split(line.partition("run: export ")[2])[0].split("=") for line in refusal.splitlines()]
    shell = {name: text.replace("<secret>", PASSWORD if "alice" in text else "swordfish") for name, text in exports}
    shown += cli("resume", cli.run_dir, env=shell, code=1)
    shown += cli("resume", cli.run_dir, "env.ftp_proxy=none", "--", "true")

    assert (cli.folder / "seen").read_text() == f"{PROXY} {database}\n" * 2
    shown += cli("logs", cli.run_dir, "--attempt", "1", "--rank", "0")
    stored = b"".join(path.read_bytes() for path in Path(cli.run_dir).rglob("*") if path.is_file())
    everything = shown + stored.decode(errors="replace")
    assert PASSWORD not in everything and "swordfish" not in everything


def test_escapes_stay_text_in_the_launchers_messages_and_its_error(cli):
    command = ["--", "sh", "-c", r"printf '\033[31mred\033]0;title\007\n'; exit 1"]
    shown = cli.run(LOCAL, f"run.name=a{RETITLE}", "faults.max_restarts=0", *command, code=1)
    assert "\x1b[31mred]0;title\n" in shown
    own = "\n".join(line for line in shown.splitlines() if not line.startswith("[rank "))
    assert r"a\x1b]0;title\x07: 2 workers" in own and r"\x1b[31mred" in own
    assert "\x1b" not in own and "\x07" not in own


@pytest.mark.parametrize("words", [["status"], ["report"], ["status", "--json"], ["report", "--json"], ["html"]])
def test_a_run_that_stored_passwords_and_escapes_shows_neither(words, tmp_path, capsys):
    directory, text = RunDirectory(open_store(str(tmp_path))), f"{RETITLE}\x9b\r{PROXY}"
    directory.begin_attempt(directory.establish("run"), 1)
    failure = {"kind": "error", "rank": 0, "host": text, "step": 1, "message": text, "last_lines": [text]}
    status = {"state": "failed", "name": text, "attempts": 1, "failure": failure}
    workers = [{"origins": {"https_proxy": "node"}, "env": {"https_proxy": PROXY}}]
    (tmp_path / "status.json").write_text(json.dumps(status))
    (tmp_path / "attempts/0001/environment.json").write_text(json.dumps({"workers": workers}))

    page = tmp_path / "page.html"
    assert main([*(["report", "--html", str(page)] if words == ["html"] else words), str(tmp_path)]) == 0
    shown = page.read_bytes().decode() if page.exists() else capsys.readouterr().out
    assert "]0;title" in shown and "@127.0.0.1:3128" in shown
    assert PASSWORD not in shown and not set(shown) & set("\x1b\x07\x9b\r")
