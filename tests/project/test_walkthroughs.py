"""The manual's walk-throughs, each run in one shell and checked against the true times."""

import contextlib
import csv
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.conftest import open_folder
from tests.support.harness import ROOT, need, run
from tests.support.manual import differences

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def walked(page):
    """Run a page's commands in a new folder, and yield that folder.

    Each command must succeed, and print what the page shows, with numbers of the same kind.
    """
    blocks = re.findall(r"(?ms)^```shell-session\n(.*?)^```", (ROOT / "docs" / page).read_text())
    steps = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks))
    assert len(steps) > 3
    env = {key: value for key, value in os.environ.items() if not key.startswith("PHCSYNCD")}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{env['PATH']}"
    options = {"stdout": subprocess.PIPE, "text": True, "env": env, "start_new_session": True}
    with open_folder() as folder:
        (folder / "examples").symlink_to(ROOT / "examples")
        (folder / "walk").write_text("".join(f"{c}\nprintf '\\0%s\\0' $?\n" for c, _ in steps))
        with subprocess.Popen(["bash", "walk"], cwd=folder, **options) as shell:
            try:
                outputs = shell.stdout.read().split("\0")
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
        for (command, shown), printed, status in zip(
            steps, outputs[:-1:2], outputs[1::2], strict=True
        ):
            assert (status, differences(printed, shown)) == ("0", []), command
        yield folder


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_the_latency_walkthrough_gives_delays_within_their_bounds():
    with walked("walk-latency.md") as folder:
        times = rows(folder / "demo/times.csv")
    assert len(times) == 2000
    for row in times:
        error_ns = int(row["cqe_time_ns"]) - int(row["post_time_ns"]) - int(row["true_ns"])
        assert abs(error_ns) <= int(row["cqe_bound_ns"]) + int(row["post_bound_ns"])
    assert {row["qp"] for row in times if int(row["true_ns"]) > 6000} == {"orders"}


def test_the_capture_walkthrough_gives_times_within_their_bound():
    need("tshark", "capinfos")
    with walked("walk-capture.md") as folder:
        path, fields = folder / "demo/rx.pcapng", ["-eframe.time_epoch", "-edata.data"]
        packets = run("tshark", "-r", path, "-Tfields", *fields).stdout.splitlines()
        bound_ns = int(re.search(r"worst bound (\d+) ns", run("capinfos", "-k", path).stdout)[1])
    assert len(packets) == 3
    for seconds, payload in map(str.split, packets):
        assert abs(int(seconds.replace(".", "")) - int(payload, 16)) <= bound_ns


def test_the_one_way_delay_walkthrough_gives_intervals_that_hold_the_true_delays():
    with walked("walk-delay.md") as folder:
        delays = [row for row in rows(folder / "hosts/delays.csv") if row["delay_ns"]]
    assert len(delays) > 14_000
    for row in delays:
        assert int(row["delay_least_ns"]) <= int(row["true_delay_ns"]) <= int(row["delay_most_ns"])
