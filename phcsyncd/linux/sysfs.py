"""What sysfs and ethtool say about RDMA, PTP and network devices. It honours SYSFS_PATH."""

import fcntl
import os
import socket
import struct
from array import array

_SIOCETHTOOL = 0x8946
_ETHTOOL_GET_TS_INFO = 0x41


def class_path(*parts: str) -> str:
    return os.path.join(os.environ.get("SYSFS_PATH") or "/sys", "class", *parts)


def entries(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except OSError:
        return []


def link_name(path: str) -> str:
    """Return the name of what a link leads to, or "" if it is no link."""
    return os.path.basename(os.path.realpath(path)) if os.path.islink(path) else ""


def fingerprint() -> frozenset[tuple[str, int]]:
    """Changes whenever a device comes, goes or is renamed."""
    found: list[tuple[str, int]] = []
    for kind in ("infiniband", "infiniband_verbs", "ptp", "net"):
        try:
            with os.scandir(class_path(kind)) as scan:
                found += [(entry.name, entry.inode()) for entry in scan]
        except OSError:
            pass
    return frozenset(found)


def phc_index(netdev: str) -> int | None:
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
