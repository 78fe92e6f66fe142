"""The daemon's bound to UTC under a stand-in for ptp4l, and which clock it takes that to steer."""

import contextlib
import time

import pytest

from tests.support.harness import SIM, raw_ns, wait_for
from tests.support.ptp4l import StandInPtp4l
from tests.support.utc_clients import bounded, to_utc

S, MS = 10**9, 10**6
TAI_NS = 37 * S
ADDRESSES = "02:00:00:00:00:0a", "02:00:00:00:00:0b"


def ptp4l_config(ptp4l, clock=None):
    """Return a [utc] table that names the stand-in ptp4l, and perhaps the clock that it steers."""
    table = f'[utc]\nsource = "ptp4l"\naddress = "{ptp4l.path}"\ndomain = 7\n'
    return f'{table}clock = "{clock}"\n' if clock else table


@contextlib.contextmanager
def steering(daemon, ahead_ns=TAI_NS):
    """Yield a ptp4l that takes hardware stamps, on a clock that is so far ahead of the system's."""
    with StandInPtp4l(daemon.folder / "ptp4lro") as ptp4l:
        ptp4l.set(utc_offset_s=37, own_flags=0x08)
        ptp4l.steered = lambda time_ns: time_ns + ahead_ns
        yield ptp4l


def wait_distance(daemon, distance_ns):
    """Wait until the bound has this distance from the system clock to a PHC, to a millisecond."""

    def is_measured():
        terms = daemon.utc()["terms"]
        return terms and abs(terms["phc_ns"] - distance_ns) < MS

    wait_for(is_measured, f"a distance of {distance_ns} ns")


def wait_refusal(daemon, words):
    def is_refused():
        utc = daemon.utc()
        return utc["bound_ns"] is None and words in utc["reason"]

    wait_for(is_refused, words)


def test_with_hardware_stamps_the_distance_to_the_phc_is_measured(new_daemon):
    """ptp4l reports a lock throughout. Only the PHC shows how far off the system clock is."""
    daemon = new_daemon()
    with steering(daemon) as ptp4l:
        daemon.start()
        for clock, phc_offset_ns, off_ns in [
            ("sim.phc", 37_000 * MS, 0),
            ("sim", 36_997 * MS, 3 * MS),
            ("sim.phc", 0, 37_000 * MS),  # phc2sys -O 0, which puts the system clock on TAI
        ]:
            ptp4l.steered = lambda time_ns, ahead_ns=phc_offset_ns: time_ns + ahead_ns
            daemon.reload(f"{SIM}phc_offset_ns = {phc_offset_ns}\n{ptp4l_config(ptp4l, clock)}")
            wait_distance(daemon, off_ns)
            with daemon.open() as sim:
                assert to_utc(sim, bounded(sim)).bound_ns > off_ns
        daemon.reload(SIM + ptp4l_config(ptp4l, "sim"))
        wait_refusal(daemon, "not a PHC")
        # The system clock, being on TAI, fits the arrival times. But the stamps are a PHC's.
        daemon.reload(SIM + ptp4l_config(ptp4l, "CLOCK_REALTIME"))
        wait_refusal(daemon, "did not stamp")
        ptp4l.set(own_flags=0)
        assert daemon.wait_utc("synchronised")["terms"]["phc_ns"] == 0


@pytest.mark.parametrize("offset_s", [0, 36])
def test_a_utc_offset_below_the_last_known_gives_no_bound(new_daemon, offset_s):
    """The PHC agrees with the announced offset, as it does under phc2sys."""
    daemon = new_daemon()
    with steering(daemon, offset_s * S) as ptp4l:
        ptp4l.set(utc_offset_s=offset_s)
        daemon.start().reload(f"{SIM}phc_offset_ns = {offset_s * S}\n{ptp4l_config(ptp4l)}")
        wait_refusal(daemon, f"UTC offset of {offset_s} s")


@pytest.mark.parametrize("off_ms", [-5000, -700, 700, 5000])
def test_a_named_clock_that_did_not_stamp_the_syncs_never_gives_a_bound(new_daemon, off_ms):
    daemon = new_daemon()
    with steering(daemon, TAI_NS + off_ms * MS) as ptp4l:
        daemon.start()
        daemon.reload(f"{SIM}phc_offset_ns = {TAI_NS}\n{ptp4l_config(ptp4l, 'sim.phc')}")
        wait_refusal(daemon, "did not stamp")
        until_s = time.monotonic() + 2.5
        while time.monotonic() < until_s:
            assert daemon.utc()["bound_ns"] is None
            time.sleep(0.1)
        ptp4l.steered = lambda time_ns: time_ns + TAI_NS
        wait_distance(daemon, 0)


def add_port(host, number, off_ns, drift_ppb=0):
    """Add a NIC whose PHC is `off_ns` from TAI by the system clock."""
    folder = host.device(host.new_address(), "igb")
    phc = host.phc(folder, host.counter(drift_ppb=drift_ppb))
    phc.start_ns += time.time_ns() + TAI_NS + off_ns - phc.at(raw_ns())
    host.netdev(f"eth{number}", folder, phc, address=ADDRESSES[number])
    return phc


def distance_ns(phc):
    truth = phc.truth()
    return abs(truth.stamp - TAI_NS - truth.earliest_ns)


def use_port(ptp4l, number):
    ptp4l.set(address=bytes.fromhex(ADDRESSES[number].replace(":", "")))


@pytest.mark.parametrize("clock", [None, "eth0.phc"])
@pytest.mark.parametrize("is_bond", [False, True], ids=["two ports", "bond"])
def test_a_failover_to_a_phc_that_is_close_to_the_first_is_covered(host, on_host, clock, is_bond):
    """The PHCs are too close for the arrival times to tell them apart."""
    first, second = add_port(host, 0, 3 * MS), add_port(host, 1, 20 * MS)
    if is_bond:
        host.bond("bond0", "eth0", "eth1")
        host.write("sys/class/net/bond0/address", ADDRESSES[0])
        host.write("sys/class/net/eth1/bonding_slave/state", "backup")
    daemon = on_host()
    with steering(daemon, TAI_NS + 3 * MS) as ptp4l:
        use_port(ptp4l, 0)
        daemon.start("eth0.phc", "eth1.phc")
        daemon.reload(ptp4l_config(ptp4l, clock))
        wait_distance(daemon, distance_ns(first))
        if is_bond:
            host.write("sys/class/net/eth0/bonding_slave/state", "backup")
            host.write("sys/class/net/eth1/bonding_slave/state", "active")
        else:
            use_port(ptp4l, 1)
        wait_distance(daemon, distance_ns(second))


def test_with_no_evidence_between_two_phcs_a_name_is_needed_and_both_are_covered(host, on_host):
    _, second = add_port(host, 0, 0), add_port(host, 1, 20 * MS)
    daemon = on_host()
    with steering(daemon) as ptp4l:
        daemon.start("eth0.phc", "eth1.phc")
        daemon.reload(ptp4l_config(ptp4l))
        wait_refusal(daemon, 'eth0.phc or eth1.phc; in [utc], set source = "ptp4l", and `clock`')
        daemon.reload(ptp4l_config(ptp4l, "eth0.phc"))
        wait_distance(daemon, distance_ns(second))


def test_a_phc_that_is_not_read_may_be_the_steered_one(host, on_host):
    add_port(host, 0, 0), add_port(host, 1, 20 * MS)
    exclude = 'exclude = ["eth1"]\n'
    daemon = on_host(exclude)
    with steering(daemon) as ptp4l:
        use_port(ptp4l, 1)
        daemon.start("eth0.phc")
        daemon.reload(exclude + ptp4l_config(ptp4l))
        wait_refusal(daemon, "not being read")
        use_port(ptp4l, 0)
        daemon.wait_utc("synchronised")


def test_the_first_bound_covers_a_system_clock_that_drifts_from_the_phc(host, on_host):
    """The PHC keeps TAI, so a stamp of it is its own true time. Nothing steers the system clock."""
    phc = add_port(host, 0, 3 * MS, drift_ppb=200_000)
    daemon = on_host()
    with steering(daemon) as ptp4l:
        ptp4l.steered = lambda _: phc.truth().stamp
        ptp4l.set(offset_ns=0, path_delay=500 * 2**16)
        daemon.start("eth0.phc")
        daemon.reload(ptp4l_config(ptp4l))
        answers = []
        with daemon.open("eth0.phc") as clock:

            def has_enough():
                truth = phc.truth()
                if (answer := to_utc(clock, truth)).status.has_time:
                    answers.append((abs(answer.time_ns - truth.stamp + TAI_NS), answer.bound_ns))
                return len(answers) >= 30

            wait_for(has_enough, "answers in UTC")
    assert all(error_ns <= bound_ns < error_ns + 5 * MS for error_ns, bound_ns in answers), answers
