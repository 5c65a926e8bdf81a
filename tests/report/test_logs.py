"""`grug logs` on output that the real writer has stored, and on that of format 1."""

import pytest
import zstandard
from support.s3 import s3, s3_server  # noqa: F401

from grug.cli.main import main
from grug.errors import StorageError
from grug.report.logs import read_logs
from grug.rundir.directory import RunDirectory
from grug.rundir.lease import Lease
from grug.rundir.output_format import Piece, compress
from grug.rundir.output_writer import OutputWriter
from grug.storage import open_store
from grug.storage.local import LocalStore


class Run:
    def __init__(self, url, **options):
        self.directory = RunDirectory(open_store(str(url)))
        self.run_id = self.directory.establish("run")
        self.writer, self.now = OutputWriter(self.directory, **options), 0
        self.begin_attempt()

    def begin_attempt(self):
        self.attempt = self.directory.begin_attempt(self.run_id, 1)

    def write(self, rank, data):
        self.now += 1
        self.writer.add(self.attempt, rank, compress([Piece(rank, self.now, data)]))

    def segment(self, *pieces):
        for rank, data in pieces:
            self.write(rank, data)
        self.writer.flush()

    def format_1_segment(self, rank, number, data):
        self.directory.store.create(f"attempts/{self.attempt:04d}/logs/{rank:05d}/{number:08d}.log", data)

    def logs(self, rank=None, **options):
        return b"".join(read_logs(self.directory, rank=rank, attempt=None, follow=False, **options))


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.fixture
def reads(monkeypatch):
    """The keys of output that are read from a local store."""
    keys = []
    for name, method in (("read", LocalStore.read), ("read_range", LocalStore.read_range)):

        def counted(store, key, *arguments, real=method):
            keys.extend([key] if "/output" in key or "/logs" in key else [])
            return real(store, key, *arguments)

        monkeypatch.setattr(LocalStore, name, counted)
    return keys


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """Rank 2 spoke only at the start, and rank 0 in each of 1,210 segments."""
    run = Run(tmp_path_factory.mktemp("long"))
    run.segment((2, b"hello\n"))
    for number in range(1, 1210):
        run.segment((1, b"one %d\n" % number), (0, b"zero %d\n" % number))
    return run


def test_a_ranks_output_comes_back_byte_for_byte(run, capfdbinary):
    pieces = [bytes(range(256)), "é😀\r\n".encode(), b"\xed\xa0\x80\xf0\x9f bar\rbar\r", b"no newline"]
    for data in pieces:
        run.segment((1, data), (0, b"other\n"))
    assert main(["logs", run.directory.url, "--rank", "1"]) == 0
    assert capfdbinary.readouterr().out == b"".join(pieces)


def test_the_view_of_all_ranks_keeps_colours_and_no_other_escape(run, capfdbinary):
    run.segment((0, b"\x1b[31mred\x1b]0;title\x07 \xff\n"))
    assert main(["logs", run.directory.url]) == 0
    assert capfdbinary.readouterr().out == b"[rank 0] \x1b[31mred]0;title \xff\n"


def test_all_output_is_shown_rank_by_rank_and_its_tail_by_time(run, capfdbinary):
    run.segment((1, b"a\n"), (0, b"b\nc\n"))
    run.segment((1, b"d\n"), (0, b"e\n"), (1, b"f"))
    assert run.logs() == b"[rank 0] b\n[rank 0] c\n[rank 0] e\n[rank 1] a\n[rank 1] d\n[rank 1] f\n"
    assert run.logs(tail=4) == b"[rank 0] c\n[rank 1] d\n[rank 0] e\n[rank 1] f\n"
    assert (run.logs(1, tail=2), run.logs(1, tail=9), run.logs(tail=0)) == (b"d\nf", b"a\nd\nf", b"")
    assert main(["logs", run.directory.url, "--tail", "2", "--timestamps"]) == 0
    assert capfdbinary.readouterr().out == b"1970-01-01T00:00:04.000Z [rank 0] e\n1970-01-01T00:00:05.000Z [rank 1] f\n"


def test_a_tail_is_in_the_order_of_times_though_a_ranks_lines_arrive_late(run):
    for rank, time in ((0, 2), (1, 1), (1, 4), (1, 3)):
        run.writer.add(1, rank, compress([Piece(rank, time, b"%d\n" % time)]))
        run.writer.flush()
    # The last line comes after rank 1's clock was set back.
    assert run.logs(tail=9) == b"[rank 1] 1\n[rank 0] 2\n[rank 1] 4\n[rank 1] 3\n"


def test_a_segment_that_is_missing_is_noted_in_its_place(run, tmp_path):
    for number in range(3):
        run.segment((0, b"%d\n" % number))
    (tmp_path / "attempts/0001/output/00000/00000002.jsonl.zst").unlink()
    first, note, last = run.logs(0).splitlines()
    assert (first, last) == (b"0", b"2") and b"00000002.jsonl.zst is missing" in note


def test_a_line_in_several_pieces_is_one_line(run):
    run.segment((0, b"first\nlong "), (0, b"line\n"))
    assert run.logs(0, tail=1, timestamps=True) == b"1970-01-01T00:00:01.000Z long line\n"


def test_a_long_run_is_read_whole_from_its_packs(long_run, reads):
    assert long_run.logs(0) == b"".join(b"zero %d\n" % number for number in range(1, 1210))
    assert len(reads) == 10 + 10
    assert long_run.logs().count(b"\n") == 2 * 1209 + 1


@pytest.mark.parametrize(
    ("rank", "lines", "first"),
    [(None, 3, b"[rank 0] zero 1208"), (0, 3, b"zero 1207"), (2, 3, b"hello"), (3, 3, b"")],
)
def test_a_tail_reads_little_more_than_it_shows_even_of_a_rank_that_is_long_silent(long_run, reads, rank, lines, first):
    assert long_run.logs(rank, tail=lines).split(b"\n")[0] == first
    assert len(reads) <= 10


@pytest.mark.parametrize("number", [0, 998, 999, 1000, 1209, 1210])
def test_what_follows_a_segment_is_found_across_folders(long_run, number):
    assert [part.last for part in long_run.directory.output(1).after(number)] == list(range(number + 1, 1211))


def test_a_tail_goes_on_from_segments_into_packs(long_run):
    assert long_run.logs(1, tail=300) == b"".join(b"one %d\n" % number for number in range(910, 1210))


def test_damage_costs_only_the_output_in_the_damaged_segment(run, tmp_path):
    for number in range(5):
        run.segment((0, b"%d\n" % number))
    run.writer.flush(last=True)
    (pack,) = tmp_path.glob("attempts/0001/output-packs/*")
    assert (
        zstandard.ZstdDecompressor().stream_reader(pack.read_bytes(), read_across_frames=True).read().count(b"\n") == 5
    )
    whole = pack.read_bytes()
    for damaged in (whole[:-9], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
        pack.write_bytes(damaged)
        assert run.logs(0) == b"0\n1\n2\n3\n4\n"
    (tmp_path / "attempts/0001/output/00000/00000002.jsonl.zst").write_bytes(b"garbage")
    lines = run.logs(0).splitlines()
    assert b"00000002.jsonl.zst is missing or damaged" in lines.pop(1) and lines == [b"0", b"2", b"3", b"4"]


@pytest.mark.parametrize("first_attempt_format", [1, 2])
def test_following_shows_each_line_once_across_a_restart(run, first_attempt_format):
    def write(number):
        data = b"%d\n" % number
        run.format_1_segment(0, number, data) if first_attempt_format == 1 else run.segment((0, data))

    lease = Lease(run.directory, print)
    write(1)
    write(2)
    follower = read_logs(run.directory, rank=None, attempt=None, follow=True, tail=1)
    assert next(follower) == b"[rank 0] 2\n"
    write(3)
    assert next(follower) == b"[rank 0] 3\n"
    write(4)
    run.begin_attempt()
    run.segment((1, b"again\n"))
    assert [next(follower), next(follower)] == [b"[rank 0] 4\n", b"[rank 1] again\n"]
    run.segment((0, b"last\n"))
    run.directory.write_status({"state": "finished", "launch": 1})
    lease.release()
    assert list(follower) == [b"[rank 0] last\n"]


def test_the_tail_of_format_1_reads_only_the_end_and_masks_passwords(run, reads, tmp_path):
    run.format_1_segment(0, 1, b"http://alice:hunter2@proxy\n")
    (folder := tmp_path / "attempts/0001/logs/00001").mkdir()
    for number in range(1, 2501):
        (folder / f"{number:08d}.log").write_bytes(b"%d\n" % number)
    assert run.logs(tail=2, timestamps=True) == b"- [rank 1] 2499\n- [rank 1] 2500\n"
    assert len(reads) < 20
    assert run.logs(0) == b"http://alice:<secret>@proxy\n"
    assert run.logs(1) == b"".join(b"%d\n" % number for number in range(1, 2501))


def test_beyond_its_bound_the_launcher_drops_the_oldest_output_and_says_so(tmp_path):
    run = Run(tmp_path, most_bytes=10_000)
    for number in range(1000):
        run.write(0, b"%d\n" % number)
    run.writer.flush()
    note, *kept = run.logs(0).splitlines()
    assert b"is lost" in note and 10 < len(kept) < 100
    assert kept == [b"%d" % number for number in range(1000 - len(kept), 1000)]


@pytest.mark.slow
def test_an_outage_or_a_lost_answer_neither_loses_nor_repeats_output(s3):  # noqa: F811
    run = Run(s3.url)
    run.writer = OutputWriter(RunDirectory(run.directory.store.patient(0)))
    for number, fault in enumerate([lambda: s3.proxy.lose_answer("PUT"), lambda: s3.proxy.answer(503, "PUT")]):
        with fault(), pytest.raises(StorageError):
            run.segment((0, b"during %d\n" % number))
        run.segment((0, b"after %d\n" % number))
    assert run.logs(0) == b"during 0\nafter 0\nduring 1\nafter 1\n"
