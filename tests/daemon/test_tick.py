"""The counter's tick, or resolution, as stored in shared memory and in the history."""

import pytest

import phcsyncd
from phcsyncd.history.catalogue import History
from phcsyncd.history.records import (
    RECORD_BYTES,
    Notes,
    SegmentWriter,
    decode_description,
    encode_description,
)
from phcsyncd.shm.files import read_header
from phcsyncd.units import NS_PER_DAY
from tests.support.harness import settled, simulated, wait_for
from tests.support.histories import FIRST, NIC, T0, S, export_of, seconds, time_of, write

#: The header's sixteenth word, which 1.0.0 leaves at 0.
TICK_WORD = slice(120, 128)


def ticks(path, name="nic"):
    """Return the tick that each of a clock's runs records."""
    return [
        run.description.tick_ns
        for run in History(path, lambda _: None).runs()
        if run.description.clock == name
    ]


def test_a_timeline_with_no_tick_gains_it_in_place(new_daemon):
    daemon = new_daemon().start("sim")
    path, clock, before = daemon.runtime_dir / "clocks/v1/sim", daemon.open(), simulated()
    answer = settled(clock, before)
    daemon.stop()
    with path.open("r+b") as file:
        file.seek(TICK_WORD.start)
        file.write(bytes(8))
        file.seek(0)
        daemon.start("sim")
        assert settled(clock, simulated()).epoch == answer.epoch
        assert int.from_bytes(file.read(128)[TICK_WORD], "little") == 7  # 6.4 ns, rounded up
    assert clock.convert(before.stamp) == answer
    daemon.stop()
    assert set(ticks(daemon.state_dir, "sim")) == {7}


def test_a_coarse_phcs_stored_tick_is_the_measured_tick(host, on_host):
    phc = host.phc(None, tick_ns=8000)
    daemon = on_host().start("ptp0.phc")
    settled(daemon.open("ptp0.phc"), phc.truth())
    path = str(daemon.runtime_dir / "clocks/v1/ptp0.phc")
    wait_for(lambda: 8000 <= read_header(path).tick_ns < 8100, "a close measurement")
    daemon.stop()
    assert min(ticks(daemon.state_dir, "ptp0.phc")) >= 8000


def test_a_new_run_starts_only_when_the_tick_grows(tmp_path):
    files, segments = SegmentWriter(str(tmp_path), NIC), seconds(6)
    for tick_ns, segment in zip([0, 40, 8, 40, 41, 8], segments, strict=True):
        files.set_tick(tick_ns)
        files.append([segment])
    files.close()
    (tmp_path / "export").write_bytes(export_of(tmp_path))
    assert ticks(tmp_path) == [0, 40, 41]
    assert set(ticks(tmp_path / "export")) == {0, 40, 41}
    stamps = [segment.first for segment in segments]
    for path in (tmp_path, tmp_path / "export"):
        times = phcsyncd.open_history(path, "nic").convert_many(stamps)
        assert list(times.time_ns) == list(map(time_of, stamps))


def test_copies_of_a_run_with_and_without_a_tick_are_exported_once(tmp_path):
    old = write(tmp_path / "old", NIC, seconds(9))
    new = write(tmp_path / "new", NIC._replace(tick_ns=4), seconds(9))
    (tmp_path / "export").write_bytes(export_of([old, new]))
    runs = History(tmp_path / "export", pytest.fail).runs()
    assert (sum(run.length for run in runs), set(ticks(tmp_path / "export"))) == (9, {4})


def test_a_lost_description_is_recovered_from_runs_that_differ_only_in_tick(tmp_path):
    for day, tick_ns in enumerate([4, 4, 5]):
        segments = seconds(9, FIRST + day * 10 * S, T0 + day * NS_PER_DAY, epoch=day + 1)
        write(tmp_path, NIC._replace(tick_ns=tick_ns), segments)
    path = sorted((tmp_path / "history/nic").iterdir())[1]
    data = path.read_bytes()
    path.write_bytes(data[-9 * RECORD_BYTES :].rjust(len(data), b"\0"))
    runs = History(tmp_path, lambda _: None).runs()
    assert [run.description for run in runs] == [NIC._replace(tick_ns=ns) for ns in (4, 0, 5)]


def test_a_torn_run_with_a_different_tick_is_not_taken_for_another_boot(tmp_path):
    write(tmp_path, NIC, seconds(9))
    write(tmp_path, NIC._replace(tick_ns=4), seconds(10)[9:])
    [path] = (tmp_path / "history/nic").iterdir()
    path.write_bytes(path.read_bytes()[:-RECORD_BYTES])
    assert phcsyncd.open_history(tmp_path, "nic").convert(FIRST).time_ns == T0


@pytest.mark.parametrize("value", [b"-1", b"4.5", b'"4"', b"null", b"9" * 19])
def test_a_description_with_an_invalid_tick_is_corrupt(value):
    text = encode_description(NIC._replace(tick_ns=4), Notes())
    assert decode_description(text.replace(b'"tick_ns":4', b'"tick_ns":' + value)) is None
