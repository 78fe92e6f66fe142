"""The dashboard's file, and its queries and the alerts on a real Prometheus with real daemons."""

import contextlib
import itertools
import json
import signal
import sys

import pytest

from tests.conftest import open_folder
from tests.support.harness import CPU, ROOT, SIM, Daemon, need, run, wait_for
from tests.support.prometheus import (
    DASHBOARD,
    dashboard_panels,
    dashboard_queries,
    filled_in,
    prometheus,
)
from tests.support.time_daemons import Chronyd, StandInChronyd, utc_config

PANELS = {panel["title"]: panel for panel in dashboard_panels()}


def test_the_committed_dashboard_is_what_the_script_generates(tmp_path):
    run(sys.executable, ROOT / "packages/grafana_dashboard.py", tmp_path / "new.json")
    assert DASHBOARD.read_text() == (tmp_path / "new.json").read_text(), "run `make dashboard`"


def test_every_panel_has_a_description_a_unit_and_its_own_place():
    for title, panel in PANELS.items():
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"], title
        assert all('host=~"$host"' in target["expr"] for target in panel["targets"]), title
    places = [panel["gridPos"] for panel in dashboard_panels()]
    cells = [
        cell
        for p in places
        for cell in itertools.product(
            range(p["x"], p["x"] + p["w"]), range(p["y"], p["y"] + p["h"])
        )
    ]
    assert len(cells) == len(set(cells)) and max(cells)[0] < 24


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Yield the query function of a Prometheus that scrapes three hosts, under another job name.

    `good` has a PHC and no limit, `wide` is over its limit, and `bare` has no source of UTC.
    """
    need("prometheus")
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(StandInChronyd()).port
        configs = {
            "good": SIM + "phc_offset_ns = 37_000_000_000\n" + CPU + utc_config(port),
            "wide": SIM.replace("25000", "-90000")
            + utc_config(port, limit='"1ms"', extra_ns=10**9),
            "bare": SIM,
        }
        ports = []
        for host, config in configs.items():
            daemon = Daemon(stack.enter_context(open_folder()), f'host = "{host}"\n{config}')
            ports.append(stack.enter_context(daemon).start("sim").port)
        folder = tmp_path_factory.mktemp("prometheus")
        yield stack.enter_context(prometheus("prometheus", ports, folder, job="kubernetes-pods"))


def results(query, target, **variables):
    """Return a target's results, from an instant or a range query as Grafana would make it."""
    return query(filled_in(target["expr"], **variables), range_s=60 * target["range"])


def test_each_query_returns_data(fleet):
    for title, panel in PANELS.items():
        for target in panel["targets"]:
            wait_for(lambda t=target: results(fleet, t), f"{title}, {target['refId']}")
    for expression in dashboard_queries(host="good"):
        wait_for(lambda e=expression: fleet(e), expression)


def test_the_panels_show_which_host_is_wrong(fleet):
    def shown(title, number=0, **variables):
        """Return the newest value of each of a query's series, by its labels' values."""
        return {
            " ".join(each["metric"].values()): float(each.get("values", [each.get("value")])[-1][1])
            for each in results(fleet, PANELS[title]["targets"][number], **variables)
        }

    def states():
        [mapping] = PANELS["State of UTC"]["fieldConfig"]["defaults"]["mappings"]
        return {h: mapping["options"][f"{n:.0f}"]["text"] for h, n in shown("State of UTC").items()}

    expected = {"good": "synchronised", "wide": "breach", "bare": "no source"}
    wait_for(lambda: states() == expected, "the states")
    counts = {"Hosts": 3, "Not answering": 0, "No bound to UTC": 0, "In breach": 1}
    wait_for(lambda: {title: shown(title).get("") for title in counts} == counts, "the summary")
    assert [host for host, seconds in shown("Worst hosts").items() if seconds] == ["wide"]
    assert shown("Worst hosts", 1) == {"wide": pytest.approx(1000, rel=0.1)}
    for title in ("State of UTC", "Bound to UTC", "Bound to UTC as a share of the limit"):
        assert list(shown(title, top="1")) == ["wide"], title
    drift = {"sim wide": pytest.approx(-90, abs=0.1)}
    wait_for(lambda: shown("Drift of the counters", top="1", clock="sim") == drift, "the drift")


def test_alerts_stay_on_when_a_real_chronyd_and_then_phcsyncd_are_killed(new_daemon, tmp_path):
    need("prometheus")

    def wait_until_firing_with(condition):
        firing = 'ALERTS{alertname="PhcsyncdUtcBreach", alertstate="firing", host="gpu7"}'
        [alert] = wait_for(lambda: query(f"{firing} and on () {condition}"), condition, 120)
        assert alert["metric"]["severity"] == "critical"

    with Chronyd.local() as server, Chronyd.following(server) as chronyd:
        wait_for(lambda: chronyd.tracking().get("leap") == "Normal", "chronyd to synchronise")
        daemon = new_daemon('host = "gpu7"\n' + SIM + utc_config(chronyd.port)).start("sim")
        daemon.wait_utc("synchronised")
        with prometheus("prometheus", [daemon.port], tmp_path, job="kubernetes-pods") as query:
            wait_for(lambda: query("phcsyncd:utc_synchronised:bool == 1"), "the rules to run")
            assert query('ALERTS{alertname="PhcsyncdUtcBreach"}') == []
            chronyd.stop()
            wait_until_firing_with("phcsyncd:utc_synchronised:bool == 0")
            daemon.stop(signal.SIGKILL)
            wait_until_firing_with('ALERTS{alertname="PhcsyncdDown", host="gpu7"}')
    report = daemon.cli("history", "audit", "--limit", "1s", "--json", status=4).stdout
    assert json.loads(report)["host"] == "gpu7"
