"""The clocks of a bond, whose packets are stamped by whichever port carried them."""

import pytest

from tests.support.harness import check_answers, clock_config

A, B = "0000:03:00.0", "0000:03:00.1"


def rdma_bond(host, name):
    """Add an mlx5 card whose two ports are bonded under one RDMA device. Return their PHCs."""
    first = host.rdma_nic(name, "eth0", A).phc
    second = host.nic("eth1", B, "mlx5_core", counter=first.counter).phc
    host.bond("bond0", "eth0", "eth1", phc=first)
    return first, second


@pytest.mark.parametrize("name", ["mlx5_bond_0", "rocep3s0f0"])
def test_a_bonds_rdma_device_has_cycles_and_each_port_has_its_phc(host, on_host, name):
    first, second = rdma_bond(host, name)
    daemon = on_host().start()
    truths = {name: first.counter.truth, "eth0.phc": first.truth, "eth1.phc": second.truth}
    check_answers(daemon, truths, count=5)
    assert set(daemon.clocks()) == {*truths, "cpu"}


def test_the_config_gets_no_single_phc_for_a_bond_by_any_of_its_names(host, on_host):
    first, second = rdma_bond(host, "mlx5_bond_0")
    host.vlan("bond0", 7, first)
    refused = {"a.phc": "bond0", "b.phc": "bond0.7", "c.phc": "mlx5_bond_0"}
    served = {"nic": "mlx5_bond_0", "port.phc": "eth0"}
    daemon = on_host("".join(clock_config(*each) for each in (refused | served).items())).start()
    truths = dict.fromkeys(["port.phc", "eth0.phc"], first.truth)
    truths |= {"eth1.phc": second.truth, "nic": first.counter.truth}
    check_answers(daemon, truths, count=5)
    assert set(daemon.clocks()) == {*truths, *refused}
    cause = "its ports eth0 and eth1 have different clocks"
    for name in refused:
        assert daemon.wait_reason(name, cause)["state"] == "lost"
    problems = daemon.doctor(status=1)["problems"]
    assert [p["subject"] for p in problems if cause in p["text"]] == list(refused)


def test_ports_with_rdma_devices_of_their_own_keep_their_names(host, on_host):
    host.rdma_nic("mlx5_0", "eth0", A)
    host.rdma_nic("mlx5_1", "eth1", B)
    host.nic("eth2", "0000:04:00.0", "igb")
    host.bond("bond0", "eth0", "eth1", "eth2")
    names = {"mlx5_0", "mlx5_0.phc", "mlx5_1", "mlx5_1.phc", "eth2.phc", "cpu"}
    assert set(on_host().start("eth2.phc").clocks()) == names


def test_a_bond_has_its_ports_shared_phc_until_a_port_with_another_joins(host, on_host):
    phc = host.nic("eth0", A, "ice").phc
    host.netdev("eth1", host.device(B, "ice"), phc)
    other = host.nic("eth2", "0000:04:00.0", "igb").phc
    host.bond("bond0", "eth0", "eth1")  # as under LACP, for which ethtool names no PHC
    daemon = on_host(clock_config("bond.phc", "bond0")).start()
    check_answers(daemon, {"bond.phc": phc.truth}, count=5)
    host.enslave("bond0", "eth2")
    host.link_up("eth2", other)
    daemon.wait_reason("bond.phc", "have different clocks")
