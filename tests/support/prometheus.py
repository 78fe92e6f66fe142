"""Runs a real Prometheus with the shipped config and rules, and lists the dashboard's queries."""

import contextlib
import json
import re
import subprocess
import time
import urllib.parse

from tests.support.harness import ROOT, fetch, free_port

DASHBOARD = ROOT / "config/grafana-dashboard.json"


@contextlib.contextmanager
def prometheus(program, daemon_ports, folder, job="phcsyncd"):
    """Run Prometheus against some daemons, and yield a function that returns a query's results.

    It scrapes and evaluates every 2 s. The function makes a range query if it is given `range_s`,
    as Grafana does for a chart.
    """
    config = (ROOT / "config/prometheus.yml").read_text()
    targets = json.dumps([f"127.0.0.1:{port}" for port in daemon_ports])
    config = config.replace('["127.0.0.1:19588"]', targets).replace("15s", "2s")
    config = config.replace("job_name: phcsyncd", f"job_name: {job}")
    (folder / "config.yml").write_text(config)
    rules = (ROOT / "config/alerts.yml").read_text()
    (folder / "alerts.yml").write_text(rules.replace("interval: 15s", "interval: 2s"))
    port = free_port()
    options = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]

    def query(expression, range_s=0):
        path, fields = "query", {"query": expression}
        if range_s:
            now_s = time.time()
            path, fields = (
                "query_range",
                fields | {"start": now_s - range_s, "end": now_s, "step": 2},
            )
        with contextlib.suppress(OSError):  # it is still starting
            reply = fetch(f"{port}/api/v1/{path}?{urllib.parse.urlencode(fields)}")
            return json.loads(reply)["data"]["result"]
        return []

    with subprocess.Popen([program, *options, f"--web.listen-address=127.0.0.1:{port}"]) as server:
        try:
            yield query
        finally:
            server.terminate()


def dashboard_panels():
    """Return the dashboard's panels, with those of collapsed rows and without the rows."""
    top = json.loads(DASHBOARD.read_text())["panels"]
    return [panel for each in top for panel in each.get("panels", [each])]


def filled_in(expression, **variables):
    """Return a query with Grafana's variables replaced. By default all hosts are chosen."""
    values = {"host": ".*", "clock": ".*", "top": "10", "__rate_interval": "8s", "__range": "1h"}
    return re.sub(r"\$(\w+)", lambda found: (values | variables)[found[1]], expression)


def dashboard_queries(**variables):
    """Return each query of a panel or a variable that needs neither a limit nor an alert."""
    queries = [target["expr"] for panel in dashboard_panels() for target in panel["targets"]]
    for variable in json.loads(DASHBOARD.read_text())["templating"]["list"]:
        if variable["type"] == "query":  # Grafana asks for the series that have the label
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", variable["query"]
            ).groups()
            queries.append(f'{metric}{{{label}!=""}}')
    return [filled_in(q, **variables) for q in queries if not re.search("_limit_|ALERTS", q)]
