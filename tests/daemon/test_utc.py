"""The daemon's bound to UTC, from real and stand-in time daemons that the tests start."""

import json
import shutil
import signal
import time

import pytest

from phcsyncd import Status
from tests.support.harness import SIM, raw_ns, simulated, wait_for
from tests.support.time_daemons import Chronyd, StandInChronyd, utc_config
from tests.support.utc_clients import bounded, to_utc

MS = 10**6


@pytest.fixture
def chronyd():
    """Yield a stand-in for chronyd, whose replies a test can change."""
    with StandInChronyd() as stand_in:
        yield stand_in


def test_the_bound_covers_a_real_chronyds_5_ms_offset_and_ends_when_it_is_killed(new_daemon):
    with Chronyd.local() as server, Chronyd.following(server, offset_s=0.005) as client:
        daemon = new_daemon(SIM + utc_config(client.port)).start("sim")
        utc = daemon.wait_utc("synchronised")
        assert (utc["source"], utc["reference"], utc["stratum"]) == ("chrony", "127.0.0.1", 2)
        assert utc["bound_ns"] == sum(utc["terms"].values())
        with daemon.open() as clock:
            early = bounded(clock)
            wait_for(lambda: 5 * MS <= to_utc(clock).bound_ns < 6 * MS, "a close bound")
            wait_for(lambda: daemon.utc()["bound_ns"] != utc["bound_ns"])
            time.sleep(1.5)  # so that a poll follows the early stamp
            client.stop()
            assert "no chronyd listens" in daemon.wait_utc("unknown")["reason"]
            assert to_utc(clock).status == Status.UNSYNCHRONISED
            assert to_utc(clock, early).bound_ns >= 5 * MS


def test_a_chronyd_that_follows_nothing_gives_no_bound(new_daemon):
    with Chronyd.local() as server:
        daemon = new_daemon(SIM + utc_config(server.port)).start("sim")
        assert daemon.wait_utc("local")["bound_ns"] is None
        with daemon.open() as clock:
            assert to_utc(clock).status == Status.UNSYNCHRONISED
        assert "own clock" in daemon.doctor(status=1)["problems"][0]["text"]
        assert ("utc_bound_seconds",) not in daemon.metrics()


def test_status_doctor_and_metrics_show_the_source_and_the_terms(new_daemon, chronyd):
    chronyd.set(offset_ns=-3000, dispersion_ns=10_000, delay_ns=40_000)
    daemon = new_daemon(SIM + utc_config(chronyd.port, extra_ns=700)).start("sim")
    terms = daemon.wait_utc("synchronised")["terms"]
    assert (terms["offset_ns"], terms["delay_ns"], terms["extra_ns"]) == (3000, 20_000, 700)
    for command in ("status", "doctor"):
        text = daemon.cli(command).stdout
        assert "UTC: synchronised, by chrony, following 192.0.2.1 (stratum 2)" in text
        assert "offset 3000 ns + dispersion" in text
        assert json.loads(daemon.cli(command, "--json").stdout)["utc"]["bound_ns"] > 33_700
    metrics = daemon.metrics()
    assert metrics["utc_state", "chrony", "synchronised"] == 1
    assert metrics["utc_reference_info", "192.0.2.1", "2"] == 1
    assert metrics["utc_term_seconds", "delay"] == 20e-6
    assert metrics["utc_bound_seconds",] > 33.7e-6


def test_status_and_doctor_hold_the_bound_against_the_limit(new_daemon, chronyd):
    daemon = new_daemon(SIM + utc_config(chronyd.port, limit='"10ms"')).start("sim")
    assert daemon.wait_utc("synchronised")["limit_ns"] == 10 * MS
    assert "within the limit of 10.00 ms" in daemon.cli("status").stdout
    chronyd.set(delay_ns=40 * MS)
    wait_for(lambda: "OVER the limit" in daemon.cli("status").stdout)
    [problem] = daemon.doctor(status=1)["problems"]
    assert problem["text"] == "the bound is over the limit of 10ms; its largest term is `delay`"


@pytest.mark.parametrize("manner", ["hang", "nonsense", "flood"])
def test_a_source_that_misbehaves_gives_no_bound_and_the_bursts_go_on(new_daemon, chronyd, manner):
    daemon = new_daemon(SIM + utc_config(chronyd.port)).start("sim")
    daemon.wait_utc("synchronised")
    chronyd.set(manner=manner)
    assert "no valid answer" in daemon.wait_utc("unknown")["reason"]
    with daemon.connect() as client:
        # A sampler that waited for the source would make no more bursts than there are polls.
        bursts, polls = 0, chronyd.polls
        while chronyd.polls < polls + 2:
            bursts += client.now("sim").time.status.has_time
    assert bursts > 4
    chronyd.set(manner="answer")
    daemon.wait_utc("synchronised")
    assert daemon.metrics()["sampler_restarts_total", "sim"] == 0


def test_a_lost_reference_is_holdover(new_daemon, chronyd):
    chronyd.set(interval_s=0.1)
    daemon = new_daemon(SIM + utc_config(chronyd.port)).start()
    daemon.wait_utc("synchronised")
    chronyd.set(is_updated=False)
    assert daemon.wait_utc("holdover")["bound_ns"]
    assert "warning: UTC: holdover, by chrony" in wait_for(lambda: daemon.log)


def test_a_reload_changes_the_source_and_a_smear_adds_a_second(new_daemon, chronyd):
    daemon = new_daemon(SIM).start("sim")
    assert "UTC: not watched" in daemon.cli("status").stdout
    with daemon.open() as clock:
        before = simulated()
        daemon.reload(SIM + utc_config(chronyd.port, smeared="true"))
        assert to_utc(clock, bounded(clock)).bound_ns > 10**9
        assert to_utc(clock, before).status == Status.UNSYNCHRONISED
        daemon.reload(SIM)
        daemon.wait_utc("unknown")
        assert to_utc(clock).status == Status.UNSYNCHRONISED


def test_a_stopped_daemons_bound_grows(new_daemon, chronyd):
    daemon = new_daemon("holdover_seconds = 100\n" + SIM + utc_config(chronyd.port)).start("sim")
    with daemon.open() as clock:
        bounded(clock)
        daemon.process.send_signal(signal.SIGSTOP)
        due_ns = raw_ns() + 4 * 10**9
        wait_for(lambda: raw_ns() > due_ns)
        truth = simulated()
        host_ns = to_utc(clock, truth).bound_ns - clock.convert(truth.stamp).bound_ns
        assert host_ns > 20_000 + 25_000


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_readers_and_the_history_go_on_across_a_restart(new_daemon, chronyd, number):
    daemon = new_daemon(SIM + utc_config(chronyd.port)).start("sim")

    def recorded(truth):
        options = "--clock", "sim", "--history", daemon.state_dir, "--to", "utc", "--json"
        done = daemon.cli("convert", *options, truth.stamp, status=None)
        return "unsynchronised" not in done.stdout and done.returncode == 0

    with daemon.open() as clock:
        before = bounded(clock)
        wait_for(lambda: recorded(before), "the history")
        daemon.stop(number)
        between = simulated()
        daemon.start("sim")
        after = bounded(clock)
        assert to_utc(clock, before).status.has_time
        assert not to_utc(clock, between).status.has_time
    wait_for(lambda: recorded(after), "the history")
    assert recorded(before)
    assert not recorded(between)


def test_lost_utc_files_are_recreated(new_daemon, chronyd):
    daemon = new_daemon(SIM + utc_config(chronyd.port)).start("sim")
    with daemon.open() as clock:
        before = bounded(clock)
        wait_for((daemon.state_dir / "utc").exists)
        for folder in (daemon.runtime_dir, daemon.state_dir):
            (folder / "utc").rename(folder / "gone")
            shutil.rmtree(folder / "gone")
            wait_for(lambda folder=folder: list(folder.glob("utc/*")), "the files")
        bounded(clock)
        assert to_utc(clock, before).status.has_time


def test_a_utc_history_that_cannot_be_written_is_reported_and_catches_up(new_daemon, chronyd):
    daemon = new_daemon(SIM + utc_config(chronyd.port))
    daemon.state_dir.mkdir()
    (daemon.state_dir / "utc").touch()
    daemon.start("sim")
    assert "can't write the UTC history" in wait_for(lambda: daemon.utc()["history_fault"])
    assert daemon.metrics()["utc_history_healthy",] == 0
    with daemon.open() as clock:
        bounded(clock)
    (daemon.state_dir / "utc").unlink()
    wait_for(lambda: daemon.metrics()["utc_history_healthy",])
