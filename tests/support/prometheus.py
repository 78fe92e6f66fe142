"""Runs a real Prometheus with the shipped config and rules, and lists the dashboard's queries."""

import contextlib
import json
import re
import subprocess
import urllib.parse

from tests.support.harness import ROOT, fetch, free_port

DASHBOARD = ROOT / "config/grafana-dashboard.json"


@contextlib.contextmanager
def prometheus(program, daemon_port, folder):
    """Run Prometheus against a daemon, and yield a function that returns a query's results."""
    config = (ROOT / "config/prometheus.yml").read_text()
    config = config.replace("19588", str(daemon_port)).replace("15s", "2s")
    (folder / "config.yml").write_text(config.replace("alerts.yml", f"{ROOT}/config/alerts.yml"))
    port = free_port()
    options = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]

    def query(expression):
        with contextlib.suppress(OSError):  # it is still starting
            reply = fetch(f"{port}/api/v1/query?query={urllib.parse.quote(expression)}")
            return json.loads(reply)["data"]["result"]
        return []

    with subprocess.Popen([program, *options, f"--web.listen-address=127.0.0.1:{port}"]) as server:
        try:
            yield query
        finally:
            server.terminate()


def dashboard_queries():
    """Return the PromQL of every panel and variable in the dashboard, with variables filled in."""
    queries = []

    def collect(part):
        if "expr" in part:
            expression = re.sub(r"\$(instance|clock)", ".*", part["expr"])
            queries.append(expression.replace("$__rate_interval", "1m"))
        elif part.get("type") == "query":  # Grafana asks for the series that have the label
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", part["query"]).groups()
            queries.append(f'{metric}{{{label}!=""}}')

    json.loads(DASHBOARD.read_text(), object_hook=collect)
    return queries
