"""Which PHC a name means, on hosts where sysfs alone would mislead."""

from tests.support.harness import SIM, check_answers, clock_config, wait_for
from tests.support.nics import READS

A, B = "0000:03:00.0", "0000:03:00.1"


def test_a_second_port_and_a_vlan_have_the_first_ports_phc(host, on_host):
    phc = host.nic("eth0", A, "ice").phc
    host.netdev("eth1", host.device(B, "ice"), phc)
    host.vlan("eth0", 100, phc)
    daemon = on_host().start()
    check_answers(daemon, dict.fromkeys(["eth0.phc", "eth1.phc"], phc.truth))
    assert list(daemon.clocks()) == ["eth0.phc", "eth1.phc", "cpu"]
    daemon.reload(clock_config("vlan.phc", "eth0.100"))
    check_answers(daemon, {"vlan.phc": phc.truth})


def test_a_phys_clock_takes_over_when_the_link_comes_up(host, on_host):
    mac, phy = host.device("fd580000.ethernet", "macb"), host.device("mdio-0:00", "bcm54210e")
    own, phys = host.phc(mac), host.phc(phy)
    host.netdev("eth0", mac, own, is_up=False)
    daemon = on_host(clock_config("a.phc", "eth0") + clock_config("mac.phc", own.path)).start()
    check_answers(daemon, {"a.phc": own.truth})
    host.link_up("eth0", phys)
    phys.wait_for_calls(6, *READS)
    check_answers(daemon, {"a.phc": phys.truth, "mac.phc": own.truth})


def test_a_netdev_with_no_phc_yet_gets_it_later(host, on_host):
    host.netdev("eth0", host.device("fd580000.ethernet", "bcmgenet"), None, is_up=False)
    daemon = on_host(clock_config("a.phc", "eth0")).start()
    assert daemon.wait_reason("a.phc", "bring its link up")["state"] == "lost"
    phc = host.phc(host.device("mdio-0:00", "bcm54210e"))
    host.link_up("eth0", phc)
    check_answers(daemon, {"a.phc": phc.truth})


def sub_function_with_the_lower_number(host):
    """Add an mlx5 NIC and a sub-function whose PHC has a lower index, and return both."""
    placeholder = host.phc(None)
    parent = host.rdma_nic("mlx5_0", "eth0", A, has_register=False)
    placeholder.remove()
    return parent, host.sub_function("mlx5_1", "eth1", parent, 2)


def test_a_sub_functions_phc_is_not_taken_for_its_parents(host, on_host):
    parent, child = sub_function_with_the_lower_number(host)
    assert child.phc.index < parent.phc.index
    config = clock_config("mlx5_0", "mlx5_0", source="page") + clock_config("mlx5_1", "mlx5_1")
    daemon = on_host(config).start()
    truths = {"mlx5_0.phc": parent.phc.truth, "mlx5_1.phc": child.phc.truth}
    check_answers(daemon, truths | dict.fromkeys(["mlx5_0", "mlx5_1"], parent.counter.truth))
    assert [daemon.clocks()[name]["source"] for name in ("mlx5_0", "mlx5_1")] == [
        "page",
        "register",
    ]
    assert len(daemon.samplers()) == 1


def test_without_ethtool_the_daemon_does_not_guess_between_two_phcs(host, on_host):
    parent, _ = sub_function_with_the_lower_number(host)
    for netdev in ("eth0", "eth1"):
        host.unlist("net", netdev)  # as when they are in another namespace
    daemon = on_host(clock_config("nic.phc", "mlx5_0")).start()
    assert daemon.wait_reason("nic.phc", "or set `ptp`")["state"] == "lost"
    daemon.reload(clock_config("nic.phc", "mlx5_0", ptp=parent.phc.path))
    check_answers(daemon, {"nic.phc": parent.phc.truth})


def test_a_blocked_ethtool_call_delays_nothing_else(host, on_host):
    first = host.nic("eth0", A, "igb").phc
    daemon = on_host().start("eth0.phc")
    host.state.rtnl_is_held = True
    second = host.nic("eth1", "0000:04:00.0", "igb").phc
    wait_for(lambda: host.state.rtnl_waiters, "a call to ethtool")
    check_answers(daemon, {"eth0.phc": first.truth})
    daemon.reload("history_days = 1")
    assert daemon.metrics()
    host.state.rtnl_is_held = False
    check_answers(daemon, {"eth1.phc": second.truth})


def test_a_start_and_a_stop_do_not_wait_for_ethtool(host, on_host):
    phc = host.nic("eth0", A, "igb").phc
    host.netdev("eth1", host.device("0000:04:00.0", "ice"), phc)
    host.state.rtnl_is_held = True
    config = SIM + clock_config("a.phc", "eth0") + clock_config("b.phc", "eth1")
    daemon = on_host(config).start("sim")
    check_answers(daemon, {"a.phc": phc.truth})
    daemon.wait_reason("b.phc", "waiting for ethtool")
    assert daemon.stop() == 0
