"""Alignment of three real daemons' clocks, from one run of examples/three_hosts.py.

The hosts are named ash, beech and cedar. Every message goes to or from beech, and cedar's counter
is narrowed so that it wraps during the run.
"""

import io
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import phcsyncd
from examples import three_hosts
from examples.three_hosts import SECOND
from tests.conftest import open_folder
from tests.support.fleets.judging import Verdict, judge
from tests.support.harness import ROOT, cli, raw_ns, simulated, wait_for

EXAMPLE = sys.executable, ROOT / "examples/three_hosts.py"
#: Cedar wraps every 13 s.
ASH, BEECH, CEDAR = HOSTS = (*three_hosts.HOSTS[:2], three_hosts.HOSTS[2]._replace(bits=32))
WITH_A_WRAP = f"from examples.three_hosts import *; main(Path(sys.argv[1]), {HOSTS})"
MOST_ERROR_NS = 100
#: The least delay from ash to cedar, through beech. No interval can be narrower than that each way.
PATH_NS = 8_000
#: The delay of the made-up messages from ash to cedar, which the alignment was not built from.
UNSEEN_DELAY_NS = 7_777


class ExampleRun(NamedTuple):
    """The output of one run of the example, and the alignment that was made from it."""

    folder: Path
    printed: str
    messages: pd.DataFrame
    #: The span of the run without its first and last second, on CLOCK_MONOTONIC_RAW.
    middle_ns: range
    #: Readings of each host's counter, which the test took itself in that time.
    truths: dict
    verdict: Verdict

    @property
    def alignment(self):
        return self.folder / "fleet.phca"

    @property
    def near_ns(self):
        return self.truths[ASH][0].earliest_ns


def raw_ns_of(rows):
    """Return the raw time at which each message passed beech, whose counter never wraps."""
    stamps = rows.sent.where(rows["from"] == BEECH.name, rows.received).astype(float)
    return stamps * 1e15 / (BEECH.khz * (SECOND + BEECH.drift_ppb))


def align(folder, messages, histories, sent):
    """Align the messages, and return how the result compares with their true delays."""
    return judge(folder, pa.Table.from_pandas(messages), "--sent", sent, "--history", histories)


@pytest.fixture(scope="module")
def example_run(tmp_path_factory):
    """Run the example once, read the true counters meanwhile, and align its messages."""
    folder, readings = tmp_path_factory.mktemp("scene") / "three hosts", []

    def read_until_done():
        readings.append((raw_ns(), {host: simulated(*host[1:]) for host in HOSTS}))
        return example.poll() is not None

    command = sys.executable, "-c", WITH_A_WRAP, folder
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as example:
        try:
            wait_for(read_until_done, "the example", timeout_s=120)
        finally:
            example.terminate()
        printed = example.stdout.read()
    assert example.returncode == 0
    messages = pd.read_csv(folder / "messages.csv")
    at_ns = raw_ns_of(messages)
    middle_ns = range(int(at_ns.min()) + SECOND, int(at_ns.max()) - SECOND)
    truths = {host: [each[host] for ns, each in readings if ns in middle_ns] for host in HOSTS}
    verdict = align(folder, messages, folder, "wire")
    return ExampleRun(folder, printed, messages, middle_ns, truths, verdict)


def check_delays(example_run, verdict):
    """Assert that each delay in the middle of the run is settled, accurate and in its interval."""
    rows = verdict.rows[
        raw_ns_of(verdict.rows).between(example_run.middle_ns[0], example_run.middle_ns[-1])
    ]
    assert (verdict.exit_status, verdict.warnings) == (0, "")
    assert len(rows) > 0.85 * len(example_run.messages)
    assert set(rows.delay_status) == {"settled"}
    assert rows.error_ns.abs().max() <= MOST_ERROR_NS
    assert verdict.missed.empty


def test_the_example_has_a_wrap_a_queue_and_two_hosts_that_exchange_nothing(example_run):
    rows = example_run.messages
    assert (np.diff(rows.sent[rows["from"] == "cedar"]) < 0).any()
    queued = rows[rows.true_delay_ns > 20_000]
    assert set(zip(queued["from"], queued["to"], strict=True)) == {("beech", "cedar")}
    assert np.ptp(raw_ns_of(queued)) == pytest.approx(6 * SECOND, rel=0.02)
    assert ((rows["from"] == "beech") | (rows["to"] == "beech")).all()


def test_every_delay_is_within_100_ns_and_inside_its_interval(example_run):
    check_delays(example_run, example_run.verdict)


def test_the_printed_command_names_the_congested_direction(example_run):
    assert "simulated" in example_run.printed
    program, *arguments = shlex.split(example_run.printed.splitlines()[-1])
    done = cli(*arguments)
    assert (program, done.stderr) == ("phcsyncd", "")
    assert "Most queued: beech/nic to cedar/nic" in done.stdout


@pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.name)
def test_aligned_times_match_the_system_clock(example_run, host):
    """All three hosts share this machine's system clock, so it is also the reference's."""
    clock = phcsyncd.open_alignment(example_run.alignment).clock(f"{host.name}/nic")
    truths = example_run.truths[host]
    answers = [clock.convert(truth.stamp, near_ns=truth.earliest_ns) for truth in truths]
    assert len(truths) > 10
    assert [(t, a) for t, a in zip(truths, answers, strict=True) if not t.admits(a)] == []


@pytest.fixture(scope="module")
def unseen(example_run):
    """Return the path of a table of made-up messages from ash to cedar."""
    at_ns, path = example_run.middle_ns[:: SECOND // 100], example_run.folder / "unseen.csv"
    received = [CEDAR.stamp(ns + UNSEEN_DELAY_NS) for ns in at_ns]
    pd.DataFrame({"sent": map(ASH.stamp, at_ns), "received": received}).to_csv(path, index=False)
    return path


def check_unseen(delays_ns, bounds_ns):
    """Assert that the made-up messages have the right delay, and bounds that suit the path."""
    assert np.abs(np.array(delays_ns) - UNSEEN_DELAY_NS).max() <= MOST_ERROR_NS
    assert PATH_NS <= min(bounds_ns) <= 2 * PATH_NS


def test_open_alignment_joins_two_hosts_through_the_third(example_run, unseen):
    alignment, rows = phcsyncd.open_alignment(example_run.alignment), pd.read_csv(unseen)
    sent = list(alignment.clock("ash/nic").convert_many(rows.sent))
    received = [
        alignment.clock("cedar/nic").convert(stamp, near_ns=near.time_ns)
        for stamp, near in zip(rows.received, sent, strict=True)
    ]
    pairs = list(zip(sent, received, strict=True))
    check_unseen(
        [b.time_ns - a.time_ns for a, b in pairs], [a.bound_ns + b.bound_ns for a, b in pairs]
    )


def test_convert_joins_two_hosts_through_the_third(example_run, unseen):
    clocks = "--clock", "sent=ash/nic", "--clock", "received=cedar/nic"
    done = cli(
        "convert",
        "--align",
        example_run.alignment,
        *clocks,
        "--near",
        example_run.near_ns,
        "--input",
        unseen,
    )
    rows = pd.read_csv(io.StringIO(done.stdout))
    check_unseen(
        rows.received_time_ns - rows.sent_time_ns, rows.sent_bound_ns + rows.received_bound_ns
    )


def test_latency_joins_two_hosts_through_the_third(example_run, unseen):
    start = "--start", "sent", "--start-clock", "ash/nic"
    end = "--end", "received", "--end-clock", "cedar/nic"
    options = (
        "--align",
        example_run.alignment,
        "--near",
        example_run.near_ns,
        "--worst",
        10_000,
        "--json",
    )
    rows = pd.DataFrame(json.loads(cli("latency", unseen, *start, *end, *options).stdout)["worst"])
    assert len(rows) == len(pd.read_csv(unseen))
    check_unseen(rows.delay_ns, rows.bound_ns)


@pytest.fixture(scope="module")
def acknowledged(example_run):
    """Return the messages reversed, as if each acknowledged a message that went the other way."""
    swapped = {"from": "to", "to": "from", "sent": "received", "received": "sent"}
    return example_run.messages.rename(columns=swapped)


def test_stamps_at_the_acknowledgement_align_as_acked(example_run, acknowledged, tmp_path):
    check_delays(example_run, align(tmp_path, acknowledged, example_run.folder, "acked"))


def test_stamps_at_the_acknowledgement_are_refused_as_wire(example_run, acknowledged, tmp_path):
    acknowledged.to_csv(tmp_path / "acked.csv", index=False)
    options = "--history", example_run.folder, "--output", tmp_path / "wrong.phca"
    done = cli("align", tmp_path / "acked.csv", "--sent", "wire", *options, status=1)
    assert "the likely choice is --sent acked" in done.stderr
    assert (done.stdout, os.listdir(tmp_path)) == ("", ["acked.csv"])


def test_an_interrupted_example_leaves_no_daemon(tmp_path):
    with open_folder() as homes:
        env = os.environ | {"TMPDIR": str(homes)}
        with subprocess.Popen([*EXAMPLE, tmp_path], stdout=subprocess.PIPE, env=env) as example:
            example.stdout.readline()
            daemons = Path(f"/proc/{example.pid}/task/{example.pid}/children").read_text().split()
            example.send_signal(signal.SIGHUP)  # a daemon would only reload on this signal
        assert (example.returncode, len(daemons), os.listdir(homes)) == (1, 3, [])
    assert [pid for pid in daemons if Path("/proc", pid).exists()] == []
