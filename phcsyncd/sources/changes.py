"""Cheap summaries of the host's devices, which change when discovery must be repeated.

Discovery follows many links for each device, which is too slow to do every second on a card with
many functions. These summaries read only what can change while the devices stay the same. They poll
sysfs, because the kernel's notifications do not reach every container, and a change of a netdev's
PHC has none.
"""

import os
from collections.abc import Hashable, Iterable

from phcsyncd.sources import sysfs
from phcsyncd.sources.addresses import read_ports

_CLASSES = "infiniband", "infiniband_verbs", "ptp"


class SysfsWatch:
    """Summarises the devices in sysfs, and the netdevs that are hardware or that are `named`."""

    def __init__(self, named: Iterable[str]) -> None:
        self._named = frozenset(named)
        self._folders, self._net = list(map(sysfs.class_path, _CLASSES)), sysfs.class_path("net")
        self._listing: dict[str, int] = {}
        #: The netdevs in `_listing` that matter, and the inode of each.
        self._netdevs: dict[str, int] = {}

    def devices(self) -> Hashable:
        """Return a value that changes when a device is added, removed or renamed.

        It also changes when a netdev's link goes up or down. This never blocks.
        """
        if (listing := _inodes(self._net)) != self._listing:
            self._listing = listing
            self._netdevs = {name: listing.get(name, 0) for name in sysfs.netdevs(self._named)}
        # Unlike `carrier`, these are read without the RTNL lock.
        links = [
            (name, inode, self._read(name, "operstate"), self._read(name, "carrier_up_count"))
            for name, inode in self._netdevs.items()
        ]
        return frozenset(links), *(frozenset(_inodes(each).items()) for each in self._folders)

    def settings(self) -> Hashable:
        """Return a value that changes with a netdev's PHC, its addresses or what is stacked on it.

        This may block for as long as ethtool does.
        """
        return tuple((sysfs.phc_index(name), self._stacking(name)) for name in self._netdevs)

    def _stacking(self, netdev: str) -> Hashable:
        """Return a netdev's addresses, and its place among bonds, bridges and VLANs."""
        try:
            entries = os.listdir(f"{self._net}/{netdev}")
        except OSError:
            return None
        links = frozenset(e for e in entries if e.startswith(("upper_", "master", "brport")))
        if links or "device" not in entries:
            return links, read_ports([netdev]), tuple(sysfs.ports_of(netdev))
        return self._read(netdev, "address")

    def _read(self, netdev: str, attribute: str) -> bytes:
        """Return a netdev's attribute, or b"". A file object would cost three times as much."""
        try:
            fd = os.open(f"{self._net}/{netdev}/{attribute}", os.O_RDONLY)
            try:
                return os.read(fd, 256)
            finally:
                os.close(fd)
        except OSError:
            return b""


def _inodes(folder: str) -> dict[str, int]:
    """Return the inode of each entry in a folder. It differs if another device has the name."""
    try:
        with os.scandir(folder) as scan:
            return {entry.name: entry.inode() for entry in scan}
    except OSError:
        return {}
