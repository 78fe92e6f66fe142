"""The installed service on Linux's own drivers and virtual clocks.

Each test leaves the NICs and the history changed, so it needs a guest of its own. The guest's time
depends on its instructions, so a phase of so many seconds holds as much work on a busy host.
"""

import contextlib
import json
import os
import re
import struct
import time
from collections import Counter
from pathlib import Path

import pytest

import phcsyncd
from tests.support.captures import pcap
from tests.support.harness import clock_config, run, settled, wait_for
from tests.system.inside.drivers import (
    E1000E_A,
    E1000E_B,
    IGB_A,
    IGB_B,
    SYNC_FRAME,
    IgbRegisters,
    Netdev,
    Wire,
    bring_up,
)
from tests.system.inside.igb_ptp import (
    DELAY_REQ,
    UTC_OFFSET_S,
    configure_follower,
    read_against,
    start_grandmaster,
    start_unit,
)
from tests.system.inside.ledger import Ledger
from tests.system.inside.nics import step_by
from tests.system.inside.units import CONFIG, journal, set_up

HISTORY = "/var/lib/phcsyncd"
TRACING = Path("/sys/kernel/tracing")
#: The manual's budget for igb.
BUDGET_PER_S = 300


@pytest.fixture
def start():
    """A function that installs and starts the service with a config. Its log is checked after."""

    def start(config):
        CONFIG.write_text(config)
        set_up()

    print("Linux", os.uname().release)
    yield start
    print(run("phcsyncd", "history", "events", status=None).stdout)
    units = [f"--unit={name}" for name in ("phcsyncd", "ptp4l@*", "grandmaster", "phc2sys")]
    print(run("journalctl", "--output=short-monotonic", *units).stdout)
    assert "Traceback" not in journal()


def excluding(*netdevs):
    return f"exclude = {json.dumps([netdev.name for netdev in netdevs])}\n"


def wait_until_tracking(*names):
    run("phcsyncd", "wait", "--timeout=120", *(f"--clock={name}" for name in names))


def doctor():
    run("phcsyncd", "doctor", "--daemon")


def readers_of(*netdevs):
    """Return a function for each NIC's clock that reads it, whatever its number is by then."""
    return {netdev.clock: lambda netdev=netdev: netdev.phc.read() for netdev in netdevs}


@contextlib.contextmanager
def checking_igb(start, tmp_path):
    """Yield a ledger that takes reads and packet stamps, and check all of them after the block."""
    bring_up(IGB_A, IGB_B)
    start(excluding(E1000E_A, E1000E_B))
    wait_until_tracking()
    ledger = Ledger(readers_of(IGB_A, IGB_B))

    def take():
        ledger.add_reads()
        sent, received = wire.send()
        ledger.add("sent", IGB_A.clock, sent)
        ledger.add("received", IGB_B.clock, received)

    with contextlib.closing(Wire()) as wire:
        with ledger.taking(take):
            yield ledger
        ledger.check("read", "sent", "received")
        check_a_capture(wire, tmp_path)
    doctor()


def check_a_capture(wire, tmp_path):
    """Assert that a capture's times, once converted, lie between the kernel's software stamps.

    tcpdump can't take the capture, because the 82576 stamps only PTP frames.
    """
    IGB_B.phc.phc_ctl("adj", 100)
    time.sleep(1)
    truths = [wait_for(lambda: wire.send()[1], "a received stamp") for _ in range(100)]
    raw, converted = tmp_path / "raw.pcap", tmp_path / "converted.pcap"
    raw.write_bytes(pcap([truth.stamp for truth in truths], payloads=[SYNC_FRAME] * len(truths)))
    wait_for(lambda: from_history(IGB_B.clock, truths[-1]).status.has_time, "the history")
    options = "--history", HISTORY, "--clock", IGB_B.clock
    run("phcsyncd", "convert", *options, "--input", raw, "--output", converted)
    records = struct.iter_unpack(f"<II8x{len(SYNC_FRAME)}x", converted.read_bytes()[24:])
    for truth, (s, ns) in zip(truths, records, strict=True):
        assert truth.earliest_ns <= s * 10**9 + ns <= truth.latest_ns


def from_history(name, truth):
    with phcsyncd.open_history(HISTORY, name) as history:
        return history.convert_many([truth.stamp])[0]


def flap(ledger, netdev, down_s, up_s):
    with ledger.during("link down", down_s):
        netdev.set_link("down")
    with ledger.during("link up", up_s):
        netdev.set_link("up")


def rebind(ledger, netdev, unbound_s, bound_s):
    driver, address = (netdev.device / "driver").resolve(), netdev.device.resolve().name
    with ledger.during("unbind", unbound_s):
        (driver / "unbind").write_text(address)
    with ledger.during("bind", bound_s):
        (driver / "bind").write_text(address)
        bring_up(netdev)


def steer(ledger, phcs, length_s, *commands):
    """Run a phase for each of phc_ctl's commands, which is given to all the PHCs."""
    for command in commands:
        with ledger.during(f"phc_ctl {command}", length_s):
            for phc in phcs:
                phc.phc_ctl(*command.split())


def test_igb_briefly(start, tmp_path):
    with checking_igb(start, tmp_path) as ledger:
        ledger.wait("steady", 8)
        flap(ledger, IGB_B, 1, 5)
        steer(ledger, [IGB_B.phc], 4, "adj 37")
        rebind(ledger, IGB_B, 1, 6)


def test_igb(start, tmp_path):
    with checking_igb(start, tmp_path) as ledger:
        ledger.wait("steady", 15)
        flap(ledger, IGB_B, 4, 6)
        with ledger.during("ring resize", 6):
            run("ethtool", "--set-ring", IGB_B.name, "rx", 512)
        steer(ledger, [IGB_B.phc], 6, "adj 37", "adj 0.00001", "set 1000", "freq 50000", "freq 0")
        rebind(ledger, IGB_B, 4, 10)


def test_e1000e(start):
    """QEMU's 82574L stamps no packet. It runs 2.5 times too fast, so the config gives its rate."""
    bring_up(E1000E_A)
    start(excluding(E1000E_B) + clock_config(E1000E_A.clock, E1000E_A.name, khz=2_500_000))
    wait_until_tracking()
    ledger = Ledger(readers_of(E1000E_A))
    with ledger.taking(ledger.add_reads):
        ledger.wait("steady", 10)
        flap(ledger, E1000E_A, 3, 8)
        steer(ledger, [E1000E_A.phc], 4, "adj 37")
    ledger.check("read")
    doctor()


def test_ptp_mock_and_a_virtual_clock_with_a_bound_socket(start):
    bring_up(IGB_A, IGB_B)
    start(excluding(IGB_A, E1000E_A, E1000E_B))
    run("modprobe", "netdevsim")
    Path("/sys/bus/netdevsim/new_device").write_text("1 1")
    run("udevadm", "settle")
    [mock] = map(Netdev, os.listdir("/sys/bus/netdevsim/devices/netdevsim1/net"))
    [virtual] = IGB_B.phc.set_virtual_clocks(1)
    name = f"{virtual.name}.phc"
    readers = readers_of(IGB_B, mock) | {name: virtual.read}
    wait_until_tracking(*readers)
    ledger = Ledger(readers)

    def take():
        ledger.add_reads()
        ledger.add("received", name, wire.send()[1])

    with contextlib.closing(Wire(virtual)) as wire, ledger.taking(take):
        ledger.wait("steady", 12)
        rates = "freq 100000", "freq -100000", "freq 10000000", "freq 0"
        steer(ledger, [virtual, mock.phc], 5, "set", *rates, "adj 0.00001", "adj -1")
    ledger.check("read", "received")
    doctor()

    IGB_B.phc.set_virtual_clocks(0)
    Path("/sys/bus/netdevsim/del_device").write_text("1")
    wait_for(lambda: tracked() & set(readers) == {IGB_B.clock}, "only the NIC's clock to be left")


def tracked():
    with phcsyncd.connect() as client:
        return {clock["name"] for clock in client.list() if clock["state"] == "tracking"}


def test_a_nic_takes_the_name_that_another_has_left(start):
    """This is what happens to eth0 while igb is loaded again."""
    bring_up(IGB_A, IGB_B)
    first, second = IGB_A.phc, IGB_B.phc
    second.phc_ctl("adj", 0.003)
    start(excluding(E1000E_A, E1000E_B))
    wait_until_tracking()
    reader, old = phcsyncd.open(IGB_A.clock), first.read()
    assert old.admits(settled(reader, old))

    IGB_A.set_link("name", "lan0")
    IGB_B.set_link("name", IGB_A.name)
    time.sleep(5)
    new, others = first.read(), second.read()
    renamed, successor = phcsyncd.open("lan0.phc"), phcsyncd.open(IGB_A.clock)
    settled(renamed, new)
    assert others.admits(settled(successor, others))
    for clock in (reader, renamed):
        for truth in (old, new):
            assert truth.admits(clock.convert_many([truth.stamp])[0])
    assert old.admits(from_history("lan0.phc", old))


def reads_per_second():
    """Return how often each thread, by its name, fires the kprobe over four seconds."""
    (TRACING / "trace").write_text("")
    start_s = time.monotonic()
    time.sleep(4)
    length_s, trace = time.monotonic() - start_s, (TRACING / "trace").read_text()
    counts = Counter(re.findall(r"(?m)^ *(.+)-\d+ .* phc: ", trace))
    print(f"reads in {length_s:.1f} s:", dict(counts))
    return Counter({thread: count / length_s for thread, count in counts.items()})


def test_virtual_clocks_share_their_nics_budget_and_exclusion(start):
    bring_up()
    start(excluding(IGB_A, E1000E_A, E1000E_B))
    (TRACING / "kprobe_events").write_text("p:phc igb_ptp_gettimex_82576")
    (TRACING / "events/kprobes/phc/enable").write_text("1")
    wait_until_tracking(IGB_B.clock)
    assert 0 < reads_per_second().total() <= BUDGET_PER_S

    virtual = {phc.name for phc in IGB_B.phc.set_virtual_clocks(12)}
    wait_until_tracking(*(f"{name}.phc" for name in virtual))
    assert reads_per_second().total() <= BUDGET_PER_S

    CONFIG.write_text('exclude = ["enp?s0"]\n')
    run("systemctl", "reload", "phcsyncd")
    time.sleep(3)
    # Each virtual clock has a kernel thread of its name, which reads the NIC every two seconds.
    assert set(reads_per_second()) == virtual


def check_utc(start, master, phc, name, device):
    """Check the bound to UTC while ptp4l steers `phc`, whose clock is `name`, to the `master`."""
    master.phc_ctl("set", "adj", UTC_OFFSET_S + 0.003)
    utc = f'[utc]\nsource = "ptp4l"\nclock = "{name}"\n'
    start(excluding(E1000E_A, E1000E_B) + clock_config(name, device) + utc)
    start_grandmaster(master)
    IgbRegisters(IGB_A).stamp_only(DELAY_REQ)
    ledger, registers = Ledger({name: phc.read}), [IgbRegisters(IGB_A), IgbRegisters(IGB_B)]
    follower = f"ptp4l@{IGB_B.name}"

    def take():
        if ledger.phase != "stamps stop":
            for each in registers:
                each.rearm()
        for to, truth in zip(("realtime", "utc"), read_against(phc, master), strict=True):
            ledger.add(to, name, truth, to)

    with ledger.taking(take, 0.1):
        ledger.wait("no ptp4l", 2)
        with ledger.during("ptp4l starts", 15):
            run("systemctl", "start", follower)
        ledger.wait("the system clock is 3 ms off", 10)
        with ledger.during("phc2sys starts", 15):
            start_unit("phc2sys", "phc2sys", "-s", phc.path, "-O", -UTC_OFFSET_S)
        ledger.wait("phc2sys is locked", 15)
        doctor()
        ledger.wait("stamps stop", 12)
        ledger.wait("stamps resume", 5)
        steer(ledger, [phc], 12, "adj 0.0002")
        with ledger.during("the system clock is stepped", 15):
            step_by(5 * 10**6)
        flap(ledger, IGB_B, 1, 20)
        with ledger.during("the grandmaster stops", 10):
            run("systemctl", "stop", "grandmaster")
        with ledger.during("ptp4l stops", 4):
            run("systemctl", "stop", follower)
    ledger.check("realtime", "utc")


def test_utc_while_ptp4l_steps_a_phc(start):
    """QEMU's igb leaps when its rate is changed, so ptp4l may only step it."""
    bring_up(IGB_A, IGB_B)
    configure_follower(IGB_B.phc, "max_frequency 1\nstep_threshold 0.00002\n")
    check_utc(start, IGB_A.phc, IGB_B.phc, IGB_B.clock, IGB_B.name)


def test_utc_while_ptp4l_steers_a_virtual_clock(start):
    bring_up(IGB_A, IGB_B)
    [master], [phc] = IGB_A.phc.set_virtual_clocks(1), IGB_B.phc.set_virtual_clocks(1)
    master.phc_ctl("freq", 20_000)
    configure_follower(phc, "step_threshold 0.1\n")
    check_utc(start, master, phc, f"{phc.name}.phc", phc.path)
