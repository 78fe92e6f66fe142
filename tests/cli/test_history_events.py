"""`history events`, on simulated histories whose events are known."""

import signal

import numpy as np
import pytest

from phcsyncd.history.catalogue import History
from phcsyncd.model.burst import Settings
from phcsyncd.reports.events import merge_events, read_device
from tests.support import histories
from tests.support.event_histories import NIC, list_events, run_with_steps, save_history
from tests.support.harness import ROOT, SIM, cli, wait_for
from tests.support.time_daemons import StandInChronyd, utc_config
from tests.support.traces import recordings
from tests.support.utc_histories import utc_of
from tests.support.utc_scenarios import (
    HOLDOVER,
    MS,
    OTHER,
    T0,
    UNKNOWN,
    US,
    S,
    UtcHistoryBuilder,
    history_report,
)
from tests.support.world import PHC, World


def sizes(found):
    """Return the kind and the size of each event."""
    return [(event["kind"], event["size_ns"]) for event in found]


def near(value, tolerance):
    return pytest.approx(value, abs=tolerance)


def test_a_quiet_history_reports_no_events_and_notes_its_missing_utc_part(tmp_path):
    text = cli(
        "history", "events", "--history", save_history(tmp_path, World(ppm=30).run(20))
    ).stdout
    assert text.startswith("No events") and "no UTC part" in text
    done = cli("history", "events", "--history", tmp_path, "--until", T0 - 86_400 * S, status=1)
    assert "nothing in that span" in done.stderr


def test_a_step_seen_by_every_clock_is_listed_once_and_in_order(tmp_path):
    sizes_ns = [5 * MS, -3600 * S, 40 * US, 1800 * S]
    save_history(tmp_path, run_with_steps(World(), *sizes_ns))
    save_history(tmp_path, run_with_steps(World(PHC), *sizes_ns), histories.PHC)
    scenario = UtcHistoryBuilder().add(4 * S)
    for size_ns, sync_status in zip(sizes_ns, [OTHER, HOLDOVER, OTHER, UNKNOWN], strict=True):
        scenario.add(S // 16, scenario.periods[-1].sync_status, moved_ns=size_ns)
        scenario.add(S - S // 16, scenario.periods[-1].sync_status).add(3 * S, sync_status)
    found = list_events(scenario.write(tmp_path))
    assert [e["size_ns"] for e in found[::2]] == near(sizes_ns, 2)
    assert [e["kind"] for e in found] == ["step", "reference", *3 * ["step", "state"]]
    assert [int(e["time_ns"]) - T0 for e in found[:4:2]] == near([4 * S, 8 * S], 100 * MS)
    assert {e["clock"] for e in found} == {None}


def test_a_leap_second_is_named(tmp_path):
    world = World()
    world.tai_offset_s = 37
    world.run(3).tai_offset_s = 38
    world.step_ns -= S
    assert sizes(list_events(save_history(tmp_path, run_with_steps(world, -S)))) == [
        ("leap_second", near(-S, 2)),
        ("step", near(-S, 2)),
    ]


def test_a_phc_step_and_a_counter_reset_are_listed_for_their_own_clocks(tmp_path):
    for world, about, counts in ((World(PHC), histories.PHC, -2 * S), (World(), NIC, -(10**11))):
        world.run(3 + about.is_phc).count += counts
        save_history(tmp_path, world.run(3), about)
    found = list_events(tmp_path)
    assert sizes(found) == [("reset", near(-640 * S, US)), ("phc_step", near(-2 * S, US))]
    assert [e["clock"] for e in found] == ["nic", "nic.phc"]
    assert sizes(list_events(tmp_path, "--clock", "nic")) == sizes(found)[:1]


@pytest.mark.parametrize(("ppm", "seconds"), [(500, 3), (-12, 40), (83_333, 0.125), (40, 1300)])
def test_a_slew_is_one_event_however_long(tmp_path, ppm, seconds):
    settings = Settings(interval_ns=S // (1 if seconds > 1000 else 16))
    for about, world in (
        (NIC, World(settings=settings)),
        (histories.PHC, World(PHC, settings=settings)),
    ):
        world.system_ppm = 20
        world.run(10).system_ppm += ppm
        world.run(seconds).system_ppm -= ppm
        save_history(tmp_path, world.run(10), about)
    [slew] = list_events(tmp_path)
    assert (slew["kind"], slew["size_ns"]) == ("slew", pytest.approx(ppm * seconds * US, rel=0.02))
    assert slew["rate_ppb"] == pytest.approx(ppm * 1000, rel=0.02)
    assert int(slew["time_ns"]) == near(T0 + 10 * S, S)


@pytest.mark.parametrize("ppm", [500, -500])
def test_a_slew_that_is_undone_at_once_keeps_its_size(tmp_path, ppm):
    world = World()
    world.run(10).system_ppm += ppm
    world.run(4).system_ppm -= 5 * ppm
    world.run(1).system_ppm += 4 * ppm
    found = sizes(list_events(save_history(tmp_path, world.run(10))))
    assert found == [("slew", pytest.approx(sign * ppm * 4 * US, rel=0.03)) for sign in (1, -1)]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "sizes_us",
    [(800, -1300), (800, -2400), (1000, -1600, 600), (1000, -1000, 1000), (2000, -700)],
    ids=["overshot", "far_overshot", "ringing", "again", "partly_undone"],
)
def test_a_slew_that_reverses_is_one_event_for_each_direction(tmp_path, sign, sizes_us):
    world = World().run(10)
    for size_us in sizes_us:
        world.system_ppm = sign * size_us / 2
        world.run(2)
    world.system_ppm = 0
    found = sizes(list_events(save_history(tmp_path, world.run(10))))
    assert found == [("slew", pytest.approx(sign * us * US, rel=0.05)) for us in sizes_us]


def test_a_slew_with_a_brief_interruption_is_one_event(tmp_path):
    scenario = UtcHistoryBuilder().run(100)
    for ppm in (-20, 500, -50, 500, -20):
        scenario.run(10, slew_ppm=ppm)
    assert sizes(list_events(scenario.run(100).write(tmp_path))) == [("slew", 9100 * US)]


def test_a_rate_that_stays_changed_does_not_hide_a_later_slew(tmp_path):
    scenario = (
        UtcHistoryBuilder()
        .run(100)
        .run(3000, slew_ppm=20)
        .run(30, slew_ppm=520)
        .run(100, slew_ppm=20)
    )
    change, slew = list_events(scenario.write(tmp_path))
    assert (change["rate_ppb"], slew["rate_ppb"], slew["size_ns"]) == (20_000, 500_000, 15 * MS)
    assert "was not back" in change["text"]


#: The times, in seconds, at which each recording's frequency changed by several allowances, and by
#: more than its time daemon's routine corrections.
_TRUE_SLEWS_S = {
    "chrony-pool": [21.5],
    "chrony-starting": [51.1, 116.3, 181.1],
    "ptp4l-loaded": [240.2],
}


@pytest.mark.parametrize("name", recordings.NAMES)
def test_ordinary_steering_is_no_slew(tmp_path, name):
    rows = np.loadtxt(recordings.FOLDER / f"{name}.csv", delimiter=",", skiprows=1)
    world = World(settings=Settings(interval_ns=S // 4))
    for burst in range(4 * 300):
        world.system_ppm = rows[np.searchsorted(rows[:, 0], burst / 4, "right") - 1, 1] / 1000
        world.run(bursts=1)
    runs, utc = (
        History(save_history(tmp_path, world), pytest.fail).runs(),
        utc_of(tmp_path, pytest.fail),
    )
    clock = read_device("nic", runs, range(2**63), pytest.fail)
    found = merge_events([clock], utc, range(2**63), True).events
    assert [(h.since_ns - T0) / S for h in found] == near(_TRUE_SLEWS_S.get(name, []), 1)


@pytest.mark.parametrize("seconds", [20, 3000])
def test_a_restart_and_its_gap_are_found_without_a_utc_history(tmp_path, seconds):
    world = World().run(5)
    histories.write(tmp_path, NIC, world.segments)
    world.forget_segments()
    world.wait(seconds * S)
    world.restart()
    found = sizes(list_events(save_history(tmp_path, world.run(5))))
    assert ("gap", near(seconds * S, S)) in found
    assert [kind for kind, _ in found] == ["restart", "gap"]


def test_a_reboot_is_listed_once_and_other_hosts_are_refused(tmp_path):
    for about in (histories.NIC, histories.NIC._replace(clock="other", identity="other")):
        histories.write(tmp_path / "a", about, histories.seconds(10, time_ns=T0))
        later = histories.seconds(10, time_ns=T0 + 100 * S, epoch=2)
        histories.write(tmp_path / "a", about._replace(boot_id="boot-a+"), later)
    UtcHistoryBuilder().run(10).reboot(90).run(10).write(tmp_path / "a")
    assert sizes(list_events(tmp_path / "a")) == [("reboot", 90 * S)]
    UtcHistoryBuilder(boot_id="boot-b").run(50).write(tmp_path / "b")
    both = "--history", tmp_path / "a", "--history", tmp_path / "b"
    assert "one host's at a time" in cli("history", "events", *both, status=1).stderr


def test_events_are_found_from_the_utc_history_alone(tmp_path):
    scenario = (
        UtcHistoryBuilder(ppm=17)
        .run(7200)
        .step(5 * MS)
        .run(50)
        .step(-60 * S)
        .run(50, HOLDOVER, 70 * US)
    )
    scenario.down(8).run(50, HOLDOVER).run(30, HOLDOVER, slew_ppm=-200).run(50, HOLDOVER)
    found = history_report("events", scenario.reboot(86_400).run(10, UNKNOWN).write(tmp_path))
    assert sizes(found["events"]) == [
        ("step", near(5 * MS, 10)),
        ("step", near(-60 * S, 10)),
        ("state", None),
        ("gap", 8 * S),
        ("restart", 8 * S),
        ("slew", near(-6 * MS, 10)),
        ("reboot", 86_400 * S),
        ("state", None),
    ]
    change = found["events"][2]
    assert (change["from"]["state"], change["to"]["state"]) == ("synchronised", "holdover")
    assert change["bound_ns"] == 70 * US and "no clock's segments" in found["notes"][-1]
    within_the_reboot = "--since", T0 + 40_000 * S, "--until", T0 + 50_000 * S
    assert sizes(list_events(tmp_path, *within_the_reboot)) == [("reboot", 86_400 * S)]


def test_only_the_span_is_read(tmp_path):
    """The corrupt record lies outside the span, so it is not reported when --since is given."""
    histories.write(tmp_path, histories.NIC, histories.seconds(20_000, time_ns=T0 - 50_000 * S))
    [path] = (tmp_path / "history/nic").iterdir()
    with path.open("r+b") as file:
        file.seek(56 * 1000)
        file.write(bytes(56))
    assert history_report("events", tmp_path)["damage"]
    found = history_report("events", tmp_path, "--since", T0 - 35_000 * S)
    assert (found["events"], found["damage"]) == ([], [])


def test_a_history_from_1_0_0_is_read_with_a_note_that_it_has_no_utc_part():
    found = history_report("events", ROOT / "tests/data/history-v1.phch")
    assert "no UTC part" in found["notes"][0] and not found["damage"]


def test_a_real_daemon_that_is_killed_and_started_again_has_one_restart_event(new_daemon):
    with StandInChronyd() as chronyd:
        daemon = new_daemon(SIM + utc_config(chronyd.port)).start("sim")

        def audit():
            return daemon.cli("history", "audit", "--limit", "1s", status=None)

        wait_for(lambda: audit().returncode == 0, "an audit that passes")
        daemon.stop(signal.SIGKILL)
        daemon.start("sim")
        wait_for(lambda: "phcsyncd was not running" in audit().stdout, "the restart")
        assert audit().returncode == 5
        kinds = [event["kind"] for event in list_events(daemon.state_dir)]
        assert kinds.count("restart") == 1 and set(kinds) <= {"restart", "gap", "slew"}
