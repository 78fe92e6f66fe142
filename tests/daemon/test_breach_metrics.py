"""The metrics of breaches, against the audit of the same daemon's history."""

import json
import signal
import threading
import time

import pytest

from phcsyncd.daemon.config.schema import UtcConfig
from phcsyncd.daemon.recorders import UtcRecorder
from phcsyncd.daemon.utc_thread import UtcThread
from tests.support.harness import SIM, wait_for
from tests.support.ptp4l import StandInPtp4l
from tests.support.time_daemons import StandInChronyd, utc_config

LIMIT = {"limit": '"10ms"'}
#: A dispersion that is over the limit.
WIDE_NS = 20 * 10**6


@pytest.fixture
def chronyd():
    with StandInChronyd() as stand_in:
        yield stand_in


def metric(daemon, name):
    return daemon.metrics().get((f"utc_{name}",))


def wait_for_polls(daemon, chronyd):
    """Wait until the daemon has a bound, and has finished with the polls that came before it."""
    daemon.wait_utc("synchronised")
    enough = chronyd.polls + 4
    wait_for(lambda: chronyd.polls >= enough, "more polls")


def wait_for_breach(daemon, seconds):
    enough = metric(daemon, "breach_seconds_total") + seconds
    wait_for(lambda: metric(daemon, "breach_seconds_total") >= enough, "a breach")


def recover(daemon, chronyd):
    """Wait until the bound is narrow again, and the period with the breach has ended."""
    chronyd.set(dispersion_ns=10_000)
    wait_for(lambda: (metric(daemon, "bound_seconds") or 1) < 0.001, "a narrow bound")
    wait_for_polls(daemon, chronyd)


def audit(daemon, limit):
    """Stop the daemon, and return the audit of an export of all that it recorded."""
    until_ns = time.time_ns()
    daemon.stop()
    options = "--limit", limit, "--until", until_ns, "--json"
    wait_for(lambda: time.time_ns() > until_ns + 3 * 10**9, "the span to be auditable")
    return json.loads(daemon.cli("history", "audit", *options, status=4).stdout)


@pytest.mark.parametrize("keys, limit", [(LIMIT, "10ms"), ({}, "1000s")], ids=["limit", "none"])
def test_the_counter_and_the_worst_bound_are_the_audits(new_daemon, chronyd, keys, limit):
    daemon = new_daemon(SIM + utc_config(chronyd.port, **keys)).start()
    wait_for_polls(daemon, chronyd)
    assert metric(daemon, "limit_seconds") == (0.01 if keys else None)
    before_s = metric(daemon, "breach_seconds_total")
    chronyd.set(dispersion_ns=WIDE_NS)
    wait_for(lambda: (metric(daemon, "bound_seconds") or 0) > 0.01, "a wide bound")
    recover(daemon, chronyd)
    assert (metric(daemon, "breach_seconds_total") > before_s) == bool(keys)
    chronyd.stop()
    wait_for_breach(daemon, 2)
    chronyd.start()
    recover(daemon, chronyd)
    metrics, report = daemon.metrics(), audit(daemon, limit)
    assert metrics["utc_breach_seconds_total",] == int(report["breach_ns"]) / 1e9
    assert metrics["utc_recent_breach_seconds",] == int(report["breach_ns"]) / 1e9
    assert metrics["utc_worst_bound_seconds",] == int(report["worst"]["bound_ns"]) / 1e9 > 0.02


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_breach_just_before_a_restart_is_still_recent(new_daemon, chronyd, number):
    chronyd.set(dispersion_ns=WIDE_NS)
    daemon = new_daemon(SIM + utc_config(chronyd.port, **LIMIT)).start()
    wait_for_breach(daemon, 1)
    recover(daemon, chronyd)
    breach_s = metric(daemon, "breach_seconds_total")
    daemon.stop(number)
    wait_for_polls(daemon.start(), chronyd)
    assert metric(daemon, "breach_seconds_total") == 0
    assert metric(daemon, "recent_breach_seconds") == breach_s
    assert metric(daemon, "worst_bound_seconds") > 0.02
    assert (
        metric(daemon, "recent_unwatched_seconds") >= metric(daemon, "unwatched_seconds_total") > 0
    )


def test_a_reload_changes_the_limit_and_keeps_the_total(new_daemon, chronyd):
    chronyd.set(dispersion_ns=WIDE_NS)
    daemon = new_daemon(SIM + utc_config(chronyd.port)).start()
    wait_for_polls(daemon, chronyd)
    daemon.reload(SIM + utc_config(chronyd.port, **LIMIT))
    wait_for_breach(daemon, 1)
    daemon.reload(SIM + utc_config(chronyd.port, limit='"1s"'))
    wait_for(lambda: metric(daemon, "limit_seconds") == 1, "the new limit")
    breach_s = metric(daemon, "breach_seconds_total")
    wait_for_polls(daemon, chronyd)
    assert metric(daemon, "breach_seconds_total") == breach_s >= 1


def test_a_restart_or_a_reload_under_a_healthy_ptp4l_is_no_breach(new_daemon):
    def wait_for_extra(extra_ns):
        wait_for(lambda: (daemon.utc()["terms"] or {}).get("extra_ns") == extra_ns, "a bound")

    daemon = new_daemon()
    with StandInPtp4l(daemon.folder / "ptp4lro") as ptp4l:
        ptp4l.set(state=9, utc_offset_s=37)
        config = SIM + f'[utc]\nsource = "ptp4l"\naddress = "{ptp4l.path}"\ndomain = 7\n'
        config += 'clock = "CLOCK_REALTIME"\n'
        daemon.start().reload(config)
        wait_for_extra(0)
        daemon.stop()
        daemon.start()
        wait_for_extra(0)
        daemon.reload(config + "extra_ns = 7\n")
        wait_for_extra(7)
        assert metric(daemon, "breach_seconds_total") == 0
        # A source that gives no bound after a restart is still a breach.
        daemon.stop()
        ptp4l.has_syncs = False
        wait_for_breach(daemon.start(), 1)


def test_a_host_with_no_source_is_expected_to_have_one_only_with_a_limit(new_daemon, chronyd):
    def wait_expected(value):
        wait_for(lambda: metric(daemon, "expected") == value, f"utc_expected to be {value}")

    daemon = new_daemon(SIM + utc_config(chronyd.port)).start()
    wait_for_polls(daemon, chronyd)
    assert metric(daemon, "expected") == metric(daemon, "watched") == 1
    daemon.reload(SIM)
    wait_expected(0)
    daemon.reload(SIM + '[utc]\nsource = "none"\nlimit = "1ms"\n')
    wait_expected(1)
    wait_for(lambda: metric(daemon, "unwatched_seconds_total") > 0, "unwatched time")
    assert metric(daemon, "watched") == metric(daemon, "breach_seconds_total") == 0


def test_a_thread_that_hangs_leaves_no_bound_and_its_time_is_unwatched(tmp_path, chronyd):
    may_continue = threading.Event()
    may_continue.set()
    # The thread calls the recorder's `wake` at each poll, so that can hold it up.
    recorder = UtcRecorder(str(tmp_path), wake=may_continue.wait)
    config = UtcConfig(source="chrony", address=f"127.0.0.1:{chronyd.port}")
    thread = UtcThread(str(tmp_path), str(tmp_path), config, recorder)
    thread.start()
    try:
        wait_for(lambda: thread.describe()["bound_ns"], "a bound")
        may_continue.clear()
        wait_for(lambda: thread.breach_counts().is_overdue, "the poll to be overdue")
        utc, hung_ns = thread.describe(), thread.breach_counts().unwatched_ns
        assert (utc["state"], utc["bound_ns"]) == ("unknown", None)
        assert "has not completed a poll" in utc["reason"]
        assert thread.breach_counts().unwatched_ns > hung_ns > 10 * 10**9
    finally:
        may_continue.set()
        thread.stop()
    counts = thread.breach_counts()
    assert counts.unwatched_ns > hung_ns and not counts.is_overdue and counts.breach_ns == 0


def test_a_source_that_is_not_synchronised_is_in_breach_from_the_first_poll(new_daemon, chronyd):
    def unsynchronised_once(reply):
        chronyd.set(leap=0, manner="answer")
        return [reply]

    chronyd.set(leap=3, manner=unsynchronised_once)
    daemon = new_daemon(SIM + utc_config(chronyd.port, **LIMIT)).start()
    wait_for_polls(daemon, chronyd)
    assert metric(daemon, "breach_seconds_total") > 0
