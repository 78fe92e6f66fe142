"""The cheap summaries of sysfs change whenever discovery would give another result."""

import pytest

from phcsyncd.sources.changes import SysfsWatch
from tests.support.renames import rename_function, rename_netdev


def swap(host, nic):
    for names in [("port0", "spare"), ("port1", "port0"), ("spare", "port1")]:
        rename_netdev(host, *names)


def set_address(netdev):
    return lambda host, nic: host.write(f"sys/class/net/{netdev}/address", "02:00:00:00:00:09")


#: Each change, and the summary that must show it.
CHANGES = {
    "a new NIC": ("devices", lambda host, nic: host.nic("port2", host.new_address(), "igb")),
    "a removed PHC": ("devices", lambda host, nic: nic.phc.remove()),
    "swapped names": ("devices", swap),
    "an RDMA name": ("devices", lambda host, nic: rename_function(host, nic.function, "roce0")),
    "a link flap": ("devices", lambda host, nic: host.link_up("port0", nic.phc)),
    "an address": ("settings", set_address("port0")),
    "a bond's address": ("settings", set_address("team0")),
    "a bond's ports": ("settings", lambda host, nic: host.enslave("team0", "port0")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_and_a_containers_interface_does_not(host, monkeypatch, change):
    monkeypatch.setenv("SYSFS_PATH", str(host.sys))
    nic = host.rdma_nic("mlx5_0", "port0", host.new_address())
    host.nic("port1", host.new_address(), "igb")
    host.bond("team0", "port1")
    watch = SysfsWatch(named=())
    before = {"devices": watch.devices(), "settings": watch.settings()}
    host.netdev("veth1234", None, None)
    assert {"devices": watch.devices(), "settings": watch.settings()} == before
    summary, apply = CHANGES[change]
    apply(host, nic)
    assert getattr(watch, summary)() != before[summary]
