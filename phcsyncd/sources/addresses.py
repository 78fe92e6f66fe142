"""The Ethernet addresses that a device's ports send from, and the text in which they are stored.

The addresses let a conversion tell which packets of a capture this host sent. They are read from
sysfs, including those of the bonds and VLANs that are stacked on a port.

The text has one word for each port, such as `eth0=02:00:00:00:00:01,02:00:00:00:00:02`. A port's
list ends with `*` if the port also forwards frames from other sources, as a port of a bridge does.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from phcsyncd.sources import sysfs
from phcsyncd.system import read_text

#: Limits on the ports and on each port's addresses. The text is repeated in every run of a history,
#: so it must stay short.
MAX_PORTS, MAX_ADDRESSES = 8, 8
#: An AddressLog keeps this many changes for each clock.
MAX_CHANGES = 64

_ETHERNET_ADDRESS = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")
_FORWARDS = "*"


class EthernetPort(NamedTuple):
    """The source addresses that frames sent by one Ethernet port may have."""

    name: str
    #: The port's own address, and those of the bonds, VLANs and other devices that send through it.
    addresses: frozenset[bytes]
    #: Whether the port may also send frames whose source address is not listed.
    forwards: bool = False


class AddressLog:
    """The addresses that each clock has had, which the daemon publishes in its runtime directory.

    Conversions that use no history read this log, because their user may be unable to see the
    devices.
    """

    def __init__(self, path: str) -> None:
        """Load the log from `path`. A missing or corrupt file gives an empty log."""
        self.path = path
        #: For each clock's identity: the CLOCK_REALTIME of each change, and the text from then on.
        self.changes: dict[str, list[tuple[int, str]]]
        try:
            self.changes = {
                identity: [(int(since_ns), str(text)) for since_ns, text in changes]
                for identity, changes in json.loads(read_text(path)).items()
            }
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            self.changes = {}

    def update(self, present: Mapping[str, str], now_ns: int) -> bool:
        """Record the present text of each clock identity, and return whether any has changed."""
        is_changed = False
        for identity, text in present.items():
            changes = self.changes.get(identity, [])
            if text != (changes[-1][1] if changes else ""):
                self.changes[identity] = [*changes, (now_ns, text)][-MAX_CHANGES:]
                is_changed = True
        return is_changed

    def encode(self) -> str:
        """Return the JSON text of the log's file."""
        return json.dumps(self.changes)


def read_ports(netdevs: Iterable[str]) -> str:
    """Return the text for those netdevs that are Ethernet ports, or "" if there are too many."""
    words = [word for netdev in netdevs if (word := _read_port(netdev))]
    return " ".join(words) if len(words) <= MAX_PORTS else ""


def parse_ports(text: str) -> list[EthernetPort]:
    """Return the ports that a stored text describes.

    An entry that is not an Ethernet address counts as `*`, so a later release may add other kinds
    of entry.
    """
    ports = []
    for name, _, listed in (word.rpartition("=") for word in text.split(" ") if word):
        entries = listed.split(",")
        known = [entry for entry in entries if _ETHERNET_ADDRESS.fullmatch(entry)]
        addresses = frozenset(bytes.fromhex(entry.replace(":", "")) for entry in known)
        ports.append(EthernetPort(name, addresses, forwards=len(known) < len(entries)))
    return ports


def _read_port(netdev: str) -> str:
    """Return one netdev's word of the text, or "" if the netdev has no Ethernet address."""
    folders = _with_upper_devices(sysfs.class_path("net", netdev))
    # A member of a bond sends LACP frames from its permanent address.
    paths = [f"{f}/{name}" for f in folders for name in ("address", "bonding_slave/perm_hwaddr")]
    found = list(dict.fromkeys(filter(_ETHERNET_ADDRESS.fullmatch, map(read_text, paths))))
    if not found:
        return ""
    forwards = len(found) > MAX_ADDRESSES or any(map(_is_switched, folders))
    return f"{netdev}={','.join(found[:MAX_ADDRESSES] + [_FORWARDS] * forwards)}"


def _with_upper_devices(folder: str) -> list[str]:
    """Return a netdev's folder, and then that of each device that is stacked on it."""
    folders = [os.path.realpath(folder)]
    for lower in folders:
        links = [name for name in sysfs.entries(lower) if name.startswith(("upper_", "master"))]
        uppers = dict.fromkeys(os.path.realpath(f"{lower}/{link}") for link in links)
        folders += [upper for upper in uppers if upper not in folders]
    return folders


def _is_switched(folder: str) -> bool:
    """Return whether a netdev is a port of a Linux bridge or of Open vSwitch."""
    return os.path.isdir(f"{folder}/brport") or sysfs.link_name(f"{folder}/master") == "ovs-system"
