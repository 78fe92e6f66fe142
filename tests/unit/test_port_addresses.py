"""The history records the Ethernet addresses that each clock's ports send from."""

import itertools

import pytest

from phcsyncd.history.catalogue import History
from phcsyncd.sources.addresses import EthernetPort, parse_ports
from phcsyncd.sources.discovery import discover
from tests.support.harness import settled, wait_for
from tests.support.histories import NIC, export_of, seconds, write

A, B, C = (f"02:00:00:00:00:0{digit}" for digit in "abc")


def set_address(host, netdev, address, file="address"):
    """Write an Ethernet address to one of a netdev's files in the fake host's sysfs."""
    host.write(host.sys / "class/net" / netdev / file, address)


def recorded(path, name):
    """Return the successive address lists in a clock's history, without consecutive repeats."""
    runs = [run for run in History(path, lambda _: None).runs() if run.description.clock == name]
    return [text for text, _ in itertools.groupby(run.description.addresses for run in runs)]


@pytest.fixture
def discovered(host, monkeypatch):
    """Return a function that discovers the fake host's devices and returns their addresses."""
    monkeypatch.setenv("SYSFS_PATH", str(host.sys))
    return lambda: {device.label: device.addresses for device in discover()}


def test_a_change_of_address_begins_a_new_run_and_exports_keep_both(host, on_host, tmp_path):
    nic = host.rdma_nic("mlx5_0", "fake0", "0000:03:00.0")
    set_address(host, "fake0", A)
    daemon = on_host().start("mlx5_0", "mlx5_0.phc")
    truth = nic.phc.truth()
    answer = settled(daemon.open("mlx5_0.phc"), truth)
    wait_for(lambda: recorded(daemon.state_dir, "mlx5_0.phc"), "the first run")
    set_address(host, "fake0", B)
    host.link_up("fake0", nic.phc)
    both = [f"fake0={A}", f"fake0={B}"]
    for name in ("mlx5_0", "mlx5_0.phc"):
        wait_for(lambda name=name: recorded(daemon.state_dir, name) == both, "the new address")
    assert settled(daemon.open("mlx5_0.phc"), nic.phc.truth()).epoch == answer.epoch
    daemon.stop()
    (tmp_path / "export").write_bytes(export_of(daemon.state_dir))
    assert recorded(tmp_path / "export", "mlx5_0.phc") == both


def test_copies_with_and_without_addresses_are_one_clock(tmp_path):
    old = write(tmp_path / "old", NIC, seconds(9))
    new = write(tmp_path / "new", NIC._replace(addresses=f"eth0={A}"), seconds(9))
    (tmp_path / "export").write_bytes(export_of([old, new]))
    assert sum(run.length for run in History(tmp_path / "export", pytest.fail).runs()) == 9


def test_each_port_of_one_function_is_listed(host, discovered):
    nic = host.rdma_nic("mlx4_0", "fake0", "0000:03:00.0", "mlx4_core")
    host.netdev("fake1", nic.folder, nic.phc, address=B)
    host.netdev("fakeib", nic.folder, nic.phc, address=":".join(["80"] * 20))
    set_address(host, "fake0", A)
    assert discovered() == {"mlx4_0": f"fake0={A} fake1={B}"}


def test_a_port_has_the_addresses_of_the_devices_above_it(host, discovered):
    host.nic("fake0", "0000:03:00.0", "igb")
    host.bond("bond0", "fake0")
    vlan = host.netdev("bond0.5", None, None, address=C)
    (host.sys / "class/net/bond0/upper_bond0.5").symlink_to(vlan)
    for netdev in ("fake0", "bond0"):
        set_address(host, netdev, A)
    set_address(host, "fake0", B, "bonding_slave/perm_hwaddr")
    assert discovered() == {"fake0": f"fake0={A},{B},{C}"}
    (vlan / "brport").mkdir()
    [port] = parse_ports(discovered()["fake0"])
    addresses = {bytes([2, 0, 0, 0, 0, last]) for last in (10, 11, 12)}
    assert port == EthernetPort("fake0", addresses, forwards=True)
