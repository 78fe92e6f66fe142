"""The metrics, the alert rules and the dashboard, with a real Prometheus."""

import json
import os
import re
import signal

import pytest
import yaml

from tests.conftest import open_folder
from tests.support.harness import CPU, ROOT, SIM, Daemon, fetch, need, run, wait_for
from tests.support.prometheus import DASHBOARD, dashboard_queries, prometheus
from tests.support.time_daemons import StandInChronyd, utc_config

STATES = ("starting", "tracking", "holdover", "lost")


@pytest.fixture(scope="module")
def daemon():
    """Yield a daemon with a PHC and a bound to UTC, so that it serves every metric."""
    config = SIM + "phc_offset_ns = 37_000_000_000\n" + CPU
    with (
        StandInChronyd() as chronyd,
        open_folder() as folder,
        Daemon(folder, config + utc_config(chronyd.port)) as shared,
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


def test_prometheus_returns_the_drift_and_data_for_every_panel(daemon, tmp_path):
    need("prometheus")
    with prometheus("prometheus", daemon.port, tmp_path) as query:
        drift = 'abs(phcsyncd_drift_ratio{clock="sim"} - 25e-6) < 0.1e-6'
        wait_for(lambda: query(drift), "a drift of 25 ppm")
        queries = dashboard_queries()
        assert len(queries) == DASHBOARD.read_text().count("phcsyncd_") > 10
        for expression in queries:
            wait_for(lambda e=expression: query(e), expression)


def test_the_dashboard_json_is_formatted_with_one_value_per_line():
    text = DASHBOARD.read_text()
    assert text == json.dumps(json.loads(text), indent=2, ensure_ascii=False) + "\n"


def test_each_alert_fires_and_clears(daemon):
    need("promtool")
    run("promtool", "check", "config", ROOT / "config/prometheus.yml")
    run("promtool", "test", "rules", ROOT / "tests/data/alerts_test.yml")
    rules = yaml.safe_load((ROOT / "config/alerts.yml").read_text())["groups"][0]["rules"]
    tested = (ROOT / "tests/data/alerts_test.yml").read_text()
    served = {f"phcsyncd_{key[0]}" for key in daemon.metrics()}
    for rule in rules:
        assert tested.count(f'"{rule["alert"]}"') >= 2
        assert set(re.findall(r"phcsyncd_\w+", rule["expr"])) <= served
