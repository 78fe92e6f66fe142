"""Virtual clocks (`n_vclocks`), which share their NIC's budget, process and `exclude`."""

import pytest

from tests.support.harness import check_answers, clock_config, raw_ns, wait_for
from tests.support.nics import READS, S, busiest_second

A, B = "0000:03:00.0", "0000:04:00.0"


def truths_of(clocks):
    return {f"ptp{clock.index}.phc": clock.truth for clock in clocks}


def reads_of(clocks):
    """Return the calls that read the hardware, which leaves out the probe for raw cycles."""
    return [call for clock in clocks for call in clock.calls() if call.reads]


def test_a_nic_and_its_virtual_clocks_have_one_budget_and_one_process(host, on_host):
    fast, slow = host.nic("eth0", A, "igb").phc, host.nic("eth1", "fd58.ethernet", "macb").phc
    families = {300: [fast, *fast.set_virtual_clocks(12)], 20: [slow, *slow.set_virtual_clocks(2)]}
    daemon = on_host().start()
    truths = {"eth0.phc": fast.truth, "eth1.phc": slow.truth}
    check_answers(daemon, truths | truths_of(fast.virtual_clocks + slow.virtual_clocks), count=5)
    later_ns = raw_ns() + S
    wait_for(lambda: slow.calls(*READS, since_ns=later_ns), "another second of reads")
    assert len(daemon.samplers()) == 3  # with the CPU's
    daemon.stop()
    for budget, family in families.items():
        assert len({call.pid for call in reads_of(family)}) == 1
        assert budget / 3 < busiest_second(reads_of(family)) <= budget


def test_doctor_reads_a_nic_and_its_virtual_clocks_within_one_budget(host, on_host):
    phc = host.nic("eth0", A, "sfc").phc
    family = [phc, *phc.set_virtual_clocks(3)]
    devices = on_host().doctor()["devices"]
    assert [device["driver"] for device in devices] == ["sfc"] * 4
    assert busiest_second(reads_of(family)) <= 20


@pytest.mark.parametrize("pattern", ["eth0", A, "ptp0"])
def test_excluding_a_nic_excludes_its_virtual_clocks(host, on_host, pattern):
    left, kept = host.nic("eth0", A, "igb").phc, host.nic("eth1", B, "igb").phc
    family = [left, *left.set_virtual_clocks(2)]
    served, unwanted = kept.set_virtual_clocks(2)
    daemon = on_host(f'exclude = ["{pattern}", "ptp{unwanted.index}"]').start("eth1.phc")
    assert list(daemon.clocks()) == ["eth1.phc", f"ptp{served.index}.phc", "cpu"]
    daemon.doctor()
    assert [clock.calls() for clock in (*family, unwanted)] == [[]] * 4


def test_virtual_clocks_come_and_go_and_a_reused_number_belongs_to_its_new_nic(host, on_host):
    first, second = host.nic("eth0", A, "igb").phc, host.nic("eth1", B, "igb").phc
    left = host.nic("eth2", "0000:05:00.0", "igb").phc
    daemon = on_host('exclude = ["eth2"]').start("eth0.phc", "eth1.phc")
    for nic in (first, second, first):
        [clock] = nic.set_virtual_clocks(1)
        assert clock.index == 3
        clock.wait_for_calls(8, *READS)
        check_answers(daemon, truths_of([clock]), count=5)
        assert reads_of([clock])[-1].pid == reads_of([nic])[-1].pid
        nic.set_virtual_clocks(0)
    [unwanted] = left.set_virtual_clocks(1)
    wait_for(lambda: "ptp3.phc" not in daemon.clocks(), "the clock to be retired")
    daemon.cli("wait", "--timeout", 30)
    assert unwanted.calls() == []


def test_a_configured_virtual_clock_does_not_move_to_another_nic(host, on_host):
    first, second = host.nic("eth0", A, "igb").phc, host.nic("eth1", B, "igb").phc
    [clock] = first.set_virtual_clocks(1)
    daemon = on_host(clock_config("domain.phc", clock.path)).start("domain.phc")
    first.set_virtual_clocks(0)
    [other] = second.set_virtual_clocks(1)
    daemon.wait_reason("domain.phc", "is not present")
    assert (other.path, other.calls()) == (clock.path, [])
    second.set_virtual_clocks(0)
    [again] = first.set_virtual_clocks(1)
    again.wait_for_calls(8, *READS)
    check_answers(daemon, {"domain.phc": again.truth}, count=5)
