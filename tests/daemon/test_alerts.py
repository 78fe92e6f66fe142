"""The alert rules, under `promtool test rules`.

A test gives what each target shows from minute to minute, and which alerts must be firing over
which minutes. Every evaluation in those minutes is checked, and no other alert may be firing.
"""

import json

import pytest
import yaml

from tests.support.harness import ROOT, need, run

RULES = ROOT / "config/alerts.yml"
[GROUP] = yaml.safe_load(RULES.read_text())["groups"]
SEVERITIES = {r["alert"]: r["labels"]["severity"] for r in GROUP["rules"] if "alert" in r}
EVALUATION_S = 15


def utc_state(source, state="synchronised"):
    return {f'utc_state{{source="{source}", state="synchronised"}}': int(state == "synchronised")}


def without(page, *prefixes):
    return {series: value for series, value in page.items() if not series.startswith(prefixes)}


#: Pages of metrics, as {series: value}. DOWN is a failed scrape, and GONE is no scrape at all.
HEALTHY = {
    'host_info{host="gpu7"}': 1,
    'clock_state{clock="nic", state="lost"}': 0,
    'clock_state{clock="nic", state="holdover"}': 0,
    'clock_expected{clock="nic"}': 1,
    'clock_state{clock="unused", state="lost"}': 1,
    'clock_expected{clock="unused"}': 0,
    'error_bound_seconds{clock="nic"}': 7e-7,
    'drift_ratio{clock="nic"}': 25e-6,
    'discontinuities_total{clock="nic", kind="system_step"}': 0,
    'history_healthy{clock="nic"}': 1,
    "utc_history_healthy{}": 1,
    "utc_bound_seconds{}": 20e-6,
    "utc_breach_seconds_total{}": 0,
    "utc_recent_breach_seconds{}": 0,
    "utc_recent_unwatched_seconds{}": 0,
    "utc_watched{}": 1,
    "utc_expected{}": 1,
    **utc_state("chrony"),
}
LIMIT = {"utc_limit_seconds{}": 100e-6}
BREACH = {"utc_recent_breach_seconds{}": 46}
FAR = {"utc_bound_seconds{}": 0.2}
NO_SOURCE = without(HEALTHY, "utc_state", "utc_bound") | utc_state("none", "unknown")
NO_SOURCE |= {"utc_watched{}": 0, "utc_expected{}": 0, "utc_recent_unwatched_seconds{}": 300}
DOWN, GONE = {}, None


def lost(source):
    """Return the page of a host whose source gives no bound."""
    return without(HEALTHY, "utc_state", "utc_bound") | utc_state(source, "unknown") | BREACH


def pod(number=1):
    """Return the labels that the Prometheus chart's job for annotated pods gives a target."""
    return (
        f'job="kubernetes-pods", instance="192.0.2.{number}:19588", pod="phcsyncd-{number}", '
        'node="gpu7", app_kubernetes_io_name="phcsyncd"'
    )


def input_series(target, pages, scrape_s, until_min):
    """Yield promtool's series for a target whose page changes at the minutes in `pages`."""
    scrapes = []
    for time_s in range(0, until_min * 60 + 1, scrape_s):
        page = pages.get(max((m for m in pages if m * 60 <= time_s), default=None))
        named = {f"phcsyncd_{series}": value for series, value in (page or {}).items()}
        scrapes.append({} if page is GONE else named | {"up{}": int(page is not DOWN)})
    for series in sorted(set().union(*scrapes)):
        values = [
            f"{now[series]:.9f}" if series in now else "stale" if series in before else "_"
            for before, now in zip([{}, *scrapes], scrapes, strict=False)
        ]
        yield {"series": series.replace("{", f"{{{target}, "), "values": " ".join(values)}


def firing_throughout(first_min, last_min, names, host):
    """Return promtool's check that just these alerts fire at every evaluation, each unchanged."""
    length_s = int((last_min - first_min) * 60)
    evaluations = f'count_over_time(ALERTS{{alertstate="firing"}}[{length_s + 1}s])'
    expected = [f'{{alertname="Phcsyncd{name}", host="{host}"}}' for name in names.split()]
    return {
        "expr": f"avg by (alertname, host) ({evaluations})",
        "eval_time": f"{int(last_min * 60)}s",
        "exp_samples": [{"labels": e, "value": length_s // EVALUATION_S + 1} for e in expected],
    }


@pytest.fixture(params=[15, 60], ids="scraped every {} s".format)
def check(request, tmp_path):
    """A function of {target: {minute: page}} and {(first minute, last minute): alerts' names}."""
    need("promtool")

    def check(targets, firing, host="gpu7"):
        until_min = int(max(last for _, last in firing)) + 1
        series = [
            each
            for target, pages in targets.items()
            for each in input_series(target, pages, request.param, until_min)
        ]
        checks = [firing_throughout(*span, names, host) for span, names in firing.items()]
        test = {"interval": f"{request.param}s", "input_series": series, "promql_expr_test": checks}
        file = {"rule_files": [str(RULES)], "evaluation_interval": f"{EVALUATION_S}s"}
        (tmp_path / "test.yml").write_text(json.dumps(file | {"tests": [test]}))
        run("promtool", "test", "rules", tmp_path / "test.yml")

    return check


def test_a_breach_of_46_s_fires_and_an_alert_stays_on_when_chronyd_dies():
    need("promtool")
    run("promtool", "check", "config", ROOT / "config/prometheus.yml")
    run("promtool", "test", "rules", ROOT / "tests/data/alerts_test.yml")
    assert GROUP["interval"] == f"{EVALUATION_S}s"


#: What makes each alert fire, apart from those for a daemon that does not answer.
FAULTS = {
    "UtcBreach": BREACH,
    "UtcUnwatched": {"utc_watched{}": 0},
    "UtcGap": LIMIT | {"utc_recent_unwatched_seconds{}": 2},
    "NotSynchronised": utc_state("chrony", "holdover"),
    "FarFromUtc": FAR,
    "UtcHistoryFailing": {"utc_history_healthy{}": 0},
    "ClockLost": {'clock_state{clock="nic", state="lost"}': 1},
    "ClockInHoldover": {'clock_state{clock="nic", state="holdover"}': 1},
    "WideBound": {'error_bound_seconds{clock="nic"}': 50e-6},
    "UnusualDrift": {'drift_ratio{clock="nic"}': -300e-6},
    "HistoryFailing": {'history_healthy{clock="nic"}': 0},
}
EVERY_FAULT = HEALTHY | {series: v for fault in FAULTS.values() for series, v in fault.items()}
ALL = " ".join(FAULTS)


def test_each_alert_is_tested_and_in_the_manual_with_its_severity():
    assert {f"Phcsyncd{n}" for n in (*FAULTS, "ClockStepped", "Down", "Missing")} == set(SEVERITIES)
    manual = (ROOT / "docs/metrics.md").read_text()
    assert [name for name, s in SEVERITIES.items() if f"| `{name}` | {s} |" not in manual] == []


@pytest.mark.parametrize("name", FAULTS)
def test_each_alert_fires_alone_and_clears(check, name):
    pages = {0: HEALTHY, 2: HEALTHY | FAULTS[name], 14: HEALTHY}
    check({pod(): pages}, {(0, 1.75): "", (12, 13.75): name, (19, 20): ""})


def test_a_step_fires_for_ten_minutes_or_until_the_daemon_answers(check):
    stepped = HEALTHY | {'discontinuities_total{clock="nic", kind="system_step"}': 1}
    check({pod(): {0: HEALTHY, 2: stepped}}, {(0, 1): "", (2, 10): "ClockStepped", (13, 14): ""})
    check({pod(): {0: HEALTHY, 2: stepped, 4: DOWN}}, {(6, 20): "ClockStepped Down"})


@pytest.mark.parametrize("target", [pod(), 'job="x", instance="a"'], ids=["pod", "static"])
def test_no_alert_resolves_while_the_daemon_is_dead(check, target):
    firing = {(11, 13.75): ALL, (14, 89): f"{ALL} Down", (90, 91): ""}
    check({target: {0: EVERY_FAULT, 12: DOWN, 90: HEALTHY}}, firing)


def test_no_alert_resolves_when_another_pod_takes_over(check):
    targets = {pod(1): {0: EVERY_FAULT, 12: GONE}, pod(2): {13: EVERY_FAULT, 30: HEALTHY}}
    check(targets, {(11, 29): ALL, (36, 37): ""})


def test_a_pod_that_fails_in_place_of_another_is_the_same_alert(check):
    targets = {pod(1): {0: HEALTHY, 2: DOWN, 6: GONE}, pod(2): {7: DOWN, 12: HEALTHY}}
    check(targets, {(0, 3.75): "", (4, 11): "Down", (12, 20): ""})


def test_a_host_that_vanishes_is_missing_and_keeps_its_alerts(check):
    check({pod(): {0: HEALTHY, 2: GONE}}, {(0, 3.75): "", (4, 60): "Missing", (63, 64): ""})
    check({pod(): {0: HEALTHY | BREACH, 2: GONE}}, {(4, 90): "Missing UtcBreach"})


def test_a_daemon_that_never_answered_is_down_and_other_targets_are_not_ours(check):
    others = {'job="kubernetes-pods", instance="192.0.2.1:9100", node="gpu7"': {0: DOWN}}
    check(others | {pod(): {0: DOWN}}, {(2, 5): "Down"})
    check(others | {'job="phcsyncd", instance="a:1"': {0: DOWN}}, {(2, 5): "Down"}, host="a:1")
    check(others | {pod(): {0: HEALTHY}}, {(0, 5): ""})


def test_a_daemon_that_gives_no_name_is_called_by_its_instance(check):
    page = without(HEALTHY, "host_info") | FAULTS["ClockLost"]
    firing = {(1, 4): "ClockLost", (5, 9): "ClockLost Down"}
    check({'job="x", instance="a:1"': {0: page, 3: DOWN}}, firing, host="a:1")


def test_one_hosts_fault_or_silence_does_not_touch_another(check):
    other = without(HEALTHY, "host_info") | {'host_info{host="gpu8"}': 1}
    check({pod(1): {0: HEALTHY | BREACH, 2: DOWN}, pod(2): {0: other}}, {(4, 9): "Down UtcBreach"})


def test_no_alert_resolves_when_the_time_daemon_dies_or_the_source_changes(check):
    pages = {0: HEALTHY | FAR, 3: lost("chrony"), 12: lost("timesyncd"), 14: lost("ena")}
    firing = {(1, 2.75): "FarFromUtc", (3, 8): "FarFromUtc UtcBreach"}
    check({pod(): pages}, firing | {(10, 30): "FarFromUtc UtcBreach NotSynchronised"})


def test_a_change_between_healthy_sources_fires_nothing(check):
    pages = {0: HEALTHY, 3: without(HEALTHY, "utc_state") | utc_state("sfptpd")}
    check({pod(): pages}, {(0, 15): ""})


def test_a_restart_that_no_longer_finds_the_dead_time_daemon_still_pages(check):
    forgotten = NO_SOURCE | {"utc_expected{}": 1}
    pages = {0: lost("chrony"), 6: forgotten | BREACH, 11: forgotten}
    firing = {(5, 6.25): "UtcBreach NotSynchronised", (11, 20): "UtcUnwatched NotSynchronised"}
    check({pod(): pages}, firing | {(6.5, 10.75): "UtcBreach NotSynchronised UtcUnwatched"})


def test_a_host_with_no_source_pages_only_if_it_has_a_limit(check):
    check({pod(): {0: NO_SOURCE}}, {(0, 15): ""})
    check({pod(): {0: HEALTHY | FAR, 3: NO_SOURCE}}, {(1, 2): "FarFromUtc", (3, 15): ""})
    limited = NO_SOURCE | LIMIT | {"utc_expected{}": 1}
    check({pod(): {0: limited}}, {(0.5, 4): "UtcUnwatched UtcGap"})


def test_a_wide_bound_within_the_hosts_own_limit_fires_nothing(check):
    check({pod(): {0: HEALTHY | FAR | {"utc_limit_seconds{}": 2}}}, {(0, 5): ""})


def test_a_breach_that_the_first_sample_holds_fires_at_once(check):
    after = HEALTHY | {"utc_breach_seconds_total{}": 46}
    check({pod(): {1: after | BREACH, 6: after}}, {(1, 5.75): "UtcBreach", (6, 8): ""})


def test_a_breach_while_prometheus_could_not_scrape_fires_afterwards(check):
    pages = {0: HEALTHY, 2: DOWN, 30: HEALTHY | {"utc_breach_seconds_total{}": 46}}
    check({pod(): pages}, {(4, 29): "Down", (30, 34): "UtcBreach", (35, 36): ""})


def test_a_restart_does_not_bring_back_an_old_breach(check):
    old = HEALTHY | {"utc_breach_seconds_total{}": 46}
    check({pod(): {0: old, 8: DOWN, 9: HEALTHY}}, {(0, 20): ""})
