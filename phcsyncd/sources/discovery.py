"""Finds the devices that may have a clock. It reads sysfs and opens none of them."""

import os
from typing import NamedTuple

from phcsyncd.linux import sysfs
from phcsyncd.linux.system import read_text
from phcsyncd.sources.base import Unusable


class Device(NamedTuple):
    """One PCI function, or whatever else owns an RDMA device or a PHC."""

    #: Its bus address, else its GUID. Names and numbers change; this does not.
    identity: str
    driver: str = ""
    rdma_name: str = ""
    uverbs_path: str = ""
    ptp_path: str = ""
    netdevs: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return self.rdma_name or next(iter(self.netdevs), "") or os.path.basename(self.ptp_path)

    def verbs_node(self) -> str:
        if not self.uverbs_path:
            raise Unusable(f"{self.label} has no verbs node; wait out a reset, or load ib_uverbs")
        return self.uverbs_path

    def answers_to(self, name: str) -> bool:
        if name.startswith("/"):
            return os.path.realpath(name) == self.ptp_path
        address = name.lower()
        return name in (self.identity, self.rdma_name, *self.netdevs) or self.identity in (
            address,
            f"0000:{address}",
        )


def discover() -> list[Device]:
    devices: dict[str, Device] = {}
    nodes = {
        read_text(sysfs.class_path("infiniband_verbs", node, "ibdev")): f"/dev/infiniband/{node}"
        for node in sysfs.entries(sysfs.class_path("infiniband_verbs"))
    }
    for name in sysfs.entries(sysfs.class_path("infiniband")):
        device = _rdma_device(name, nodes.get(name, ""), devices)
        devices[device.identity] = device
    claimed = {device.ptp_path for device in devices.values()}
    for name in sysfs.entries(sysfs.class_path("ptp")):
        if f"/dev/{name}" not in claimed:
            device = _ptp_device(name, devices)
            devices[device.identity] = device
    return list(devices.values())


def find_device(name: str, devices: list[Device]) -> Device | None:
    return next((device for device in devices if device.answers_to(name)), None)


def labels(devices: list[Device]) -> str:
    return ", ".join(device.label for device in devices) or "none"


def _rdma_device(name: str, uverbs_path: str, known: dict[str, Device]) -> Device:
    folder = sysfs.class_path("infiniband", name)
    function = os.path.join(folder, "device")
    address, guid = sysfs.link_name(function), read_text(os.path.join(folder, "node_guid"))
    # A software device (rxe, siw) names a `parent` netdev, and has no share in that NIC's clock.
    if address in known or os.path.exists(os.path.join(folder, "parent")):
        return Device(f"{name}-{guid}", rdma_name=name, uverbs_path=uverbs_path)
    netdevs = tuple(sysfs.entries(os.path.join(function, "net")))
    ptp = next(iter(sysfs.entries(os.path.join(function, "ptp"))), "")
    if not ptp:  # mlx5 functions that share a real-time clock register it with no parent
        indices = (sysfs.phc_index(netdev) for netdev in netdevs)
        ptp = next((f"ptp{index}" for index in indices if index is not None), "")
    driver = sysfs.link_name(os.path.join(function, "driver"))
    return Device(
        address or guid or name, driver, name, uverbs_path, ptp and f"/dev/{ptp}", netdevs
    )


def _ptp_device(name: str, known: dict[str, Device]) -> Device:
    folder = sysfs.class_path("ptp", name)
    function = os.path.join(folder, "device")
    identity = sysfs.link_name(function) or read_text(os.path.join(folder, "clock_name")) or name
    netdevs = tuple(sysfs.entries(os.path.join(function, "net")))
    if identity in known or identity.startswith("ptp"):  # a second PHC, or a virtual one
        identity, netdevs = f"{identity}-{name}", ()
    driver = sysfs.link_name(os.path.join(function, "driver"))
    return Device(identity, driver, ptp_path=f"/dev/{name}", netdevs=netdevs)
