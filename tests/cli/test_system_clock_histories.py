"""The system's own clocks in a history: as evidence for an audit, and across boots and machines."""

import hashlib
import os

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.history.catalogue import History
from phcsyncd.history.resolver import select_hosts
from phcsyncd.reports.audit_inputs import InputHasher
from tests.support.harness import cli
from tests.support.histories import NIC, seconds, write
from tests.support.utc_histories import DAY, record
from tests.support.utc_scenarios import T0, UNKNOWN, US, S, UtcHistoryBuilder, history_report

MONOTONIC = NIC._replace(
    clock="system.monotonic",
    identity="CLOCK_MONOTONIC",
    source="system",
    khz=10**6,
    stamp_bits=64,
    wrap_bits=64,
    host="h",
)
MIDNIGHT = T0 // DAY * DAY


def monotonic(state_dir, count, time_ns=T0, **fields):
    return write(state_dir, MONOTONIC._replace(**fields), seconds(count, 20 * S, time_ns, 1))


def exported(state_dir, *options):
    path = state_dir.with_suffix(".phch")
    cli("history", "export", "--history", state_dir, "--output", path, *options)
    return path


def audit(path, *options, status):
    return history_report("audit", path, "--limit", "1ms", *options, status=status)


def bounds_at(paths, *times_ns):
    """Return the bound to UTC of each `realtime` stamp, or its status if it has no time."""
    with phcsyncd.open_history(paths, "realtime") as clock:
        answers = clock.convert_many(times_ns, to="utc")
    return [each.bound_ns if each.status.has_time else each.status for each in answers]


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_host_with_only_the_systems_clocks_fails_its_fleets_audit(tmp_path, is_exported):
    span = "--since", T0, "--until", T0 + 100 * S
    good = record(tmp_path / "good", UtcHistoryBuilder().run(100).periods, "good")
    bare = monotonic(tmp_path / "bare", 100, host="bare")
    if is_exported:
        good, bare = exported(good, *span), exported(bare, *span)
    report = audit(good, "--history", bare, *span, status=5)
    verdicts = {host["host"]: host["verdict"] for host in report["hosts"]}
    assert verdicts == {"good": "within", "bare": "unwatched"}


def test_the_reports_show_a_host_with_only_the_systems_clocks(tmp_path):
    path = exported(monotonic(tmp_path / "bare", 100))
    [clock] = history_report("info", path)["clocks"]
    assert (clock["clock"], clock["segments"]) == ("monotonic", 100)
    assert history_report("events", path)["events"] == []
    cli("history", "plot", "--history", path, "--output", tmp_path / "plot.svg")


def test_info_checks_the_records_of_a_system_clock_that_it_does_not_list(tmp_path):
    record(monotonic(tmp_path, 1000), UtcHistoryBuilder().run(1000).periods, "h")
    [path] = (tmp_path / "history/system.monotonic").iterdir()
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    report = history_report("info", tmp_path, status=None)
    assert report["clocks"] == []
    assert str(path) in report["damage"][0]


def test_a_lost_first_day_of_utc_is_unwatched_on_a_host_with_no_nic(tmp_path):
    since_ns, until = MIDNIGHT - 1000 * S, ("--until", MIDNIGHT + 1000 * S)
    state = monotonic(tmp_path / "state", 2000, since_ns)
    record(state, UtcHistoryBuilder(since_ns).run(1000, UNKNOWN).run(1000).periods, "h")
    os.unlink(min((state / "utc").iterdir()))
    for path in (state, exported(state, *until)):
        assert int(audit(path, *until, status=5)["unwatched_ns"]) == 1000 * S


@pytest.mark.parametrize(("lead_s", "status"), [(4, 0), (10, 5)])
def test_the_systems_clocks_may_begin_a_little_before_utc_and_end_before_it(
    tmp_path, lead_s, status
):
    state, until = monotonic(tmp_path / "state", 95 + lead_s, T0 - lead_s * S), T0 + 100 * S
    record(state, UtcHistoryBuilder().run(100).periods, "h")
    for path in (state, exported(state, "--until", until)):
        report = audit(path, "--until", until, status=status)
        assert int(report["within_ns"]) == 100 * S


@pytest.mark.parametrize("are_hosts_given", [False, True])
def test_a_report_hashes_what_it_saw_of_a_growing_system_clock(tmp_path, are_hosts_given):
    [path] = (monotonic(tmp_path, 10) / "history/system.monotonic").iterdir()
    history, seen = History(tmp_path, pytest.fail), path.read_bytes()
    hasher = InputHasher(history)
    hosts = select_hosts(history, history.utc, [], pytest.fail)
    write(tmp_path, MONOTONIC, seconds(10, 30 * S, T0 + 10 * S, 1))
    [found] = hasher.finish(hosts if are_hosts_given else None)
    assert found.size_bytes > len(seen) // 2
    assert found.sha256 == hashlib.sha256(seen[: found.size_bytes]).hexdigest()


@pytest.mark.parametrize("host", ["", "localhost", "node1"])
@pytest.mark.parametrize("has_utc", [True, False], ids=["UTC periods", "only a NIC"])
def test_realtime_never_takes_the_bound_of_another_machine(tmp_path, host, has_utc):
    x, y = tmp_path / "x", tmp_path / "y"
    if has_utc:
        record(x, UtcHistoryBuilder(T0, "x").run(100).periods, host)
    else:
        write(x, NIC._replace(boot_id="x", host=host), seconds(100, time_ns=T0))
    record(y, UtcHistoryBuilder(T0, "y").run(300).periods, host)
    with pytest.raises(phcsyncd.Unavailable, match=r"ran at the same time.*HOST=PATH"):
        bounds_at([x, y], T0 + 150 * S)
    with phcsyncd.open_history([f"x={x}", f"y={y}"], "x/realtime") as clock:
        assert clock.convert_many([T0 + 150 * S], to="utc")[0].status == Status.UNSYNCHRONISED


def test_times_that_a_boot_showed_before_the_daemon_started_have_no_bound(tmp_path):
    """The second boot's clock is slow. It shows T0 + 340 s at the boot, and is set 80 s later."""
    host = UtcHistoryBuilder().run(600).reboot(-259).skip(59 * S)
    state = record(tmp_path / "state", host.run(20, UNKNOWN).step(300 * S).run(100).periods, "h")
    times_ns = [T0 + s * S for s in (339, 341, 399, 410, 800)]
    expected = [20 * US, *[Status.UNSYNCHRONISED] * 3, 20 * US]
    copy = exported(state)
    assert bounds_at(state, *times_ns) == expected
    assert bounds_at(copy, *times_ns) == expected
    assert bounds_at([state, copy], *times_ns) == expected


def test_so_have_those_of_days_before_it_started_and_of_a_hole(tmp_path):
    host = UtcHistoryBuilder().run(600).reboot(-300).skip(5 * DAY).run(20, UNKNOWN)
    late = record(tmp_path / "late", host.periods)
    assert bounds_at(late, T0 + 290 * S, T0 + 310 * S) == [20 * US, Status.UNSYNCHRONISED]
    host = UtcHistoryBuilder().run(600).reboot(-400).run(20, UNKNOWN).skip(100 * S, 900 * S)
    holed = record(tmp_path / "holed", host.run(20).periods)
    assert bounds_at(holed, T0 + 310 * S, T0 + 330 * S) == [Status.UNSYNCHRONISED, 20 * US]


def test_an_ordinary_reboot_costs_the_earlier_boot_no_bound(tmp_path):
    host = UtcHistoryBuilder().run(600).reboot(5).skip(60 * S).run(20, UNKNOWN).run(20)
    assert bounds_at(record(tmp_path, host.periods), T0 + 599 * S) == [20 * US]


@pytest.mark.parametrize("part", ["nic", "utc"])
def test_a_boot_that_only_another_input_holds_may_have_shown_a_monotonic_stamp(tmp_path, part):
    new, old, stamp = monotonic(tmp_path / "new", 100), tmp_path / "old", 50 * S
    if part == "nic":
        write(old, NIC._replace(boot_id="old", host="h"), seconds(100, time_ns=T0 - 40 * DAY))
    else:
        record(old, UtcHistoryBuilder(T0 - 40 * DAY, "old").run(100).periods, "h")
    with phcsyncd.open_history(new, "monotonic") as clock:
        assert clock.convert_many([stamp])[0].time_ns == T0 + 30 * S
    with phcsyncd.open_history([new, old], "monotonic") as clock:
        assert clock.convert_many([stamp])[0].status == Status.AMBIGUOUS
        assert clock.convert_many([stamp], near_ns=T0 + 31 * S)[0].time_ns == T0 + 30 * S


@pytest.mark.parametrize("name", ["realtime", "monotonic"])
def test_a_system_clock_has_no_packed_stamps(tmp_path, name):
    arguments = "--history", monotonic(tmp_path, 10), "--clock", name, "--packed", 1 << 32
    assert f"{name} belongs to no NIC" in cli("convert", *arguments, status=1).stderr
