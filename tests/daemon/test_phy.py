"""A PHY's clock is left alone round its whole second, where a read would cost ts2phc a pulse."""

from tests.support.harness import check_answers, clock_config, raw_ns, settled, wait_for
from tests.support.nics import S

#: Broadcom's driver loses a pulse to a read at the second, or before its next poll, 250 ms later.
BEFORE_NS, AFTER_NS = 5_000_000, 260_000_000


def add_phy(host, number, ahead_ns=0):
    """Add a port whose PHY's seconds come `ahead_ns` before the system's, and return its PHC."""
    phc = host.phc(host.device(f"unimac-mdio-{number}:01", "Broadcom BCM54210E"))
    phc.start_ns += ahead_ns
    host.netdev(f"eth{number}", host.device(f"fd5{number}.ethernet", "bcmgenet"), phc)
    return phc


def harmful(phc, calls):
    """Return the calls that read the hardware near a whole second of `phc`."""
    phases_ns = ((call, (phc.at(call.raw_ns) + BEFORE_NS) % S) for call in calls if call.reads)
    return [call for call, phase_ns in phases_ns if phase_ns < BEFORE_NS + AFTER_NS]


def test_neither_the_daemon_nor_a_command_reads_a_phy_near_its_second(host, on_host):
    phc = add_phy(host, 0, ahead_ns=100_000_000)
    [virtual] = phc.set_virtual_clocks(1)
    daemon = on_host().start("eth0.phc")
    check_answers(daemon, {"eth0.phc": phc.truth, "ptp1.phc": virtual.truth}, count=5)
    daemon.doctor("--daemon")
    daemon.cli("record", "--clock", "eth0.phc", "--seconds", 1, "--output", daemon.folder / "trace")
    daemon.stop()
    assert len({call.pid for call in phc.calls() if call.reads}) == 3
    assert harmful(phc, phc.calls() + virtual.calls()) == []


def test_a_phy_is_tracked_at_any_phase_and_rate_of_bursts(host, on_host):
    phcs = {f"eth{i}.phc": add_phy(host, i, ahead_ns=S * (i + 1) // 3) for i in range(2)}
    config = clock_config("eth0.phc", "eth0") + clock_config("eth1.phc", "eth1", reads_per_second=3)
    daemon = on_host(config).start(*phcs)
    since_ns, truths = raw_ns(), []
    with daemon.open("eth0.phc") as clock:
        wait_for(lambda: truths.append(phcs["eth0.phc"].truth()) or raw_ns() > since_ns + 2 * S)
        assert all(truth.admits(settled(clock, truth)) for truth in truths)
    check_answers(daemon, {"eth1.phc": phcs["eth1.phc"].truth}, count=5)
    for phc in phcs.values():
        # Only a read can show the phase of a clock that is far from the system's.
        assert harmful(phc, [call for call in phc.calls() if call.reads][1:]) == []
