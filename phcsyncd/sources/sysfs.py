"""Queries sysfs and ethtool about RDMA, PTP and network devices.

Devices may come and go at any moment, so a missing file gives an empty result and not an error. The
environment variable SYSFS_PATH replaces /sys, as it does for libibverbs. Only `phc_index` can
block.
"""

import fcntl
import os
import re
import socket
import struct
from array import array
from collections.abc import Iterable

from phcsyncd.locations import sysfs_path
from phcsyncd.system import read_text

_SIOCETHTOOL = 0x8946
_ETHTOOL_GET_TS_INFO = 0x41


def class_path(*parts: str) -> str:
    """Return a path under /sys/class."""
    return sysfs_path("class", *parts)


def entries(folder: str) -> list[str]:
    """Return a folder's entries, with ptp2 before ptp10, or an empty list if it cannot be read."""
    try:
        return sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except OSError:
        return []


def link_name(path: str) -> str:
    """Return the last component of a symbolic link's target, or "" if the path is not a link."""
    return os.path.basename(os.path.realpath(path)) if os.path.islink(path) else ""


def netdevs(also: Iterable[str] = ()) -> list[str]:
    """Return the netdevs that belong to a hardware device, and any of `also` that exist."""
    wanted = set(also)
    return [
        name
        for name in entries(class_path("net"))
        if name in wanted or os.path.islink(class_path("net", name, "device"))
    ]


def port_key(netdev: str, siblings: Iterable[str]) -> str:
    """Return what tells a netdev from the others of its function, however they are renamed.

    Drivers number their ports in `dev_port` or `dev_id`. Some do neither, which leaves the index.
    """
    for attribute in ("dev_port", "dev_id", "ifindex"):
        own = read_text(class_path("net", netdev, attribute))
        others = (read_text(class_path("net", n, attribute)) for n in siblings if n != netdev)
        if own and own not in others:
            return f"{attribute}{own}"
    return netdev


def bonds() -> list[str]:
    """Return the names of the netdevs that are bonds."""
    names = entries(class_path("net"))
    return [name for name in names if os.path.isdir(class_path("net", name, "bonding"))]


def ports_of(netdev: str) -> list[str]:
    """Return the hardware netdevs that carry the packets of a bond, a VLAN or the like.

    A hardware netdev is its own only port.
    """
    folder = class_path("net", netdev)
    if os.path.islink(f"{folder}/device"):
        return [netdev]
    # The links come first, because older kernels take the RTNL lock to list a bond's `slaves`.
    links = [name.removeprefix("lower_") for name in entries(folder) if name.startswith("lower_")]
    lower = links or read_text(f"{folder}/bonding/slaves").split()
    return list(dict.fromkeys(port for name in lower for port in ports_of(name)))


def physical_phc(name: str) -> str:
    """Return the PHC that the virtual clock `name` runs on, or "" if `name` is not virtual.

    The kernel registers a virtual clock as a child of its PHC, at .../ptp/ptp0/ptp4, and its
    `device` link leads to that PHC. The link goes first when the clock is removed.
    """
    folder = os.path.realpath(class_path("ptp", name))
    parent = link_name(f"{folder}/device") or os.path.basename(os.path.dirname(folder))
    return parent if re.fullmatch("ptp[0-9]+", parent) else ""


def phc_index(netdev: str) -> int | None:
    """Return the N of the /dev/ptpN that ethtool gives for a netdev, or None.

    The call waits for the kernel's RTNL lock, which another process may hold for seconds.
    """
    info = array("i", [_ETHTOOL_GET_TS_INFO, *[0] * 10])
    address, _ = info.buffer_info()
    request = struct.pack("=16sQ16x", os.fsencode(netdev), address)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as any_socket:
            fcntl.ioctl(any_socket, _SIOCETHTOOL, request)
    except OSError:
        return None
    _command, _stamping, index, *_ = info
    return index if index >= 0 else None
