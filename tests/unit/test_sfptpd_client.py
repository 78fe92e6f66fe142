"""The client of sfptpd, on the replies and files of a real one."""

import contextlib
import json
import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd.utc.reading import SyncState, SyncStatus
from phcsyncd.utc.sfptpd import (
    MAX_FILE_BYTES,
    MAX_REPLY_BYTES,
    Measurements,
    Sfptpd,
    interpret,
    parse_reply,
    parse_state,
    parse_table,
)
from tests.conftest import open_folder
from tests.support.harness import SIM, raw_ns, wait_for
from tests.support.sfptpd import RECORDED, StandInSfptpd, entry_line, http_reply
from tests.support.utc_clients import (
    LONG_S,
    SECOND,
    assert_consistent,
    assert_no_bound,
    assert_no_reply,
    corrupted,
    wait_for_state,
)

GRANDMASTER = "020000.fffe.000001"
TABLE, STATE = (RECORDED["locked"]["files"][name] for name in ("sync-instances", "state-ptp1"))
#: The grandmaster's 100 ns, and the 50 µs that sfptpd allows for software stamps.
ACCURACY_NS = 50_100
STEPS = r"(?m) 1 \|$"


@pytest.fixture
def sfptpd():
    with open_folder() as folder, StandInSfptpd(folder) as stand_in:
        yield stand_in


@pytest.fixture
def client(sfptpd):
    with contextlib.closing(Sfptpd(sfptpd.path, has_extra=False)) as source:
        yield source


def replay(polls):
    """Return the reading after polls a second apart, at each of which these lines were new."""
    updates, lines = Measurements(), []
    for second, new in enumerate(polls):
        lines = [*lines, *new][-256:]
        updates.observe("ptp1", lines, second * SECOND, now_ns := second * SECOND + 1000)
    return interpret(parse_table(TABLE), parse_state(STATE), updates, now_ns, has_extra=False)


def steady(seconds, per_second=1, **stats):
    """Return polls at which the offset alternates between 0 and 10 ns."""
    stats = {"one_way_delay": 2000, "freq_adj": 0, "p_term": 0} | stats
    lines = [entry_line(n, offset=n % 2 * 10, **stats) for n in range(seconds * per_second)]
    return [lines[n : n + per_second] for n in range(0, len(lines), per_second)]


def test_recorded_entries_give_a_bound_that_covers_each_of_them():
    lines = [line.encode() for line in RECORDED["locked"]["entries"]]
    reading = replay([line] for line in lines)
    assert reading.sync_status == SyncStatus("sfptpd", SyncState.SYNCHRONISED, GRANDMASTER, 6)
    assert reading.steered is None and not reading.is_leap_announced
    for stats in (json.loads(line)["stats"] for line in lines[2:]):
        assert reading.terms.offset_ns >= abs(stats["offset"])
        assert reading.terms.delay_ns >= stats["one-way-delay"]


@pytest.mark.parametrize(("per_second", "age_s"), [(1, 13), (16, 1)])
def test_the_offset_is_taken_to_be_as_old_as_sfptpds_filter_can_make_it(per_second, age_s):
    terms = replay(steady(40, per_second)).terms
    assert (terms.offset_ns, terms.delay_ns) == (10, 2000)
    assert 0 <= terms.dispersion_ns - ACCURACY_NS - 15_000 * age_s < 500


def test_a_repeated_offset_is_no_update():
    polls = steady(40)
    fresh = replay(polls)
    frozen = replay([*polls, *([entry_line(1000 + n, offset=10)] for n in range(31))])
    assert frozen.update_id == fresh.update_id
    assert sum(frozen.terms) - sum(fresh.terms) >= 31 * 15_000
    assert frozen.sync_status.state == SyncState.HOLDOVER


def test_a_clock_that_is_running_away_widens_the_bound():
    """Nothing corrects 200 ppm, and each offset is 8 s old when it is reported."""
    polls = [[entry_line(n, offset=200_000 * (n - 8))] for n in range(40)]
    reading = replay(polls)
    assert reading.growth_ppb >= 200_000 and sum(reading.terms) >= 200_000 * 39


@pytest.mark.parametrize(
    ("scene", "replacements", "words"),
    [
        ("listening", [], "not locked"),
        ("class 7", [], "class holdover, not 6"),
        ("ptp4l", [], "no valid UTC offset"),
        ("locked", [("class: 6", "class: 13")], "class 13, not 6"),
        ("locked", [("locked ", "holdover ")], "class holdover"),
        ("locked", [("timescale: tai", "timescale: utc")], "ptpTimescale"),
        ("locked", [(r"5.01e\+04", "inf")], "no accuracy"),
        ("locked", [(STEPS, " 2 |")], "`extra_ns`"),
        ("locked", [("end-to-end", "peer-to-peer")], "`extra_ns`"),
        ("locked", [("alarms: none", "alarms: clock-ctrl-failure")], "clock-ctrl-failure"),
        ("locked", [("ptp-slave", "ntp-slave")], "no error for NTP"),
        ("locked", [("ptp-slave", "pps-slave")], "pps-slave"),
        ("locked", [("timescale", "other")], "no 'timescale'"),
        ("locked", [(r"\*", " ")], "no instance is selected"),
        ("locked", [("diff-method", "x" * MAX_FILE_BYTES)], f"over {MAX_FILE_BYTES} bytes"),
    ],
)
def test_each_cause_of_no_bound_is_named(client, sfptpd, scene, replacements, words):
    sfptpd.show(scene, *replacements)
    assert_no_bound(client.read(LONG_S), words)


def test_the_daemon_refuses_a_utc_offset_below_the_last_known(sfptpd, new_daemon):
    sfptpd.show("locked", ("utc-offset: 37", "utc-offset: 36"))
    daemon = new_daemon(SIM + f'[utc]\nsource = "sfptpd"\naddress = "{sfptpd.path}"\n').start()
    wait_for(lambda: "UTC offset of 36 s" in daemon.utc()["reason"])
    sfptpd.show("locked")
    assert daemon.wait_utc("synchronised")["source"] == "sfptpd"


def test_freerun_follows_only_the_host(client, sfptpd):
    sfptpd.show("freerun")
    assert_no_bound(client.read(LONG_S), "own clock", SyncState.LOCAL)


def test_it_follows_sfptpd_through_alarms_and_changes(client, sfptpd):
    assert_no_bound(client.read(LONG_S), "has yet to give offsets")
    assert wait_for_state(client, SyncState.SYNCHRONISED).terms.offset_ns == 1000
    sfptpd.show("no syncs")
    assert client.read(LONG_S).sync_status.state == SyncState.HOLDOVER
    sfptpd.show("locked", ("leap-61: 0", "leap-61: 1"))
    assert client.read(LONG_S).is_leap_announced
    # The state file is a minute old, and so may hide a change that the entries show.
    sfptpd.stats = {"offset": -1e9}
    assert_no_bound(client.read(LONG_S), "has yet to give offsets")
    sfptpd.stats = {}
    wait_for(lambda: "has jumped" in client.read(LONG_S).reason)
    sfptpd.show("locked")
    assert client.read(LONG_S).sync_status.state == SyncState.SYNCHRONISED
    sfptpd.show("locked", ("grandmaster-id: 0200", "grandmaster-id: 0400"))
    assert_no_bound(client.read(LONG_S), "changed its grandmaster")
    assert set(sfptpd.requests) == {b"GET /peek/rt-stats.jsonl HTTP/1.1"}


@pytest.mark.parametrize("name", ["sync-instances", "state-ptp1"])
def test_an_old_file_gives_no_bound(client, sfptpd, name):
    sfptpd.is_writing = False
    os.utime(sfptpd.folder / name, (time.time() - 200,) * 2)
    assert_no_bound(client.read(LONG_S), "has not written")


def test_a_late_reply_is_read_and_no_request_queues_behind_it(client, sfptpd):
    sfptpd.is_answering = False
    for _ in range(3):
        assert_no_reply(client)
    sfptpd.is_answering = True
    assert_no_bound(client.read(LONG_S), "has yet to give offsets")
    assert (len(sfptpd.requests), sfptpd.broken_pipes) == (2, 0)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (b"", "not a whole HTTP reply"),
        (http_reply([entry_line(0)])[:-5], "not a whole HTTP reply"),
        (b"HTTP/1.1 404 Not Found\r\n\r\n", "404"),
        (http_reply([entry_line(0, offset=float("nan"))]), "impossible figure"),
        (bytes(MAX_REPLY_BYTES + 1), "openmetrics_rt_stats_buf"),
    ],
    ids=["empty", "cut short", "404", "nan", "too large"],
)
def test_a_reply_of_another_form_gives_no_bound(client, sfptpd, reply, words):
    sfptpd.reply = reply
    assert_no_bound(client.read(LONG_S), words)


def test_an_sfptpd_that_has_stopped(client, sfptpd):
    sfptpd.stop()
    assert_no_bound(client.read(LONG_S), "no sfptpd listens")


def test_the_system_clock_is_measured_against_the_phc_that_sfptpd_steers(host, on_host, sfptpd):
    """The PHC stands for UTC, two steps from the grandmaster, and the system clock is 3 ms off."""
    host.nic("ens1", "0000:03:00.0", "sfc")
    nic = host.nic("ens2", "0000:04:00.0", "sfc", counter=host.counter(drift_ppb=0))
    nic.phc.start_ns += time.time_ns() + 3_000_000 - nic.phc.at(raw_ns())
    sfptpd.clock = f"phc{nic.phc.index}(ens2)"
    sfptpd.show("locked", (STEPS, " 2 |"))
    config = f'[utc]\nsource = "sfptpd"\naddress = "{sfptpd.path}"\nextra_ns = 500\n'
    daemon = on_host(config).start("ens2.phc")
    utc = daemon.wait_utc("synchronised")
    assert (utc["source"], utc["reference"]) == ("sfptpd", GRANDMASTER)
    with daemon.open("ens2.phc") as clock:
        stamp = nic.phc.truth().stamp
        answer = wait_for(
            lambda: (a := clock.convert_many([stamp], to="utc")[0]).status.has_time and a
        )
    assert 2_000_000 < abs(answer.time_ns - stamp) <= answer.bound_ns


REPLY = http_reply([line.encode() for line in RECORDED["locked"]["entries"][-2:]])


@settings(max_examples=1000)
@given(corrupted(REPLY))
def test_any_reply_is_parsed_or_refused(reply):
    with contextlib.suppress(ValueError):
        Measurements().observe("ptp1", parse_reply(reply), 0, 0)


@settings(max_examples=500)
@given(corrupted(TABLE.encode()) | st.just(TABLE.encode()), corrupted(STATE.encode()))
def test_any_files_give_a_reason(sfptpd, table, state):
    (sfptpd.folder / "sync-instances").write_bytes(table)
    (sfptpd.folder / "state-ptp1").write_bytes(state)
    assert_consistent(Sfptpd(sfptpd.path, has_extra=False).read(LONG_S))
