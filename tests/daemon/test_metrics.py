"""The metrics that a real daemon serves."""

import json
import os
import re
import signal

import pytest

from tests.conftest import open_folder
from tests.support.harness import CPU, ROOT, SIM, Daemon, fetch, need, run, wait_for
from tests.support.prometheus import DASHBOARD
from tests.support.time_daemons import StandInChronyd, utc_config

STATES = ("starting", "tracking", "holdover", "lost")


@pytest.fixture(scope="module")
def daemon():
    """Yield a daemon with a PHC, a bound to UTC and a limit, so that it serves every metric."""
    config = SIM + "phc_offset_ns = 37_000_000_000\n" + CPU
    with (
        StandInChronyd() as chronyd,
        open_folder() as folder,
        Daemon(folder, config + utc_config(chronyd.port, limit='"1ms"')) as shared,
    ):
        shared.start("sim", "sim.phc", "cpu").wait_utc("synchronised")
        yield shared


def test_promtool_accepts_the_metrics_and_the_manual_lists_each(daemon):
    need("promtool")
    text = fetch(f"{daemon.port}/metrics")
    done = run("promtool", "check", "metrics", input=text)
    assert done.stdout + done.stderr == ""
    assert max(map(abs, daemon.metrics().values())) < 10**9
    manual = (ROOT / "docs/metrics.md").read_text()
    assert [
        name for name in re.findall(r"# TYPE phcsyncd_(\w+)", text) if f"`{name}" not in manual
    ] == []
    assert [
        key
        for key in daemon.metrics()
        if key[0] == "discontinuities_total" and f"`{key[2]}`" not in manual
    ] == []


def test_each_state_is_distinct_and_sample_age_rises_while_the_sampler_hangs(new_daemon):
    daemon = new_daemon("holdover_seconds = 2\nbursts_per_second = 4\n" + SIM).start()

    def age_when(state):
        def scrape():
            metrics = daemon.metrics()
            assert sum(metrics["clock_state", "sim", other] for other in STATES) == 1
            return metrics["clock_state", "sim", state] and metrics

        return wait_for(scrape, state).get(("sample_age_seconds", "sim"))

    def is_new_sampler_stopped():
        return [os.kill(pid, signal.SIGSTOP) for pid in daemon.samplers()]

    wait_for(is_new_sampler_stopped)
    if daemon.clocks()["sim"]["state"] == "starting":
        assert age_when("starting") is None
    os.kill(daemon.samplers()[0], signal.SIGCONT)
    fresh = age_when("tracking")
    wait_for(is_new_sampler_stopped)
    assert fresh < age_when("holdover") < age_when("lost")
    age_when("tracking")


def test_the_rules_and_the_dashboard_use_only_metrics_that_are_served(daemon):
    served = {f"phcsyncd_{key[0]}" for key in daemon.metrics()}
    for path in (ROOT / "config/alerts.yml", DASHBOARD):
        assert set(re.findall(r"phcsyncd_\w+", path.read_text())) - served == set()


def test_the_host_has_the_name_that_its_audit_has(new_daemon):
    daemon = new_daemon(SIM, env={"PHCSYNCD_HOST": "Node-7"}).start("sim")

    def names():
        return [key[1] for key in daemon.metrics() if key[0] == "host_info"]

    def audited():
        done = daemon.cli("history", "audit", "--limit", "1ms", "--json", status=None)
        return done.stdout and json.loads(done.stdout)["host"]

    assert names() == [wait_for(audited, "a history")]
    daemon.reload('host = "renamed"\n' + SIM)
    assert names() == ["renamed"]
