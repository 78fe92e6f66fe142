"""A real Prometheus, with the shipped config, rules and dashboard."""

import contextlib
import json
import re
import subprocess
import urllib.parse

from tests.harness import ROOT, fetch, free_port


@contextlib.contextmanager
def prometheus(program, daemon_port, folder):
    """Yield a function that returns a query's results."""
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
    for panel in json.loads((ROOT / "config/grafana-dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", []):
            expression = re.sub(r"\$(instance|clock)", ".*", target["expr"])
            yield expression.replace("$__rate_interval", "1m")
