"""Asks each release's history of a counter that wrapped, with the window stated."""

import json
import time

import pytest

import phcsyncd
from tests.release.conftest import COMMITS, build_release
from tests.support.harness import SIM, cli, run, simulated

pytestmark = pytest.mark.slow

BITS = 29  # The counter wraps every 3.4 s.
S = 10**9
FIELDS = "time_ns", "bound_ns", "status", "epoch"


def fields(output):
    [answer] = json.loads(output)["times"]
    return [answer[name] for name in FIELDS]


@pytest.mark.parametrize("version", COMMITS)
def test_a_stated_window_gives_the_answer_that_the_release_gave(
    version, new_daemon, tmp_path, tmp_path_factory
):
    release, export = build_release(tmp_path_factory, version), tmp_path / "export"
    config = SIM.replace("48", str(BITS)) + '[utc]\nsource = "none"\n' * (version != "1.0.0")
    daemon = new_daemon(config, command=release.command).start("sim")
    events = []
    for _ in range(5):
        events.append((simulated(bits=BITS).stamp, time.time_ns()))
        time.sleep(1.5)
    daemon.stop()
    run(*release.command, "history", "export", "--output", export, env=daemon.env)

    for path in (export, daemon.state_dir):
        for stamp, near_ns in events:
            convert = ["convert", "--clock", "sim", "--json", "--history", path, stamp]
            before = fields(run(*release.command, *convert, "--near", near_ns).stdout)
            assert before[2] == "settled"
            for window in (["--near", near_ns], ["--since", near_ns - S, "--until", near_ns + S]):
                assert fields(cli(*convert, *window).stdout) == before
            clock = phcsyncd.open_history(path, "sim", since_ns=near_ns - S, until_ns=near_ns + S)
            assert clock.convert(stamp).time_ns == int(before[0])
