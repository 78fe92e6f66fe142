"""The second that is added to the bound near a leap second, and what `doctor` says of the bound."""

import contextlib
import time

import pytest

from phcsyncd.errors import Error
from phcsyncd.utc.leaps import LeapTable, LeapWatch
from tests.support.harness import SIM, wait_for
from tests.support.time_daemons import StandInChronyd, utc_config

S, HOUR, DAY = 10**9, 3600 * 10**9, 86_400 * 10**9
LEAP_2015, LEAP_2017 = 1_435_708_800 * S, 1_483_228_800 * S


def write_table(folder, leap_ns=None, expires_ns=None):
    """Write a table in tzdata's format, with the leap of 2017 and perhaps a later one."""

    def from_1900(time_ns):
        return time_ns // S + 2_208_988_800

    lines = [f"#@\t{from_1900(expires_ns or time.time_ns() + 100 * DAY)}"]
    lines += ["3692217600\t37\t# 1 Jan 2017", f"{from_1900(leap_ns)}  38" if leap_ns else ""]
    (folder / "leap-seconds.list").write_text("\n".join(lines))


def test_the_systems_own_table_is_understood(tmp_path):
    table, watch = LeapTable.read(), LeapWatch(str(tmp_path / "note"))
    assert table.offsets_s[LEAP_2015] == 36 and table.expires_ns > LEAP_2017
    hours = [-25, -23, 0, 23, 25]
    assert [watch.is_near(LEAP_2015 + h * HOUR) for h in hours] == [False, True, True, True, False]


def test_an_announced_leap_counts_until_a_day_after_midnight_even_across_a_restart(tmp_path):
    midnight_ns = 1_900_022_400 * S
    LeapWatch(str(tmp_path / "note")).announce(midnight_ns - HOUR)
    watch = LeapWatch(str(tmp_path / "note"))
    assert watch.is_near(midnight_ns + 23 * HOUR) and not watch.is_near(midnight_ns + 25 * HOUR)


def test_only_offsets_that_the_table_allows_are_accepted(tmp_path, monkeypatch):
    def accepted(now_ns):
        table, offsets_s = LeapTable.read(), []
        for offset_s in range(-1, 60):
            with contextlib.suppress(Error):
                table.check_offset(offset_s, now_ns)
                offsets_s.append(offset_s)
        return offsets_s

    monkeypatch.setenv("TZDIR", str(tmp_path))
    assert accepted(0) == [37]
    assert min(accepted(time.time_ns())) == 37
    leap_ns = LEAP_2017 + 5000 * DAY
    write_table(tmp_path, leap_ns, expires_ns=leap_ns + 100 * DAY)
    times_ns = 0, leap_ns - 1, leap_ns, leap_ns + 101 * DAY
    assert list(map(accepted, times_ns)) == [[37], [37], [38], [38, 39]]


@pytest.fixture
def chronyd():
    with StandInChronyd() as stand_in:
        yield stand_in


def wait_for_extra(daemon, extra_ns):
    wait_for(lambda: (terms := daemon.utc()["terms"]) and terms["extra_ns"] == extra_ns)


def notes_of(daemon):
    return " ".join(note["text"] for note in daemon.doctor()["notes"] if note["subject"] == "UTC")


def test_a_listed_leap_adds_a_second_unless_smeared_is_false(new_daemon, chronyd, tmp_path):
    write_table(tmp_path)
    daemon = new_daemon(SIM + utc_config(chronyd.port, extra_ns=5), env={"TZDIR": tmp_path})
    daemon.start("sim")
    wait_for_extra(daemon, 5)
    assert "`maxclockerror`" in (notes := notes_of(daemon)) and "tzdata" not in notes
    write_table(tmp_path, time.time_ns() + 12 * HOUR, expires_ns=time.time_ns() - DAY)
    wait_for_extra(daemon, S + 5)
    assert "smeared = false" in (notes := notes_of(daemon)) and "update tzdata" in notes
    daemon.reload(SIM + utc_config(chronyd.port, smeared="false"))
    wait_for_extra(daemon, 0)


def test_an_announced_leap_adds_a_second_that_outlasts_the_announcement(new_daemon, chronyd):
    chronyd.set(leap=1)
    daemon = new_daemon(SIM + utc_config(chronyd.port)).start()
    wait_for_extra(daemon, S)
    chronyd.set(leap=0)
    daemon.stop()
    assert daemon.start().wait_utc("synchronised")["terms"]["extra_ns"] == S
