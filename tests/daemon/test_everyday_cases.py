"""Recent stamps convert with no options, even after a reboot and with a counter that wraps."""

import json
import time

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.history.catalogue import History
from tests.conftest import open_folder
from tests.support.captures import pcap
from tests.support.harness import Daemon, simulated, wait_for
from tests.support.histories import S, seconds, write
from tests.support.logs import ConvertResult, as_text

#: This counter wraps in 8.6 s, so its holdover limit is 3.4 s.
NARROW = '[[clock]]\nname = "sim"\nsource = "simulated"\nkhz = 1000000\nbits = 33\n'
WIDE = '[[clock]]\nname = "wide"\nsource = "simulated"\nkhz = 1000000\nbits = 64\n'
BITS = {"sim": 33, "wide": 64}


@pytest.fixture(scope="module")
def rebooted():
    """Yield a daemon with an earlier boot in its history, and an old stamp for each clock.

    The stamps are from this boot, and are older than the holdover limit.
    """
    config = "holdover_seconds = 3.4\n" + NARROW + "phc_offset_ns = 37_000_000_000\n" + WIDE
    with open_folder() as folder, Daemon(folder, config) as daemon:
        daemon.start("sim", "wide", "sim.phc")
        wait_for(
            lambda: len({r.description.clock for r in History(daemon.state_dir, print).runs()}) == 3
        )
        daemon.stop()
        # Replace the history with that of a boot a day ago, which had the same counter values.
        runs = History(daemon.state_dir, print).runs()
        for path in daemon.state_dir.glob("history/*/*.phch"):
            path.unlink()
        for run in {run.description.clock: run for run in runs}.values():
            about = run.description._replace(boot_id="earlier")
            first = run.first.first - 86_400 * S * about.is_phc
            write(daemon.state_dir, about, seconds(120, first, run.first.time_ns - 86_400 * S, 1))
        for path in daemon.runtime_dir.glob("clocks/v1/*"):
            path.unlink()
        daemon.start("sim", "wide", "sim.phc")
        old = {name: simulated(10**6, 0, bits) for name, bits in BITS.items()}
        time.sleep(3.6)
        yield daemon, old


def holds(truth, time_ns, bound_ns):
    """Return whether a printed time and bound cover the true time."""
    return truth.admits(phcsyncd.Time(int(time_ns), int(bound_ns), Status.LIVE, 0))


def on_the_command_line(daemon, name, truth, *options, status=0):
    """Convert one stamp with `convert --json`, and return its row and standard error."""
    done = daemon.cli("convert", "--clock", name, "--json", *options, truth.stamp, status=status)
    return json.loads(done.stdout)["times"][0], done.stderr


@pytest.mark.parametrize("name", BITS)
def test_a_fresh_stamp_needs_no_option(rebooted, convert_in_c, name):
    daemon, truth = rebooted[0], simulated(10**6, 0, BITS[name])
    row, stderr = on_the_command_line(daemon, name, truth)
    assert holds(truth, row["time_ns"], row["bound_ns"]) and not stderr and row["epoch"] == 2
    truth = simulated(10**6, 0, BITS[name])
    with daemon.open(name) as clock, daemon.connect() as client:
        answers = [clock.convert(truth.stamp), *client.convert(name, [truth.stamp])]
    assert all(map(truth.admits, [*answers, *convert_in_c(daemon, name, [truth.stamp])]))


@pytest.mark.parametrize("name", BITS)
def test_a_log_that_was_just_written_needs_no_option(rebooted, tmp_path, name):
    daemon, truths = rebooted[0], []
    for _ in range(20):
        truths.append(simulated(10**6, 0, BITS[name]))
        time.sleep(0.01)
    (path := tmp_path / "log.csv").write_text(as_text(truth.stamp for truth in truths))
    printed = daemon.cli("convert", "--clock", name, "--input", path).stdout
    rows = [row.split(",") for row in printed.splitlines()[1:]]
    assert all(holds(truth, *row[1:3]) for truth, row in zip(truths, rows, strict=True))


def test_an_old_stamp_of_a_phc_that_keeps_the_date_needs_no_option(rebooted, tmp_path):
    daemon, old = rebooted
    stamp = old["sim"].earliest_ns + 37 * S
    truth = old["sim"]._replace(stamp=stamp)
    for more in ([], ["--history", daemon.state_dir]):
        row, _ = on_the_command_line(daemon, "sim.phc", truth, *more)
        assert abs(int(row["time_ns"]) - truth.earliest_ns) <= row["bound_ns"]
    (path := tmp_path / "in.pcap").write_bytes(pcap([stamp]))
    convert = "convert", "--clock", "sim.phc", "--all-hardware", "--input", path
    assert "1 settled" in daemon.cli(*convert, "--output", tmp_path / "out.pcap").stderr


def test_an_older_stamp_is_refused_with_the_option_for_each_boot(rebooted):
    daemon, truth = rebooted[0], rebooted[1]["wide"]
    row, stderr = on_the_command_line(daemon, "wide", truth, status=3)
    earlier, this = (
        on_the_command_line(daemon, "wide", truth, *o)[0] for o in ConvertResult([], stderr).choices
    )
    assert row["status"] == "ambiguous" and len(row["choices"]) == 2
    assert holds(truth, this["time_ns"], this["bound_ns"]) and earlier["epoch"] == 1


def test_a_reader_assumes_this_boot_unless_the_window_allows_other_candidates(rebooted):
    daemon, old = rebooted
    with daemon.open("wide") as clock, daemon.connect() as client:
        assert old["wide"].admits(clock.convert(old["wide"].stamp))
        ask = {"near_ns": old["wide"].earliest_ns - 86_400 * S}
        for times in (
            clock.convert_many([old["wide"].stamp], **ask),
            client.convert("wide", [old["wide"].stamp], **ask),
            client.convert("sim", [old["sim"].stamp], near_ns=time.time_ns(), within_ns=60 * S),
        ):
            assert list(times.status) == [Status.AMBIGUOUS]
