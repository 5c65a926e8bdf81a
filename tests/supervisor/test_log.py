"""A rank's output on its way from the supervisor to storage."""

import base64
import random
import threading

import pytest
from support.harness import LOCAL, PATIENCE, eventually
from support.s3 import s3, s3_server  # noqa: F401

from grug.errors import StorageError
from grug.protocol import RankInfo
from grug.report.logs import read_logs
from grug.rundir.directory import RunDirectory
from grug.rundir.output_format import decompress
from grug.rundir.output_writer import OutputWriter
from grug.storage import open_store
from grug.supervisor.log import Log

FLOOD = random.Random(0).randbytes(1 << 20).hex("\n", 50).encode() + b"\n"


class Rank:
    """A `Log` whose messages go straight to a real writer. Its own writes raise while `refusing` is set."""

    def __init__(self, folder):
        self.directory = RunDirectory(open_store(str(folder)))
        self.directory.begin_attempt(self.directory.establish("run"), 1)
        self.writer, self.sent = OutputWriter(self.directory), []
        self.refusing, self.refused = False, threading.Event()
        self.log = Log(RankInfo(0, 1, 0, 0), self.send, self.write_bulk)

    def send(self, message):
        self.writer.add(1, 0, base64.b64decode(message.block))
        self.sent.append(len(message.block))

    def write_bulk(self, number, block):
        if self.refusing:
            self.refused.set()
            raise StorageError("refused")
        self.directory.write_bulk_output(1, 0, number, block)

    def logs(self, **options):
        self.writer.flush()
        return b"".join(read_logs(self.directory, rank=0, attempt=1, follow=False, **options))


@pytest.mark.slow
def test_a_flood_goes_around_the_launcher_even_after_an_outage_and_keeps_its_place(tmp_path):
    rank = Rank(tmp_path)
    rank.log.add(b"before\n")
    eventually(lambda: rank.sent)
    rank.refusing = True
    rank.log.add(FLOOD)
    assert rank.refused.wait(PATIENCE)
    rank.log.add(b"after\n")
    rank.refusing = False
    eventually(lambda: len(rank.sent) == 2)
    rank.log.close()
    assert max(rank.sent) < 1000
    assert rank.logs() == b"before\n" + FLOOD + b"after\n"
    assert rank.logs(tail=2) == FLOOD.splitlines(keepends=True)[-1] + b"after\n"


@pytest.mark.slow
def test_after_one_burst_a_steady_rank_goes_through_the_launcher_again(tmp_path):
    rank = Rank(tmp_path)
    rank.log.add(FLOOD)
    eventually(lambda: rank.sent)
    # Too much for one second, but it has gathered for the five after a bulk file.
    rank.log.add(FLOOD[:200_000])
    eventually(lambda: len(rank.sent) == 2)
    rank.log.close()
    assert len(list(tmp_path.glob("attempts/0001/output-bulk/*"))) == 1
    assert rank.logs() == FLOOD + FLOOD[:200_000]


def test_at_a_workers_exit_what_storage_refuses_goes_to_the_launcher(tmp_path):
    rank = Rank(tmp_path)
    rank.refusing = True
    rank.log.add(FLOOD)
    rank.log.close()
    assert rank.logs() == FLOOD


@pytest.mark.slow
def test_beyond_its_bound_a_rank_keeps_its_newest_output_and_says_so(tmp_path):
    rank = Rank(tmp_path)
    rank.refusing = True
    rank.log.add(FLOOD)
    assert rank.refused.wait(PATIENCE)
    for _ in range(50):
        rank.log.add(b"x" * (1 << 20) + b"\n")
    rank.log.add(b"last\n")
    rank.log.close()
    note, *kept = rank.logs().removeprefix(FLOOD).splitlines()
    assert (note, len(kept), kept[-1]) == (b"[grug: output came faster than storage took it]", 32, b"last")


@pytest.mark.parametrize("backend", [LOCAL, "cluster.backend=ray"])
def test_a_killed_ranks_last_words_are_kept_and_a_flood_is_stored_but_not_all_shown(cli, backend):
    script = """
        seq -f %0200000g 100
        [ "$GRUG_RANK" = 1 ] || { touch done; sleep 999; }
        until [ -e done ]; do sleep 0.05; done
        printf dying; kill -9 $$
    """
    shown = cli.run(backend, "faults.max_restarts=0", "--", "sh", "-c", script, code=1)
    assert "lines came too fast to show" in shown
    directory, numbers = RunDirectory.existing(cli.run_dir), b"".join(b"%0200000d\n" % n for n in range(1, 101))
    stored = [b"".join(read_logs(directory, rank=rank, attempt=None, follow=False)) for rank in (0, 1)]
    assert stored == [numbers, numbers + b"dying"]


def test_output_that_storage_never_takes_is_left_in_a_local_file(cli):
    # A file where the folder of output belongs makes each write of it fail.
    script = f'touch {cli.run_dir}/attempts/0001/output; echo "I am $GRUG_RANK"'
    shown = cli.run(LOCAL, "--", "sh", "-c", script, env={"TMPDIR": str(cli.folder)})
    (kept,) = cli.folder.glob("grug-output-*")
    assert f"zstd -dc {kept}" in shown and kept.stat().st_mode & 0o077 == 0
    assert sorted(piece.data for piece in decompress(kept.read_bytes())) == [b"I am 0\n", b"I am 1\n"]


def test_workers_go_on_while_their_output_is_refused_and_a_follower_later_shows_all_of_it(cli, s3):  # noqa: F811
    cli.run_dir = s3.url
    cli.env |= s3.env
    script = """
        wait_for() { until [ -e $1 ]; do sleep 0.05; done; }
        echo before; wait_for outage
        seq -f %0100000g 30; touch printed-$GRUG_RANK; wait_for end
    """
    launcher = cli.launch(LOCAL, "--", "sh", "-c", script)
    launcher.expect("before", times=2)
    follower = cli.start("logs", cli.run_dir, "--follow", "--rank=1")
    follower.expect("before")
    with s3.proxy.answer(503, path="/output"):
        (cli.folder / "outage").touch()
        eventually(lambda: len(list(cli.folder.glob("printed-*"))) == 2)
        follower.expect("warning: waiting for storage")
        s3.proxy.wait_for("PUT", "/output-bulk/00001")
    (cli.folder / "end").touch()
    launcher.finish()
    lines = [line for line in follower.finish().splitlines() if not line.startswith("warning")]
    assert lines == ["before", *(f"{number:0100000d}" for number in range(1, 31))]


def test_output_is_stored_while_a_run_lives_and_outlasts_its_launcher(cli):
    launcher = cli.launch(LOCAL, "--", "sh", "-c", 'echo "I am $GRUG_RANK"; sleep 999')
    launcher.expect("I am", times=2)
    follower = cli.start("logs", cli.run_dir, "--follow", "--tail=5", "--timestamps")
    follower.expect(r"\dZ \[rank (\d)\] I am \1", times=2)
    launcher.process.kill()
    assert follower.finish().count("\n") == 2
    assert cli("logs", cli.run_dir) == "[rank 0] I am 0\n[rank 1] I am 1\n"
