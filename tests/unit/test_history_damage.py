"""A damaged history costs only what was damaged, and never gives a wrong time."""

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

RECORD = 56
SECOND = S // 4
#: It wraps every 17 s.
NARROW = NIC._replace(stamp_bits=32, wrap_bits=32)


def stamp_at(second):
    return FIRST + second * SECOND + 5


def day_files(state_dir, name="nic"):
    return sorted((state_dir / "history" / name).glob("*.phch"))


def zero(path, start, length):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(length))


def timed(clock, count, is_near=False, bits=48):
    """The seconds that get a time, which must be the true one."""
    found = []
    for second in range(count):
        stamp = stamp_at(second)
        near_ns = time_of(stamp) + S if is_near else None
        [answer] = clock.convert_many([stamp % 2**bits], near_ns=near_ns)
        assert answer.time_ns in (time_of(stamp), phcsyncd.NO_TIME)
        found += [second] * answer.status.has_time
    return found


def opened(path):
    return phcsyncd.open_history(path, "nic")


def write_days(state_dir, count):
    """The first second of each, in one epoch. Returns a stamp from each."""
    for day in range(count):
        segments = seconds(1, FIRST + day * NS_PER_DAY // 4, T0 + day * NS_PER_DAY)
        write(state_dir, NIC._replace(stamp_bits=64, wrap_bits=64), segments)
    return [FIRST + day * NS_PER_DAY // 4 for day in range(count)]


@pytest.mark.parametrize("bits", [32, 41])
def test_a_run_with_no_description_is_never_a_wrap_off(tmp_path, bits):
    """The positions begin in the first wrap, so each stamp equals one from there."""
    about, count_ns = NIC._replace(stamp_bits=61, wrap_bits=bits), 4 if bits == 32 else 1
    segments = seconds(100 if bits == 32 else 5000, 5, count_ns=count_ns)
    [path] = day_files(write(tmp_path, about, segments))
    zero(path, 0, 9 * RECORD)
    clock = opened(tmp_path)
    for segment in segments[::7]:
        # mlx5's stamps have bits above the wrap, which positions don't share.
        stamp = segment.first % 2**32 if bits == 32 else segment.first + 2**41
        for near_ns in (None, segment.time_ns):
            [answer] = clock.convert_many([stamp], near_ns=near_ns)
            assert answer.time_ns in (segment.time_ns, phcsyncd.NO_TIME)


def test_a_description_is_borrowed_from_the_same_epochs_next_run(tmp_path):
    write(tmp_path, NARROW, seconds(100)[:60])
    [path] = day_files(write(tmp_path, NARROW, seconds(100)[60:]))
    zero(path, 0, 9 * RECORD)
    assert timed(opened(tmp_path), 100, is_near=True, bits=32) == list(range(100))


def test_an_export_with_a_zeroed_start_keeps_the_rest(tmp_path):
    data = export_of(write(tmp_path, NARROW, seconds(100)))
    (tmp_path / "export").write_bytes(bytes(4096) + data[4096:])
    assert timed(opened(tmp_path / "export"), 100, is_near=True, bits=32)[-35:] == [*range(65, 100)]


@pytest.mark.parametrize("length", [1, 512, 16384, 3_000_000])
def test_the_daemon_writes_on_after_any_number_of_zeros(tmp_path, length):
    [path] = day_files(write(tmp_path, NIC, seconds(10)))
    path.write_bytes(bytes(length))
    write(tmp_path, NIC, seconds(100)[10:])
    assert timed(opened(tmp_path), 100) == timed(opened(path), 100) == list(range(10, 100))


@pytest.mark.parametrize("harm", ["torn", "zeroed end", "zeroed start"])
def test_a_lost_wrap_does_not_leave_its_stamps_to_another(tmp_path, harm):
    [path] = day_files(write(tmp_path, NARROW, seconds(30)))
    if harm == "torn":
        os.truncate(path, (9 + 10) * RECORD + 1)
    else:
        zero(path, (9 + 10 * (harm == "zeroed end")) * RECORD, 20 * RECORD)
    kept = range(20, 30) if harm == "zeroed start" else range(10)
    (tmp_path / "export").write_bytes(export_of(tmp_path))
    for clock in opened(tmp_path), opened(tmp_path / "export"):
        assert timed(clock, 30, bits=32) == []
        assert timed(clock, 30, is_near=True, bits=32) == list(kept)


def test_a_loss_still_counts_when_a_part_of_it_is_written_again(tmp_path):
    [path] = day_files(write(tmp_path, NARROW, seconds(30)))
    zero(path, 9 * RECORD, 25 * RECORD)
    clock = opened(write(tmp_path, NARROW, seconds(30)[20:25]))
    assert timed(clock, 30, bits=32) == []
    assert timed(clock, 30, is_near=True, bits=32) == list(range(20, 30))


def test_a_lost_boot_does_not_leave_its_stamps_to_another(tmp_path):
    for boot in range(3):
        segments = seconds(10, FIRST + boot * 5 * SECOND, T0 + boot * NS_PER_DAY, epoch=boot + 1)
        write(tmp_path, NIC._replace(boot_id=f"boot-{boot}"), segments)
    day_files(tmp_path)[1].write_bytes(b"")
    clock, stamp = opened(tmp_path), stamp_at(7)
    for near_ns in (None, T0 + NS_PER_DAY):
        assert clock.convert_many([stamp], near_ns=near_ns)[0].status == Status.AMBIGUOUS
    assert clock.convert(stamp, near_ns=T0).time_ns == time_of(stamp)


@pytest.mark.parametrize("day", range(3))
@pytest.mark.parametrize("harm", ["emptied", "zeroed", "moved"])
def test_a_lost_day_costs_no_other(tmp_path, day, harm):
    stamps = write_days(tmp_path, 3)
    path = day_files(tmp_path)[day]
    path.write_bytes(bytes(path.stat().st_size * (harm == "zeroed")))
    if harm == "moved":
        path.unlink()
    expected = [phcsyncd.NO_TIME if i == day else time_of(s) for i, s in enumerate(stamps)]
    assert list(opened(tmp_path).convert_many(stamps).time_ns) == expected


@pytest.mark.parametrize("count", [100, 3000])
@pytest.mark.parametrize("maker", ["export", "day file"])
@pytest.mark.parametrize("how", ["twice", "overlapping", "backwards", "torn", "adjoining"])
def test_joined_files_read_as_one(tmp_path, count, maker, how):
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
    for clock in opened(path), opened(tmp_path / "again"):
        assert list(clock.convert_many(stamps).time_ns) == list(map(time_of, stamps))
    assert (tmp_path / "again").stat().st_size < (count + 60) * RECORD


def test_a_whole_copy_makes_good_a_torn_one(tmp_path):
    write(tmp_path, NIC, seconds(50))
    later = seconds(50, FIRST + 900 * SECOND, T0 + 900 * S, epoch=2)
    data = export_of(write(tmp_path, NIC._replace(boot_id="boot-b"), later))
    (tmp_path / "joined").write_bytes(data[:2000] + data)
    times = opened(tmp_path / "joined").convert_many(map(stamp_at, [*range(50), *range(900, 950)]))
    assert set(times.status) == {Status.SETTLED}


def test_one_copy_mends_another(tmp_path):
    data = bytearray(export_of(write(tmp_path, NIC, seconds(100))) * 2)
    for number in (30, len(data) // RECORD - 30):
        data[number * RECORD] ^= 1
    (tmp_path / "joined").write_bytes(data)
    for is_near in (False, True):
        assert timed(opened(tmp_path / "joined"), 100, is_near) == list(range(100))
    assert (
        '"segments": 100'
        in cli("history", "info", "--json", "--history", tmp_path / "joined").stdout
    )


@pytest.mark.parametrize("harm", ["emptied", "cut", "written over", "moved", "replaced"])
def test_a_file_may_change_under_a_reader(tmp_path, caplog, harm):
    [path] = day_files(write(tmp_path, NIC, seconds(1000)))
    other = as_day_file(tmp_path / "other", NIC, seconds(1000, time_ns=T0 + 5))
    clock = opened(tmp_path)
    if harm in ("emptied", "cut"):
        os.truncate(path, (9 + 500) * RECORD * (harm == "cut"))
    else:
        if harm != "written over":
            path.rename(tmp_path / "moved")
        if harm != "moved":
            path.write_bytes(other)
    # The reader has kept the first segment.
    count = {"emptied": 1, "written over": 1, "cut": 500}.get(harm, 1000)
    assert timed(clock, 1000) == list(range(count))
    assert (str(path) in caplog.text) == (count < 1000)


@pytest.mark.slow
def test_an_export_that_is_emptied_under_a_command_is_no_crash(tmp_path):
    (export := tmp_path / "export").write_bytes(export_of(write(tmp_path, NIC, seconds(1000))))
    command = [*COMMAND, "convert", "--clock", "nic", "--history", export, "--input", "-"]
    command += ["--output", tmp_path / "out.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(f"{stamp_at(5)}\n".encode() * 200_000)
        os.truncate(export, 0)
        _, errors = process.communicate(f"{stamp_at(900)}\n".encode())
    assert process.returncode == 3 and b"emptied" in errors


@pytest.mark.parametrize("harm", ["emptied", "cut", "zeroed", "moved", "replaced"])
def test_the_writer_notices_what_is_done_to_its_file(tmp_path, harm):
    files = SegmentWriter(str(tmp_path), NIC)
    files.append(seconds(5))
    [path] = day_files(tmp_path)
    data = path.read_bytes()
    if harm in ("moved", "replaced"):
        path.rename(tmp_path / "moved")
    if harm != "moved":
        path.write_bytes(
            {"emptied": b"", "cut": data[:-RECORD], "zeroed": bytes(len(data))}.get(harm, data)
        )
    with pytest.raises(OSError, match="the day's file was"):
        files.append(seconds(6)[5:])
    files.close()


@pytest.mark.slow
def test_the_daemon_writes_again_what_its_file_lost(new_daemon):
    daemon = new_daemon().start("sim")
    truths = []

    def answers():
        try:
            history = phcsyncd.open_history(daemon.state_dir, "sim")
        except phcsyncd.NoSuchClock:
            return []
        return list(history.convert_many([truth.stamp for truth in truths]))

    for harm in (
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size - 3 * RECORD - 5),
        lambda path: path.rename(daemon.folder / "moved"),
    ):
        truths.append(simulated())
        expected = [settled(daemon.open(), truth) for truth in truths]
        wait_for(lambda expected=expected: answers() == expected)
        harm(day_files(daemon.state_dir, "sim")[-1])
        wait_for(lambda expected=expected: answers() == expected)


def test_a_long_history_needs_few_descriptors_and_no_mappings(tmp_path):
    stamps = write_days(tmp_path, 100)
    before = len(os.listdir("/proc/self/fd"))
    with opened(tmp_path) as clock:
        assert list(clock.convert_many(stamps).time_ns) == list(map(time_of, stamps))
        assert len(os.listdir("/proc/self/fd")) <= before + HELD_FILES
        with open("/proc/self/maps") as maps:
            assert ".phch" not in maps.read()
    assert len(os.listdir("/proc/self/fd")) <= before

    def few():
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))

    shutil.copytree(tmp_path / "history/nic", tmp_path / "copy")
    for args in (["info"], ["export", "--output", tmp_path / "export"]):
        cli("history", *args, "--history", tmp_path / "copy", preexec_fn=few)


def test_threads_share_a_history(tmp_path):
    clock = opened(write(tmp_path, NIC, seconds(3000)))
    batches = [[stamp_at(i * step % 3000) for i in range(5000)] for step in (1, 7, 331, 1999)]
    with ThreadPoolExecutor(4) as pool:
        for stamps, times in zip(batches, pool.map(clock.convert_many, batches), strict=True):
            assert list(times.time_ns) == list(map(time_of, stamps))
