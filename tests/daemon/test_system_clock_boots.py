"""The system's own clocks, with a real daemon whose state directory holds an earlier boot."""

import csv
import io
import json
import time

import pytest

from phcsyncd import system
from tests.support.harness import SIM, wait_for
from tests.support.histories import NIC, S, seconds, write
from tests.support.time_daemons import StandInChronyd, utc_config
from tests.support.utc_histories import DAY, record
from tests.support.utc_scenarios import GOOD, UNKNOWN, UtcHistoryBuilder, history_report

HOST = 'host = "h"\n'
#: About 18 minutes. A power of two is stored without rounding.
WIDE_NS = 2**40
SHORT_HOLDOVER = "holdover_seconds = 4\n"


def typed(daemon, *arguments):
    done = daemon.cli("convert", "--json", *arguments, status=None)
    return json.loads(done.stdout)["times"][0]


def bounded_stamp(daemon):
    """Return a fresh reading of CLOCK_REALTIME, once a reader gives those a bound to UTC."""
    daemon.cli("wait", "--clock", "realtime")
    with daemon.open("realtime") as clock:
        wait_for(lambda: clock.convert_many([time.time_ns() - S], to="utc")[0].status.has_time)
    return time.time_ns()


@pytest.mark.parametrize("earlier", [UNKNOWN, GOOD], ids=["no bound", "a wide bound"])
def test_an_old_realtime_stamp_has_the_worse_bound_of_a_boot_that_ran_ahead(
    new_daemon, tmp_path, earlier
):
    with StandInChronyd() as chronyd:
        daemon = new_daemon(HOST + SHORT_HOLDOVER + SIM + utc_config(chronyd.port))
        ahead = UtcHistoryBuilder(time.time_ns() - 600 * S).run(1200, earlier, WIDE_NS)
        record(daemon.state_dir, ahead.periods, "h")
        stamp, to_utc = bounded_stamp(daemon.start()), ("--clock", "realtime", "--to", "utc")
        time.sleep(4.5)
        (log := tmp_path / "log.csv").write_text(f"stamp\n{stamp}\n")
        bound_ns = WIDE_NS if earlier == GOOD else None
        for where in ((), ("--history", daemon.state_dir)):
            answer = typed(daemon, *to_utc, *where, stamp)
            assert answer["bound_ns"] == bound_ns
            done = daemon.cli("convert", *to_utc, *where, "--input", log, status=None)
            [row] = csv.DictReader(io.StringIO(done.stdout))
            assert row["stamp_bound_ns"] == str(bound_ns or "")
            assert (row["stamp_status"] == "unsynchronised") == (earlier == UNKNOWN)
        with daemon.open("realtime") as clock:
            assert clock.convert_many([stamp], to="utc")[0].bound_ns < S


def test_a_fresh_realtime_stamp_is_of_this_boot_and_none_is_packed(new_daemon):
    with StandInChronyd() as chronyd:
        daemon = new_daemon(HOST + "holdover_seconds = 60\n" + SIM + utc_config(chronyd.port))
        ahead = UtcHistoryBuilder(time.time_ns() - 600 * S).run(1200, UNKNOWN)
        record(daemon.state_dir, ahead.periods, "h")
        stamp = bounded_stamp(daemon.start())
        assert typed(daemon, "--clock", "realtime", "--to", "utc", stamp)["bound_ns"] < S
        done = daemon.cli("convert", "--clock", "realtime", "--packed", 1 << 32, status=1)
        assert "realtime belongs to no NIC" in done.stderr


@pytest.mark.parametrize("held", ["35 days back", "in utc", "in utc, with no other history"])
def test_an_earlier_boot_makes_an_old_monotonic_stamp_ambiguous_wherever_it_is_held(
    new_daemon, held
):
    days = "history_days = 0\n" if "no other" in held else "history_days = 100\n"
    daemon = new_daemon(HOST + SHORT_HOLDOVER + days + SIM + "[utc]\nhistory_days = 100\n")
    then_ns, nic = time.time_ns() - 40 * DAY, NIC._replace(host="h")
    if "utc" in held:
        record(daemon.state_dir, UtcHistoryBuilder(then_ns).run(100).periods, "h")
    else:
        write(daemon.state_dir, nic, seconds(10, time_ns=then_ns))
        for day in range(5, 40):
            segments = seconds(10, day * DAY // 4 % 2**47, then_ns + day * DAY, epoch=2)
            write(daemon.state_dir, nic._replace(boot_id=system.boot_id()), segments)
    daemon.start().cli("wait", "--clock", "monotonic")
    stamp = time.monotonic_ns()
    time.sleep(4.5)
    assert typed(daemon, "--clock", "monotonic", stamp)["status"] == "ambiguous"
    assert typed(daemon, "--clock", "monotonic", "--near", "now", stamp)["time_ns"]


def test_a_healthy_host_with_no_nic_passes_its_audit(new_daemon, tmp_path):
    with StandInChronyd() as chronyd:
        absent = '[[clock]]\nname = "nic"\ndevice = "absent0"\n'
        daemon = new_daemon(HOST + absent + utc_config(chronyd.port))
        until = "--until", bounded_stamp(daemon.start())
        time.sleep(3.1)
        daemon.stop()
    daemon.cli("history", "export", *until, "--output", export := tmp_path / "h.phch")
    for path in (daemon.state_dir, export):
        assert history_report("audit", path, "--limit", "1s", *until)["verdict"] == "within"
