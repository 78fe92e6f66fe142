"""Which days are thinned or removed, and that nothing else is lost on the way."""

import itertools
import logging
import os
import shutil
import time

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.daemon.recorders import RingCopier
from phcsyncd.history import records
from phcsyncd.history.catalogue import History, last_epochs
from phcsyncd.history.records import RECORD_BYTES, file_name
from phcsyncd.history.thinning import Retention
from phcsyncd.units import NS_PER_DAY as DAY
from tests.support.harness import SIM, settled, simulated, wait_for
from tests.support.histories import FIRST, NIC, T0, export_of, seconds, write
from tests.support.thinned_days import check_answers, names, runs_of, thin, wandering
from tests.support.timelines import new_writer, update
from tests.support.utc_histories import record, steady

YEAR = 365 * DAY


def write_days(state_dir, days, since_ns=T0):
    """Write a history for each of the days, and return each day's segments.

    Each day is a separate epoch, with stamps that no other day has.
    """
    written = []
    for day in days:
        number = last_epochs(str(state_dir)).get("nic", 0) + 1
        written.append(
            wandering(40, time_ns=since_ns + day * DAY, first=number * 40 * FIRST, epoch=number)
        )
        write(state_dir, NIC, written[-1])
    return written


def days_in(state_dir):
    """Return the days that the history covers, counted from T0."""
    return sorted({day - T0 // DAY for run in runs_of(state_dir) for day in run.days})


def answer(state_dir, segment):
    """Return the history's answer for a stamp near the start of the segment."""
    clock = phcsyncd.open_history(state_dir, "nic")
    return clock.convert_many([segment.first + 5], near_ns=segment.time_ns)[0]


def test_days_with_files_are_counted_and_each_change_is_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    days = write_days(tmp_path, [0, 10, 20, 29, 30])
    thin(tmp_path, 1, T0 + 30 * DAY)
    assert names(tmp_path) == ["2023-12-13.phch", "2023-12-14.phch", "2023.phct"]
    thin(tmp_path, 1, T0 + 30 * DAY, forget_days=3)
    assert days_in(tmp_path) == [10, 20, 29, 30]
    for segments in days[1:]:
        assert abs(answer(tmp_path, segments[9]).time_ns - segments[9].time_ns) < 1000
    thin(tmp_path, 1, T0 + 30 * DAY, forget_days=1)
    assert names(tmp_path) == ["2023-12-13.phch", "2023-12-14.phch"]
    assert [text.split()[0] for text in caplog.messages] == 3 * ["thinned"] + 2 * ["removed"]


@pytest.mark.parametrize("wrong_day", [-19_000, -400, 30, 20_000])
def test_one_start_with_a_wrong_date_loses_nothing(tmp_path, wrong_day):
    write_days(tmp_path, [0, 1, 2, 3, wrong_day])
    for day in (wrong_day, wrong_day, 3):
        thin(tmp_path, 1, T0 + day * DAY, forget_days=3)
        assert set(days_in(tmp_path)) >= {0, 1, 2, 3}


def test_epoch_numbers_go_on_after_thinning_and_after_a_wrong_date(tmp_path):
    write_days(tmp_path, [9000, 0, -9000])
    assert last_epochs(str(tmp_path))["nic"] == 3
    assert last_epochs(str(thin(tmp_path, now_ns=T0 + 30 * YEAR)))["nic"] == 3


def with_unknown_key(data):
    """Return a day file's bytes with a key of its description misspelt, and valid checksums."""
    at = data.index(b'"source"')
    start = at - at % RECORD_BYTES  # the description's second record, which is stored twice
    old = data[start : start + RECORD_BYTES]
    return data.replace(
        old, records.with_checksum(old[:48].replace(b'"source"', b'"sourcf"'), old[48])
    )


CORRUPTIONS = {
    "torn": lambda data: data[:-5],
    "empty": lambda data: b"",
    "a bad record": lambda data: data[:-500] + b"\xff" + data[-499:],
    "a bad description": lambda data: data[:60] + b"\xff" + data[61:],
    "an unknown key": with_unknown_key,
    "an unknown kind": lambda data: data + records.with_checksum(bytes(40) + b"\x88" + bytes(7), 0),
    "a newer version": lambda data: (
        records.with_checksum(data[:8] + b"\x09" + data[9:48], 0) + data[56:]
    ),
    "text": lambda data: b"notes\n" * 100,
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_a_corrupt_or_unknown_day_file_is_not_thinned(tmp_path, corrupt, caplog):
    write_days(tmp_path, range(3))
    path = tmp_path / "history/nic/2023-11-15.phch"
    path.write_bytes(corrupted := corrupt(path.read_bytes()))
    thin(tmp_path)
    assert names(tmp_path) == [path.name, "2023.phct"] and path.read_bytes() == corrupted
    assert "is kept at full detail" in caplog.text


def test_an_export_or_another_day_under_a_days_name_is_not_thinned(tmp_path):
    write_days(tmp_path, range(2))
    folder = tmp_path / "history/nic"
    (folder / "2023-11-14.phch").write_bytes(export_of(folder / "2023-11-14.phch"))
    (folder / "2023-11-15.phch").rename(folder / "2023-11-16.phch")
    assert names(thin(tmp_path)) == ["2023-11-14.phch", "2023-11-16.phch"]


def test_an_epoch_lost_in_an_emptied_day_still_makes_stamps_ambiguous(tmp_path):
    days = write_days(tmp_path, range(3))
    (tmp_path / "history/nic/2023-11-15.phch").write_bytes(b"")
    clock = phcsyncd.open_history(thin(tmp_path), "nic")
    assert clock.convert_many([days[0][3].first])[0].status == Status.AMBIGUOUS


def test_a_thinned_file_cut_between_records_is_detected_and_kept(tmp_path, caplog):
    days = write_days(tmp_path, range(4))
    path = thin(tmp_path, 2) / "history/nic/2023.phct"
    first = runs_of(path)[0]
    path.write_bytes(left := path.read_bytes()[: first.offset + first.length * RECORD_BYTES])
    thin(tmp_path)
    assert names(tmp_path) == ["2023.1.phct", "2023.phct"] and path.read_bytes() == left
    clock = phcsyncd.open_history(tmp_path, "nic")
    assert clock.convert_many([days[0][3].first])[0].status == Status.AMBIGUOUS
    assert "cut short" in caplog.text and answer(tmp_path, days[3][3]).status == Status.SETTLED


def test_a_bad_record_in_a_thinned_file_costs_only_its_own_stamps(tmp_path):
    segments = wandering(300, ppb=2000)
    path = thin(write(tmp_path, NIC, segments)) / "history/nic/2023.phct"
    [run] = runs_of(path)
    lost = list(run.segments(pytest.fail))[5]
    data = bytearray(path.read_bytes())
    data[run.offset + 5 * RECORD_BYTES + 30] ^= 1
    path.write_bytes(data)
    write_days(tmp_path, [1, 2])
    thin(tmp_path, now_ns=T0 + 3 * DAY, forget_days=2)  # a rewrite would lose data
    assert path.read_bytes().startswith(data[:-RECORD_BYTES])
    for old in segments[:60]:
        is_lost = lost.first <= old.first < lost.end
        assert answer(tmp_path, old).status == (Status.OUT_OF_RANGE if is_lost else Status.SETTLED)


def test_a_crash_at_any_step_loses_nothing(tmp_path):
    state_dir = tmp_path / "state"
    days = write_days(state_dir, range(4))
    thin(state_dir, 3)
    steps = Retention(str(state_dir)).steps(0, None, T0 + YEAR)
    copies = [shutil.copytree(state_dir, tmp_path / str(n)) for n, _ in enumerate(steps)]
    assert any("2023.phct.new" in names(copy) for copy in copies)
    for copy in copies:
        check_answers(phcsyncd.open_history(copy, "nic"), [*itertools.chain(*days)])
        year = "history/nic/2023.phct"
        assert (thin(copy) / year).read_bytes() == (state_dir / year).read_bytes()
        assert names(copy) == ["2023.phct"]


def test_a_day_that_grows_while_it_is_thinned_is_not_removed(tmp_path):
    segments = seconds(50)
    steps = Retention(str(write(tmp_path, NIC, segments[:40]))).steps(0, None, T0 + YEAR)
    next(steps)
    write(tmp_path, NIC, segments[40:])
    list(steps)
    assert names(tmp_path) == ["2023-11-14.phch"]
    check_answers(phcsyncd.open_history(thin(tmp_path), "nic"), segments)


def test_readers_that_are_open_or_opening_lose_nothing(tmp_path):
    segments = [*itertools.chain(*write_days(tmp_path, range(4)))]
    opened, listed = phcsyncd.open_history(thin(tmp_path, 2), "nic"), History(tmp_path, pytest.fail)
    thin(tmp_path)
    check_answers(opened, segments)
    assert len(listed.runs()) == 4


def test_a_reader_finds_a_years_file_that_was_made_after_it_listed_the_folder(tmp_path):
    write_days(tmp_path, range(2))
    listed = History(tmp_path, pytest.fail)
    thin(tmp_path)
    assert len(listed.runs()) == 2


def test_the_copier_writes_old_days_once_and_never_after_they_are_thinned(tmp_path):
    segments = seconds(20) + seconds(20, 2 * FIRST, T0 + DAY, epoch=2)
    writer, state_dir = new_writer(tmp_path / "run"), tmp_path / "state"
    writer.publish(update(segments), b"")

    def copy():
        copier = RingCopier(writer.timeline, str(state_dir), NIC)
        copied = copier.copy()
        copier.close()
        return copied

    assert copy() == 40
    thin(state_dir, 1)
    assert copy() == 0 and names(state_dir) == ["2023-11-15.phch", "2023.phct"]


def test_the_daemon_thins_by_default_and_removes_only_when_told(new_daemon):
    daemon, now_ns = new_daemon("history_days = 1\n" + SIM), time.time_ns()
    days = write_days(daemon.state_dir, [-4000, -400, -40, -4], now_ns // DAY * DAY)
    record(daemon.state_dir, steady(1, now_ns - 4000 * DAY) + steady(1, now_ns - 400 * DAY))
    record(daemon.state_dir, steady(1, now_ns - 40 * DAY))
    daemon.start("sim")
    wait_for(lambda: daemon.log.count("thinned") == 3)
    assert [n for n in names(daemon.state_dir) if n.endswith(".phch")] == [
        file_name(now_ns // DAY - 4)
    ]
    assert answer(daemon.state_dir, days[0][5]).status == Status.SETTLED
    assert "removed" not in daemon.log
    daemon.reload("history_days = 1\nforget_days = 1\n" + SIM)
    wait_for(lambda: daemon.log.count("removed") == 3)  # two years' files, and one day of UTC
    assert len(runs_of(daemon.state_dir / "history/nic")) == 2


def test_a_failure_to_thin_is_reported_and_recording_continues(new_daemon):
    daemon = new_daemon("history_days = 1\n" + SIM)
    write_days(daemon.state_dir, range(2))
    (obstacle := daemon.state_dir / "history/nic/2023.phct.new").mkdir()
    daemon.start("sim")
    wait_for(lambda: daemon.metrics()["history_healthy", "sim"] == 0)
    assert "can't thin" in daemon.log and "can't thin" in daemon.cli("status", status=None).stdout
    written = daemon.metrics()["history_segments_total", "sim"]
    wait_for(lambda: daemon.metrics()["history_segments_total", "sim"] > written)
    obstacle.rmdir()
    daemon.reload("history_days = 1\n" + SIM)
    wait_for(lambda: daemon.metrics()["history_healthy", "sim"] == 1)
    assert "2023.phct" in names(daemon.state_dir)


def test_a_failed_removal_is_shown_when_only_the_utc_history_is_written(new_daemon):
    utc = '[utc]\nsource = "none"\nhistory_days = 1\n'
    daemon = new_daemon("history_days = 0\nforget_days = 1\n" + SIM + utc)
    for day in (1, 2, 3):
        (daemon.state_dir / f"utc/2020-01-0{day}.phcu").mkdir(parents=True)
    daemon.start("sim")
    assert "remove old days" in wait_for(lambda: daemon.utc()["history_fault"])
    assert daemon.metrics()["utc_history_healthy",] == 0


#: An audit hook makes the opening of a file raise an error that is no OSError, while a flag exists.
FAULTY_OPEN = """
import os, sys
def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith({suffix!r}) and os.path.exists({flag!r}):
        raise RuntimeError("planted")
sys.addaudithook(hook)
"""


@pytest.mark.parametrize(
    ("suffix", "metric"),
    [(".phch", ("history_healthy", "sim")), (".phcu", ("utc_history_healthy",))],
)
def test_an_unexpected_exception_is_reported_and_the_history_thread_continues(
    new_daemon, tmp_path, suffix, metric
):
    (flag := tmp_path / "flag").touch()
    hook = FAULTY_OPEN.format(suffix=suffix, flag=str(flag))
    (tmp_path / "sitecustomize.py").write_text(hook)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    daemon = new_daemon(SIM, env={"PYTHONPATH": path}).start("sim")
    truth = simulated()
    settled(daemon.open(), truth)
    wait_for(lambda: daemon.metrics()[metric] == 0)
    assert "planted" in daemon.cli("status", status=None).stdout
    flag.unlink()
    wait_for(lambda: daemon.metrics()[metric] == 1)
    assert daemon.log.count("Traceback") == 1
    daemon.log_path.write_text("")  # the harness takes a traceback for a failure
    daemon.stop()
    assert truth.admits(phcsyncd.open_history(daemon.state_dir, "sim").convert(truth.stamp))
