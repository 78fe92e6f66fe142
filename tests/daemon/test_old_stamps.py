"""A stamp that is too old for the daemon is refused with advice to use the history."""

import shutil

import pytest

import phcsyncd
from phcsyncd.reader.clock import clock_over
from tests.support.captures import pcap
from tests.support.harness import CPU, SIM, settled, simulated, wait_for
from tests.support.histories import FIRST, NIC, T0, S, seconds
from tests.support.stores import InSharedMemory, stamp_at


def refusal(clock, stamp, **keywords):
    """Return the message for a stamp that gets no time. It must recommend the history."""
    with pytest.raises(phcsyncd.NoTime, match=r"--history \(open_history\)") as caught:
        clock.convert(stamp, **keywords)
    return str(caught.value)


def commands(folder, stamp):
    """Save the stamp in a table and in a capture, and return the commands that read them."""
    (folder / "log.csv").write_text(f"post,stamp\n{stamp},{stamp}\n")
    (folder / "log.pcap").write_bytes(pcap([stamp]))
    return [
        ["convert", "--input", folder / "log.csv"],
        ["convert", "--input", folder / "log.pcap", "--output", folder / "out.pcap"],
        ["latency", folder / "log.csv", "--start", "post", "--end", "stamp"],
    ]


def test_after_a_reboot_each_command_recommends_the_history_which_has_the_time(
    new_daemon, tmp_path
):
    daemon = new_daemon().start("sim")
    old = simulated()
    answer = settled(daemon.open(), old)
    daemon.stop()
    shutil.rmtree(daemon.runtime_dir)
    daemon.start("sim")
    # In the last boot, the counter may have been below its present value, or above it.
    for stamp, words in ((old.stamp, "older than"), ((old.stamp + 10**12) % 2**48, "reboot")):
        assert words in refusal(daemon.open(), stamp)
        for command in (["convert", stamp], *commands(tmp_path, stamp)):
            assert "--history" in daemon.cli(*command, "--clock", "sim", status=3).stderr
    assert phcsyncd.open_history(daemon.state_dir, "sim").convert(old.stamp) == answer


def test_a_stale_or_retired_clock_recommends_the_history(new_daemon, tmp_path):
    daemon = new_daemon("holdover_seconds = 0.5\n" + SIM).start("sim")
    clock, old = daemon.open(), simulated()
    daemon.stop()
    wait_for(lambda: clock.convert_many([old.stamp])[0].status == phcsyncd.Status.STALE)
    assert "stale" in refusal(clock, old.stamp)
    for command in commands(tmp_path, old.stamp):
        assert "--history" in daemon.cli(*command, "--clock", "sim", status=3).stderr
    daemon.start("sim").reload(CPU)
    assert "retired" in refusal(clock, old.stamp)


def test_a_stamp_in_a_gap_or_far_from_near_ns_recommends_the_history(tmp_path):
    kept = InSharedMemory(tmp_path)
    kept.put(NIC, seconds(10) + seconds(10, stamp_at(20 * S), T0 + 20 * S))
    clock, day_ns = clock_over(kept.store()), 86_400 * S
    assert "gap" in refusal(clock, stamp_at(15 * S))
    assert "half a wrap" in refusal(clock, FIRST, near_ns=T0 - 30 * day_ns)
    assert "--within" in refusal(clock, FIRST, near_ns=T0 - day_ns, within_ns=S)
