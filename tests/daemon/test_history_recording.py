"""Writing the history, reading it back, and surviving corrupt files and failing disks."""

import json
import os
import signal
import time
import zlib
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd import Status
from phcsyncd.units import NS_PER_DAY
from tests.support.harness import (
    NOBODY,
    ROOT,
    SIM,
    child,
    cli,
    needs_root,
    run,
    settled,
    simulated,
    wait_for,
)
from tests.support.histories import FIRST, NIC, T0, S, export_of, seconds, time_of, write, write_nic
from tests.support.timelines import new_writer, update

SECOND = S // 4
EACH_SECOND = [FIRST + i * SECOND + 5 for i in range(100)]


def day_file(folder, name="nic"):
    """Return the path of a clock's newest day file."""
    return max((folder / "history" / name).iterdir())


def statuses(path, stamps=EACH_SECOND):
    """Convert the stamps from a history, check each time given, and return the statuses."""
    times = phcsyncd.open_history(path, "nic").convert_many(stamps)
    assert all(
        t.time_ns == time_of(s) for s, t in zip(stamps, times, strict=True) if t.status.has_time
    )
    return list(times.status)


@needs_root
def test_every_route_gives_the_same_answers_across_a_restart_and_a_kill(
    new_daemon, check_every_route
):
    daemon, truths = new_daemon(), []
    for number in (signal.SIGTERM, signal.SIGKILL, None):
        daemon.start("sim")
        truths += [simulated() for _ in range(100) if not time.sleep(0.01)]
        if number:
            daemon.stop(number)
            truths.append(simulated())
    check_every_route(daemon, "sim", truths)
    stamps = [truth.stamp for truth in truths]
    answers = daemon.open().convert_many(stamps)
    daemon.stop()
    daemon.cli("history", "export", "--output", daemon.folder / "export")

    def read_both():
        for path in (daemon.state_dir, daemon.folder / "export"):
            assert phcsyncd.open_history(path, "sim").convert_many(stamps) == answers

    read_both()
    with child(read_both, user=NOBODY):
        pass
    [info] = json.loads(daemon.cli("history", "info", "--json").stdout)["clocks"]
    assert (info["clock"], info["source"], info["events"]) == ("sim", "simulated", {"restart": 2})


def test_a_version_1_history_still_opens():
    """The file was written once, by `write_nic`.

    It stands for users' files, so never rewrite it.
    """
    path = ROOT / "tests/data/history-v1.phch"
    assert statuses(path) == [Status.SETTLED] * 100
    with phcsyncd.open_history(path, "nic") as clock:
        assert clock.convert(FIRST) == phcsyncd.Time(1_700_000_000_123_456_789, 100, 1, 1)
        assert (
            clock.convert(FIRST, to="tai").time_ns
            == clock.convert(FIRST, to="phc").time_ns
            == T0 + 37 * S
        )


def test_a_stamp_that_fits_two_boots_is_ambiguous_until_near_is_given(tmp_path):
    write(tmp_path, NIC, seconds(100))
    write(tmp_path, NIC._replace(boot_id="boot-b"), seconds(10, time_ns=T0 + NS_PER_DAY))
    # In the day between them, another boot may have shown all of the first one's values.
    assert statuses(tmp_path) == [Status.AMBIGUOUS] * 100
    convert = ["convert", "--clock", "nic", "--history", tmp_path, FIRST]
    assert "--near" in cli(*convert, status=3).stderr
    assert "2023-11-14T22:13:20.123456789Z" in cli(*convert, "--near", "2023-11-14T22:13").stdout
    assert "2023-11-15T22:13:20.123456789Z" in cli(*convert, "--near", "2023-11-15T22:14").stdout
    assert "ambiguous" in cli(*convert, "--near", "2023-11-15T12:00", status=3).stdout


def test_an_ordered_file_converts_whole_across_wraps_and_a_hole_from_one_near(tmp_path):
    narrow = NIC._replace(stamp_bits=32, wrap_bits=32)  # it wraps every 17 s
    write(tmp_path, narrow, seconds(100)[:40] + seconds(100)[65:])
    positions = range(FIRST, FIRST + 100 * SECOND, SECOND // 500)
    text = "".join(f"{position % 2**32}\n" for position in positions)
    convert = ["convert", "--clock", "nic", "--history", tmp_path, "--input", "-"]
    assert "--near 2023-11-14T22:13:20.1" in cli(*convert, input=text, status=1).stderr
    rows = cli(
        *convert, "--near", T0 // S + 3, "--until", T0 // S + 101, input=text, status=3
    ).stdout.splitlines()[1:]
    expected = ["" if 40 <= (p - FIRST) // SECOND < 65 else str(time_of(p)) for p in positions]
    assert [row.split(",")[1] for row in rows] == expected


def test_each_damaged_record_costs_only_itself_and_is_named(tmp_path, caplog):
    path = day_file(write(tmp_path, NIC, seconds(100)))
    good = path.read_bytes()
    first_segment = len(good) // 56 - 100
    for number in range(len(good) // 56):
        data = bytearray(good)
        data[number * 56 + number % 56] ^= 0x10
        path.write_bytes(data)
        caplog.clear()
        lost = [i for i, status in enumerate(statuses(tmp_path)) if status != Status.SETTLED]
        assert lost == ([number - first_segment] if number >= first_segment else [])
        assert not lost or f"{path}: record {number} is damaged" in caplog.text
    assert f"record {number} is damaged" in cli("history", "info", "--history", tmp_path).stderr


def test_a_torn_tail_is_reported_and_new_records_follow_it(tmp_path, caplog):
    path = day_file(write(tmp_path, NIC, seconds(50)))
    os.truncate(path, path.stat().st_size - 20)
    assert statuses(tmp_path).count(Status.SETTLED) == 49 and "torn" in caplog.text
    before = path.read_bytes()
    write(tmp_path, NIC, seconds(100)[49:])
    assert statuses(tmp_path) == [Status.SETTLED] * 100 and path.read_bytes().startswith(before)


def test_a_run_that_lost_its_whole_description_still_converts(tmp_path):
    path = day_file(write(tmp_path, NIC, seconds(100)))
    path.write_bytes(bytes(20 * 56) + path.read_bytes()[20 * 56 :])
    assert statuses(tmp_path).count(Status.SETTLED) > 80


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, 12_000), st.binary(max_size=200), st.integers(0, 200)), max_size=4
    )
)
def test_no_damage_gives_a_wrong_time_or_a_crash(tmp_path_factory, edits):
    data = bytearray((ROOT / "tests/data/history-v1.phch").read_bytes())
    for at, new, length in edits:
        data[at : at + length] = new
    path = tmp_path_factory.mktemp("history") / "file"
    path.write_bytes(data)
    # Each second of `nic` is a record, after the file's header and two copies of four more.
    intact = min((at for at, _, _ in edits), default=len(data)) // 56 - 9
    try:
        got = statuses(path)
    except phcsyncd.Error:
        assert intact <= 0
    else:
        assert set(got) <= {Status.SETTLED, Status.OUT_OF_RANGE}
        assert set(got[: max(intact, 0)]) <= {Status.SETTLED}


def test_a_file_that_is_no_history_or_has_a_newer_version_is_refused(tmp_path):
    (tmp_path / "text").write_text("stamp\n1\n" * 50)
    header = bytearray((ROOT / "tests/data/history-v1.phch").read_bytes()[:52])
    header[8] = 3
    (tmp_path / "later").write_bytes(header + zlib.crc32(header).to_bytes(4, "little"))
    for name, cause in (
        ("text", "not a phcsyncd history"),
        ("later", "upgrade"),
        ("none", "No such file"),
    ):
        with pytest.raises(phcsyncd.Unavailable, match=cause):
            phcsyncd.open_history(tmp_path / name, "nic")
    with pytest.raises(phcsyncd.NoSuchClock, match=r"nic, nic\.phc"):
        phcsyncd.open_history(write_nic(tmp_path), "other")


def test_history_follows_the_device_and_not_its_name(tmp_path):
    other = NIC._replace(identity="0000:04:00.0/cycles")
    write(tmp_path, other, seconds(100, time_ns=T0 - 1000 * S))
    write(tmp_path, NIC._replace(clock="mlx5_0"), seconds(100)[:60])
    write(tmp_path, NIC, seconds(100)[40:])
    assert statuses(tmp_path) == [Status.SETTLED] * 100


def test_export_takes_a_span_and_plot_draws(tmp_path):
    where = ["--history", write_nic(tmp_path)]
    span = ["--since", T0 + 10 * S + 5, "--until", T0 + 19 * S + 5]
    cli("history", "export", *where, *span, "--output", tmp_path / "part")
    assert [i for i, s in enumerate(statuses(tmp_path / "part")) if s == Status.SETTLED] == list(
        range(10, 20)
    )
    cli(
        "history",
        "export",
        *where,
        "--since",
        "2030-01-01",
        "--output",
        tmp_path / "empty",
        status=1,
    )
    cli("history", "export", *where, "--output", day_file(tmp_path), status=1)
    assert not (tmp_path / "empty").exists()

    cli("history", "plot", *where, "--output", tmp_path / "a.png")
    cli("history", "plot", *where, "--clock", "nic", "--output", tmp_path / "a.svg")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")


def test_history_days_0_writes_nothing(new_daemon):
    daemon = new_daemon("history_days = 0\n" + SIM).start("sim")
    settled(daemon.open(), simulated())
    assert not daemon.state_dir.exists()


@needs_root
@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_failing_disk_is_reported_and_the_history_catches_up_after_repair(new_daemon, fault):
    """The disk is a tmpfs that only the daemon's own mount namespace has."""
    mount = 'mkdir "$0" && mount -t tmpfs -o size=64k tmpfs "$0" && '
    mount += (
        '{ head -c 1M /dev/zero > "$0/filler"; true; }'
        if fault == "full"
        else 'mount -o remount,ro "$0"'
    )
    daemon = new_daemon()
    daemon.command = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'{mount} && exec "$@"',
        daemon.state_dir,
        *daemon.command,
    ]
    truth = daemon.start("sim") and simulated()
    answer = settled(daemon.open(), truth)
    wait_for(lambda: daemon.metrics()["history_errors_total", "sim"] >= 2)
    assert daemon.metrics()["history_healthy", "sim"] == 0
    assert "can't write the history" in daemon.cli("status").stdout
    assert daemon.log.count("can't write the history") == 1

    run(
        "nsenter",
        "--mount",
        "-t",
        daemon.process.pid,
        "mount",
        "-o",
        "remount,rw,size=4m",
        daemon.state_dir,
    )
    wait_for(lambda: daemon.metrics()["history_healthy", "sim"] == 1)
    with phcsyncd.open_history(
        f"/proc/{daemon.process.pid}/root{daemon.state_dir}", "sim"
    ) as history:
        assert history.convert(truth.stamp) == answer


@pytest.mark.parametrize(
    ("since_midnight_s", "expected_s"), [(5, [36, 36, 36, 37]), (-1, [None, 36, 36, 37])]
)
def test_tai_is_the_same_by_every_route(tmp_path, since_midnight_s, expected_s):
    """The kernel's TAI offset is unset at first, then set wrongly, and then corrected."""
    start_ns, offsets_s = (19_000 * 86_400 + since_midnight_s) * S, [0, 0, 36, 37]
    segments = [
        segment._replace(tai_offset_s=offset_s)
        for segment, offset_s in zip(seconds(4, time_ns=start_ns), offsets_s, strict=True)
    ]
    new_writer(tmp_path, name="nic").publish(update(segments))
    state_dir = write(tmp_path / "state", NIC, segments)
    for i, (segment, offset_s) in enumerate(zip(segments, expected_s, strict=True)):
        (tmp_path / f"{i}").write_bytes(export_of(state_dir))
        only_ns = range(segment.time_ns + 1, segment.time_ns + 2)
        (tmp_path / f"{i}-only").write_bytes(export_of(state_dir, only_ns))
        paths = state_dir, tmp_path / f"{i}", tmp_path / f"{i}-only"
        clocks = [phcsyncd.open_history(path, "nic") for path in paths]
        expected_ns = segment.time_ns + offset_s * S if offset_s else phcsyncd.NO_TIME
        for clock in [phcsyncd.open("nic", runtime_dir=tmp_path), *clocks]:
            assert clock.convert_many([segment.first], to="tai")[0].time_ns == expected_ns
