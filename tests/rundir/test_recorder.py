from grug.rundir.directory import RunDirectory
from grug.rundir.lease import Lease
from grug.rundir.recorder import Recorder
from grug.storage import open_store


def test_events_are_read_from_packs_or_else_from_the_segments_in_them(tmp_path):
    directory = RunDirectory(open_store(str(tmp_path)))
    lease = Lease(directory, print)
    recorder = Recorder(directory, lease, print)
    for step in range(130):
        recorder.record(1, "step", {"step": step})
        recorder.flush_events()
    recorder.close()
    lease.release()

    packs = sorted(tmp_path.glob("attempts/0001/events-packs/*"))
    assert len(directory.event_segments(1).fewest_parts()) <= 4
    assert [event["step"] for event in directory.events(1)] == list(range(130))
    packs[0].write_bytes(packs[0].read_bytes()[:-5])
    assert [event["step"] for event in directory.events(1)] == list(range(130))
    packs[0].unlink()
    assert [event["step"] for event in directory.events(1)] == list(range(130))
