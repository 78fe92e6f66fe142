"""A corrupt history loses only the answers of its corrupt records, and never gives a wrong time."""

import os
import resource
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.history.records import SegmentWriter
from phcsyncd.reader.history import HELD_FILES
from phcsyncd.units import NS_PER_DAY
from tests.support.harness import COMMAND, cli, settled, simulated, wait_for
from tests.support.histories import (
    FIRST,
    NIC,
    T0,
    S,
    as_day_file,
    export_of,
    seconds,
    time_of,
    write,
)

RECORD_BYTES = 56
COUNTS_PER_S = S // 4
#: A 32-bit counter, which wraps every 17 s.
NARROW = NIC._replace(stamp_bits=32, wrap_bits=32)


def stamp_at(second):
    """Return a stamp from just after the start of that second of the history."""
    return FIRST + second * COUNTS_PER_S + 5


def day_files(state_dir, name="nic"):
    """Return a clock's day files, oldest first."""
    return sorted((state_dir / "history" / name).glob("*.phch"))


def zero(path, start, length):
    """Overwrite part of a file with zeros. A day file's segments begin at its tenth record."""
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(length))


def answered_seconds(clock, count, is_near=False, bits=48):
    """Return which of the first `count` seconds get a time, and assert that each time is true."""
    found = []
    for second in range(count):
        stamp = stamp_at(second)
        near_ns = time_of(stamp) + S if is_near else None
        [answer] = clock.convert_many([stamp % 2**bits], near_ns=near_ns)
        assert answer.time_ns in (time_of(stamp), phcsyncd.NO_TIME)
        found += [second] * answer.status.has_time
    return found


def open_nic(path):
    """Open the clock "nic" in a history."""
    return phcsyncd.open_history(path, "nic")


def write_days(state_dir, count):
    """Record one second on each of `count` days, in one epoch, and return a stamp from each."""
    for day in range(count):
        segments = seconds(1, FIRST + day * NS_PER_DAY // 4, T0 + day * NS_PER_DAY)
        write(state_dir, NIC._replace(stamp_bits=64, wrap_bits=64), segments)
    return [FIRST + day * NS_PER_DAY // 4 for day in range(count)]


@pytest.mark.parametrize("bits", [32, 41])
def test_a_run_with_no_description_is_never_a_wrap_off(tmp_path, bits):
    """The positions begin in the first wrap, so each later stamp equals a position in that wrap."""
    description, count_ns = NIC._replace(stamp_bits=61, wrap_bits=bits), 4 if bits == 32 else 1
    segments = seconds(100 if bits == 32 else 5000, 5, count_ns=count_ns)
    [path] = day_files(write(tmp_path, description, segments))
    zero(path, 0, 9 * RECORD_BYTES)
    clock = open_nic(tmp_path)
    for segment in segments[::7]:
        # mlx5's stamps have bits above the wrap, which positions don't share.
        stamp = segment.first % 2**32 if bits == 32 else segment.first + 2**41
        for near_ns in (None, segment.time_ns):
            [answer] = clock.convert_many([stamp], near_ns=near_ns)
            assert answer.time_ns in (segment.time_ns, phcsyncd.NO_TIME)


def test_a_description_is_borrowed_from_the_same_epochs_next_run(tmp_path):
    write(tmp_path, NARROW, seconds(100)[:60])
    [path] = day_files(write(tmp_path, NARROW, seconds(100)[60:]))
    zero(path, 0, 9 * RECORD_BYTES)
    assert answered_seconds(open_nic(tmp_path), 100, is_near=True, bits=32) == list(range(100))


def test_an_export_with_a_zeroed_start_keeps_the_rest(tmp_path):
    data = export_of(write(tmp_path, NARROW, seconds(100)))
    (tmp_path / "export").write_bytes(bytes(4096) + data[4096:])
    assert answered_seconds(open_nic(tmp_path / "export"), 100, is_near=True, bits=32)[-35:] == [
        *range(65, 100)
    ]


@pytest.mark.parametrize("length", [1, 512, 16384, 3_000_000])
def test_the_writer_appends_to_a_zeroed_file_of_any_length(tmp_path, length):
    [path] = day_files(write(tmp_path, NIC, seconds(10)))
    path.write_bytes(bytes(length))
    write(tmp_path, NIC, seconds(100)[10:])
    assert (
        answered_seconds(open_nic(tmp_path), 100)
        == answered_seconds(open_nic(path), 100)
        == list(range(10, 100))
    )


@pytest.mark.parametrize("corruption", ["torn", "zeroed end", "zeroed start"])
def test_stamps_of_a_lost_wrap_are_not_given_the_time_of_another_wrap(tmp_path, corruption):
    [path] = day_files(write(tmp_path, NARROW, seconds(30)))
    if corruption == "torn":
        os.truncate(path, (9 + 10) * RECORD_BYTES + 1)
    else:
        zero(path, (9 + 10 * (corruption == "zeroed end")) * RECORD_BYTES, 20 * RECORD_BYTES)
    kept = range(20, 30) if corruption == "zeroed start" else range(10)
    (tmp_path / "export").write_bytes(export_of(tmp_path))
    for clock in open_nic(tmp_path), open_nic(tmp_path / "export"):
        assert answered_seconds(clock, 30, bits=32) == []
        assert answered_seconds(clock, 30, is_near=True, bits=32) == list(kept)


def test_lost_records_still_make_stamps_ambiguous_after_some_are_rewritten(tmp_path):
    [path] = day_files(write(tmp_path, NARROW, seconds(30)))
    zero(path, 9 * RECORD_BYTES, 25 * RECORD_BYTES)
    clock = open_nic(write(tmp_path, NARROW, seconds(30)[20:25]))
    assert answered_seconds(clock, 30, bits=32) == []
    assert answered_seconds(clock, 30, is_near=True, bits=32) == list(range(20, 30))


def test_stamps_of_a_lost_boot_are_not_given_the_time_of_another_boot(tmp_path):
    for boot in range(3):
        segments = seconds(
            10, FIRST + boot * 5 * COUNTS_PER_S, T0 + boot * NS_PER_DAY, epoch=boot + 1
        )
        write(tmp_path, NIC._replace(boot_id=f"boot-{boot}"), segments)
    day_files(tmp_path)[1].write_bytes(b"")
    clock, stamp = open_nic(tmp_path), stamp_at(7)
    for near_ns in (None, T0 + NS_PER_DAY):
        assert clock.convert_many([stamp], near_ns=near_ns)[0].status == Status.AMBIGUOUS
    assert clock.convert(stamp, near_ns=T0).time_ns == time_of(stamp)


@pytest.mark.parametrize("day", range(3))
@pytest.mark.parametrize("corruption", ["emptied", "zeroed", "moved"])
def test_a_lost_day_does_not_affect_other_days(tmp_path, day, corruption):
    stamps = write_days(tmp_path, 3)
    path = day_files(tmp_path)[day]
    path.write_bytes(bytes(path.stat().st_size * (corruption == "zeroed")))
    if corruption == "moved":
        path.unlink()
    expected = [phcsyncd.NO_TIME if i == day else time_of(s) for i, s in enumerate(stamps)]
    assert list(open_nic(tmp_path).convert_many(stamps).time_ns) == expected


@pytest.mark.parametrize("count", [100, 3000])
@pytest.mark.parametrize("maker", ["export", "day file"])
@pytest.mark.parametrize("how", ["twice", "overlapping", "backwards", "torn", "adjoining"])
def test_concatenated_files_read_as_one_history(tmp_path, count, maker, how):
    whole, half = seconds(count), count // 2

    def part(name, segments):
        data = as_day_file(tmp_path / name, NIC, segments)
        return export_of(tmp_path / name) if maker == "export" else data

    first, second = {
        "twice": (whole, whole),
        "overlapping": (whole[: half + 9], whole[half:]),
        "backwards": (whole[half:], whole[: half + 9]),
        "torn": (whole[: half + 9], whole[half:]),
        "adjoining": (whole[:half], whole[half:]),
    }[how]
    path = tmp_path / ("joined" if maker == "export" else "2023-11-14.phch")
    path.write_bytes(part("a", first)[: -150 if how == "torn" else None] + part("b", second))
    (tmp_path / "again").write_bytes(export_of(path))
    stamps = [stamp_at(second) for second in range(count)]
    for clock in open_nic(path), open_nic(tmp_path / "again"):
        assert list(clock.convert_many(stamps).time_ns) == list(map(time_of, stamps))
    assert (tmp_path / "again").stat().st_size < (count + 60) * RECORD_BYTES


def test_a_complete_copy_repairs_a_truncated_copy(tmp_path):
    write(tmp_path, NIC, seconds(50))
    later = seconds(50, FIRST + 900 * COUNTS_PER_S, T0 + 900 * S, epoch=2)
    data = export_of(write(tmp_path, NIC._replace(boot_id="boot-b"), later))
    (tmp_path / "joined").write_bytes(data[:2000] + data)
    times = open_nic(tmp_path / "joined").convert_many(
        map(stamp_at, [*range(50), *range(900, 950)])
    )
    assert set(times.status) == {Status.SETTLED}


def test_two_copies_with_different_corrupt_records_repair_each_other(tmp_path):
    data = bytearray(export_of(write(tmp_path, NIC, seconds(100))) * 2)
    for number in (30, len(data) // RECORD_BYTES - 30):
        data[number * RECORD_BYTES] ^= 1
    (tmp_path / "joined").write_bytes(data)
    for is_near in (False, True):
        assert answered_seconds(open_nic(tmp_path / "joined"), 100, is_near) == list(range(100))
    assert (
        '"segments": 100'
        in cli("history", "info", "--json", "--history", tmp_path / "joined").stdout
    )


@pytest.mark.parametrize("corruption", ["emptied", "cut", "written over", "moved", "replaced"])
def test_a_file_that_changes_while_open_gives_true_times_or_a_warning(tmp_path, caplog, corruption):
    [path] = day_files(write(tmp_path, NIC, seconds(1000)))
    other = as_day_file(tmp_path / "other", NIC, seconds(1000, time_ns=T0 + 5))
    clock = open_nic(tmp_path)
    if corruption in ("emptied", "cut"):
        os.truncate(path, (9 + 500) * RECORD_BYTES * (corruption == "cut"))
    else:
        if corruption != "written over":
            path.rename(tmp_path / "moved")
        if corruption != "moved":
            path.write_bytes(other)
    # The reader has cached the first segment.
    count = {"emptied": 1, "written over": 1, "cut": 500}.get(corruption, 1000)
    assert answered_seconds(clock, 1000) == list(range(count))
    assert (str(path) in caplog.text) == (count < 1000)


@pytest.mark.slow
def test_convert_warns_and_does_not_crash_when_its_export_is_emptied(tmp_path):
    (export := tmp_path / "export").write_bytes(export_of(write(tmp_path, NIC, seconds(1000))))
    command = [*COMMAND, "convert", "--clock", "nic", "--history", export, "--input", "-"]
    command += ["--output", tmp_path / "out.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(f"{stamp_at(5)}\n".encode() * 200_000)
        os.truncate(export, 0)
        _, errors = process.communicate(f"{stamp_at(900)}\n".encode())
    assert process.returncode == 3 and b"emptied" in errors


@pytest.mark.parametrize("corruption", ["emptied", "cut", "zeroed", "moved", "replaced"])
def test_the_writer_detects_that_its_file_was_altered_or_moved(tmp_path, corruption):
    files = SegmentWriter(str(tmp_path), NIC)
    files.append(seconds(5))
    [path] = day_files(tmp_path)
    data = path.read_bytes()
    if corruption in ("moved", "replaced"):
        path.rename(tmp_path / "moved")
    if corruption != "moved":
        path.write_bytes(
            {"emptied": b"", "cut": data[:-RECORD_BYTES], "zeroed": bytes(len(data))}.get(
                corruption, data
            )
        )
    with pytest.raises(OSError, match="the day's file was"):
        files.append(seconds(6)[5:])
    files.close()


@pytest.mark.slow
def test_the_daemon_rewrites_segments_that_its_file_lost(new_daemon):
    daemon = new_daemon().start("sim")
    truths = []

    def answers():
        try:
            history = phcsyncd.open_history(daemon.state_dir, "sim")
        except phcsyncd.NoSuchClock:
            return []
        return list(history.convert_many([truth.stamp for truth in truths]))

    for corruption in (
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size - 3 * RECORD_BYTES - 5),
        lambda path: path.rename(daemon.folder / "moved"),
    ):
        truths.append(simulated())
        expected = [settled(daemon.open(), truth) for truth in truths]
        wait_for(lambda expected=expected: answers() == expected)
        corruption(day_files(daemon.state_dir, "sim")[-1])
        wait_for(lambda expected=expected: answers() == expected)


def test_a_long_history_needs_few_descriptors_and_no_mappings(tmp_path):
    stamps = write_days(tmp_path, 100)
    before = len(os.listdir("/proc/self/fd"))
    with open_nic(tmp_path) as clock:
        assert list(clock.convert_many(stamps).time_ns) == list(map(time_of, stamps))
        assert len(os.listdir("/proc/self/fd")) <= before + HELD_FILES
        with open("/proc/self/maps") as maps:
            assert ".phch" not in maps.read()
    assert len(os.listdir("/proc/self/fd")) <= before

    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))

    shutil.copytree(tmp_path / "history/nic", tmp_path / "copy")
    for args in (["info"], ["export", "--output", tmp_path / "export"]):
        cli("history", *args, "--history", tmp_path / "copy", preexec_fn=limit_descriptors)


def test_threads_sharing_a_history_get_correct_times(tmp_path):
    clock = open_nic(write(tmp_path, NIC, seconds(3000)))
    batches = [[stamp_at(i * step % 3000) for i in range(5000)] for step in (1, 7, 331, 1999)]
    with ThreadPoolExecutor(4) as pool:
        for stamps, times in zip(batches, pool.map(clock.convert_many, batches), strict=True):
            assert list(times.time_ns) == list(map(time_of, stamps))
