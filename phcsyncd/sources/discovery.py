"""Keeps discovery up to date from a thread, as ethtool may keep its caller waiting.

A device that may have a clock, and the names that it goes by.

Finds the devices that may have a clock, and the PHC of each.

1. Sysfs names them: each RDMA device, and then each PHC that is not the first of one of those.
2. Ethtool says which PHC stamps each netdev's packets, and its word beats sysfs's. That PHC may
   be another port's, a PHY's, or one of several that sub-functions have put under one function.
3. A netdev that no device so far speaks for is a device of its own, and so is a PHC.

Ethtool can keep it waiting, so whatever must not wait uses a Survey.
"""

import functools
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from typing import NamedTuple

from phcsyncd.sources import sysfs
from phcsyncd.sources.addresses import read_ports
from phcsyncd.sources.base import NoClock, Unusable
from phcsyncd.sources.ptp_ioctls import PtpDevice
from phcsyncd.system import read_text


class Phc(NamedTuple):
    """A PTP clock, which several devices may share."""

    path: str
    #: The identity of the device that registered it, else the clock's own name.
    owner: str = ""
    #: That device's driver, else the clock's own name.
    driver: str = ""


class Device(NamedTuple):
    """One PCI function, or whatever else has an RDMA device, a netdev or a PHC."""

    #: Its bus address, else its GUID. Names and numbers change; this does not.
    identity: str
    driver: str = ""
    rdma_name: str = ""
    uverbs_path: str = ""
    #: The one that stamps its packets.
    phc: Phc | None = None
    netdevs: tuple[str, ...] = ()
    #: The same for all of a card's functions, or "" if it is on no PCI card.
    card: str = ""
    #: If it is not known which of several PHCs is its own, their paths.
    possible_phcs: tuple[str, ...] = ()
    #: Whether its PHC was asked, and has a free-running counter too.
    has_cycles: bool = False
    #: The Ethernet addresses that its ports send from, as `sources/addresses.py` writes them.
    addresses: str = ""

    @property
    def ptp_path(self) -> str:
        return self.phc.path if self.phc else ""

    @property
    def has_phc(self) -> bool:
        return bool(self.phc or self.possible_phcs)

    @property
    def may_have_clock(self) -> bool:
        return bool(self.rdma_name) or self.has_phc

    @property
    def label(self) -> str:
        return self.rdma_name or next(iter(self.netdevs), "") or os.path.basename(self.ptp_path)

    def verbs_node(self) -> str:
        if not self.uverbs_path:
            raise Unusable(f"{self.label} has no verbs node; wait out a reset, or load ib_uverbs")
        return self.uverbs_path

    def ptp_node(self) -> str:
        if self.phc:
            return self.phc.path
        if self.possible_phcs:
            raise Unusable(
                f"{self.label}'s PHC is one of {', '.join(self.possible_phcs)}, and ethtool does "
                "not say which; bring its netdev up in this namespace, or set `ptp`"
            )
        raise NoClock(
            f"{self.label} has no PHC; if it should, wait out a reset, bring its link up, or set "
            "`ptp` to its /dev/ptpN"
        )

    def with_ptp(self, path: str | None, known: Sequence["Device"]) -> "Device":
        """With the config's `ptp`, if it gives one."""
        if not path:
            return self
        user = find_device(path, known)
        return self._replace(phc=user.phc if user else Phc(os.path.realpath(path)))

    def answers_to(self, name: str) -> bool:
        if name.startswith("/"):
            return os.path.realpath(name) == self.ptp_path
        address = name.lower()
        return name in (self.identity, self.rdma_name, *self.netdevs) or self.identity in (
            address,
            f"0000:{address}",
        )

    def matches(self, patterns: Sequence[str]) -> bool:
        ptp_names = self.ptp_path, os.path.basename(self.ptp_path)
        addresses = self.identity, self.identity.removeprefix("0000:")
        names = [*filter(None, (self.rdma_name, *self.netdevs, *ptp_names))]
        return any(fnmatchcase(name, pattern) for pattern in patterns for name in names) or any(
            fnmatchcase(name, pattern.lower()) for pattern in patterns for name in addresses
        )


def find_device(name: str, devices: Sequence[Device]) -> Device | None:
    return next((device for device in devices if device.answers_to(name)), None)


def why_not_found(
    name: str, devices: Sequence[Device], cure: str = "correct `device`, or load its driver"
) -> str:
    return f"no device is called {name} (found: {labels(devices)}); {cure}"


def labels(devices: Sequence[Device]) -> str:
    """Those with a clock, as the config's `device` would name them."""
    found = [device for device in devices if device.may_have_clock]
    return ", ".join(d.label if d.rdma_name or d.netdevs else d.ptp_path for d in found) or "none"


def without(patterns: Sequence[str], devices: Sequence[Device]) -> list[Device]:
    """Leave out those that match, and a PHC that has only its number if only they use it."""
    kept = [device for device in devices if not device.matches(patterns)]
    left_out = {device.phc for device in devices if device not in kept} if patterns else set()
    left_out -= {device.phc for device in kept if device.rdma_name or device.netdevs}
    return [d for d in kept if d.rdma_name or d.netdevs or d.phc not in left_out]


_PCI_ADDRESS = re.compile(r"(?P<bus>[0-9a-f]{4,}:[0-9a-f]{2}):[0-9a-f]{2}\.[0-7]")
_DRIVER_OF = {"mlx5_core.sf": "mlx5_core"}

#: From a netdev to the name of its PHC, or "".
_Ethtool = Callable[[str], str]


class Scope(NamedTuple):
    #: Devices that are wanted by name. A VLAN or a bond is found only so.
    named: tuple[str, ...] = ()
    #: PHCs are opened to ask for cycles, but for those of the devices that these patterns match.
    #: With None, no device is opened.
    ask_all_but: tuple[str, ...] | None = None


def discover(scope: Scope = Scope()) -> list[Device]:  # noqa: B008
    return _discover(scope, functools.cache(_ask_ethtool))


def guess(scope: Scope) -> list[Device]:
    """Those with a clock, by sysfs alone. It is for when ethtool does not answer."""
    return [device for device in _discover(scope, lambda _: "") if device.may_have_clock]


def _discover(scope: Scope, ethtool: _Ethtool) -> list[Device]:
    netdevs = sysfs.netdevs(scope.named)
    devices, folders = _named_by_sysfs(ethtool)
    named = set(map(ethtool, netdevs))
    for identity, folder in folders.items():
        devices[identity] = _with_its_phc(devices[identity], folder, ethtool, named)

    owners = {netdev: device.identity for device in devices.values() for netdev in device.netdevs}
    for netdev in netdevs:
        phc, owner = _phc(ethtool(netdev)), devices.get(owners.get(netdev, ""))
        if owner and phc in (None, owner.phc):
            continue
        if owner:
            others = tuple(other for other in owner.netdevs if other != netdev)
            devices[owner.identity] = owner._replace(netdevs=others)
        port = _port(netdev, phc, devices)
        devices[port.identity] = port

    used = {device.ptp_path for device in devices.values()}
    for name in sysfs.entries(sysfs.class_path("ptp")):
        if f"/dev/{name}" not in used:
            device = _ptp_device(name, devices, is_first=False)
            devices[device.identity] = device

    if scope.ask_all_but is not None:
        for device in without(scope.ask_all_but, list(devices.values())):
            if device.phc and not device.rdma_name and _has_cycles(device.phc.path):
                devices[device.identity] = device._replace(has_cycles=True)
    return [_with_addresses(device, ethtool) for device in devices.values()]


def _with_addresses(device: Device, ethtool: _Ethtool) -> Device:
    """A switchdev function also lists its VFs' representors, whose packets its PHC never stamps."""
    stamped = [netdev for netdev in device.netdevs if ethtool(netdev)]
    return device._replace(addresses=read_ports(stamped or device.netdevs))


def _named_by_sysfs(ethtool: _Ethtool) -> tuple[dict[str, Device], dict[str, str]]:
    """Return them by identity, and the folder of each that is a whole function."""
    devices: dict[str, Device] = {}
    folders = {}
    nodes = {
        read_text(sysfs.class_path("infiniband_verbs", node, "ibdev")): f"/dev/infiniband/{node}"
        for node in sysfs.entries(sysfs.class_path("infiniband_verbs"))
    }
    for name in sysfs.entries(sysfs.class_path("infiniband")):
        folder = sysfs.class_path("infiniband", name)
        function, guid = os.path.join(folder, "device"), read_text(f"{folder}/node_guid")
        address = sysfs.link_name(function)
        # A software device (rxe, siw) names a `parent` netdev, and has no share in its clock.
        if address in devices or os.path.exists(os.path.join(folder, "parent")):
            device = Device(f"{name}-{guid}")
        else:
            device = _function(address or guid or name, function)
            phcs = [*sysfs.entries(f"{function}/ptp"), *filter(None, map(ethtool, device.netdevs))]
            device = device._replace(phc=_phc(phcs[0]) if phcs else None)
            folders[device.identity] = function
        devices[device.identity] = device._replace(rdma_name=name, uverbs_path=nodes.get(name, ""))
    claimed = {device.ptp_path for device in devices.values()}
    for name in sysfs.entries(sysfs.class_path("ptp")):
        if f"/dev/{name}" not in claimed:
            device = _ptp_device(name, devices, is_first=True)
            devices[device.identity] = device
            if device.netdevs:
                folders[device.identity] = sysfs.class_path("ptp", name, "device")
    return devices, folders


def _with_its_phc(device: Device, function: str, ethtool: _Ethtool, named: set[str]) -> Device:
    """`named` are the PHCs that any netdev has."""
    if name := next(filter(None, map(ethtool, device.netdevs)), ""):
        return device._replace(phc=_phc(name))
    under_it = sysfs.entries(os.path.join(function, "ptp"))
    if len(under_it) < 2:
        return device
    possible = [name for name in under_it if name not in named] or under_it
    if len(possible) == 1:
        return device._replace(phc=_phc(possible[0]))
    return device._replace(phc=None, possible_phcs=tuple(f"/dev/{name}" for name in possible))


def _function(identity: str, folder: str) -> Device:
    netdevs = tuple(sysfs.entries(os.path.join(folder, "net")))
    return Device(identity, _driver(folder), netdevs=netdevs, card=_card(folder))


def _port(netdev: str, phc: Phc | None, known: dict[str, Device]) -> Device:
    function = sysfs.class_path("net", netdev, "device")
    address = sysfs.link_name(function)
    device = _function(address or netdev, function)
    if address and (address in known or len(device.netdevs) > 1):
        device = device._replace(identity=f"{address}-{netdev}")
    return device._replace(phc=phc, netdevs=(netdev,))


def _ptp_device(name: str, known: dict[str, Device], is_first: bool) -> Device:
    """A function's first PHC stands for the function, and any other for itself alone."""
    phc = _phc(name)
    assert phc is not None
    device = _function(phc.owner, sysfs.class_path("ptp", name, "device"))._replace(phc=phc)
    is_virtual = phc.owner.startswith("ptp")
    if is_first and phc.owner not in known and not is_virtual:
        return device
    return device._replace(identity=f"{phc.owner}-{name}", netdevs=())


def _phc(name: str) -> Phc | None:
    if not name:
        return None
    folder = sysfs.class_path("ptp", name)
    function, clock_name = os.path.join(folder, "device"), read_text(f"{folder}/clock_name")
    owner = sysfs.link_name(function) or clock_name or name
    return Phc(f"/dev/{name}", owner, _driver(function) or clock_name)


def _driver(function: str) -> str:
    name = sysfs.link_name(os.path.join(function, "driver"))
    return _DRIVER_OF.get(name, name)


def _card(function: str) -> str:
    """A PCIe slot is a bus of its own. On the root bus, as in a guest, each device is a card."""
    folder = os.path.realpath(function)
    for candidate in (sysfs.link_name(f"{folder}/physfn"), *reversed(folder.split(os.sep)[-2:])):
        if match := _PCI_ADDRESS.fullmatch(candidate):  # a sub-function lies within its parent
            return candidate.rpartition(".")[0] if match["bus"].endswith(":00") else match["bus"]
    return ""


def _ask_ethtool(netdev: str) -> str:
    index = sysfs.phc_index(netdev)
    return "" if index is None else f"ptp{index}"


def _has_cycles(path: str) -> bool:
    try:
        return _ask_for_cycles(
            path, os.stat(sysfs.class_path("ptp", os.path.basename(path))).st_ino
        )
    except OSError:
        return False  # its .phc clock will say why


@functools.lru_cache(maxsize=1024)
def _ask_for_cycles(path: str, _inode: int) -> bool:
    """Once for each clock that the kernel registers."""
    with closing(PtpDevice(path)) as device:
        return device.has_cycles()


ETHTOOL_WAIT = "waiting for ethtool; another process may hold the kernel's RTNL lock"
#: Discovery is repeated soon after a change, as a device's entries do not all appear at once. It
#: is repeated anyway, as a bond's failover or `ethtool --set-hwtimestamp-cfg` leaves no trace.
SOON_S, ANYWAY_S = 0.5, 4.5


class _Result(NamedTuple):
    fingerprint: Hashable = None
    devices: list[Device] | None = None
    next_due_s: float = 0


class Survey:
    def __init__(self, scope: Scope, on_result: Callable[[], object] = lambda: None) -> None:
        """`on_result` is called in the thread."""
        self.scope, self._on_result = scope, on_result
        self._result = _Result()
        self._thread: threading.Thread | None = None

    @property
    def latest(self) -> list[Device] | None:
        return self._result.devices

    def current(self, wait_s: float = 0) -> list[Device] | None:
        """Look again if that is due. Return None while sysfs has changed since the latest."""
        fingerprint = sysfs.fingerprint(self.scope.named)
        is_stale = fingerprint != self._result.fingerprint
        is_due = is_stale or time.monotonic() >= self._result.next_due_s
        if is_due and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._look, args=(fingerprint,), daemon=True)
            self._thread.start()
        if is_stale and self._thread:
            self._thread.join(wait_s)
        result = self._result
        return result.devices if result.fingerprint == fingerprint else None

    def _look(self, fingerprint: Hashable) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        devices = discover(self.scope)
        after_s = ANYWAY_S if fingerprint == self._result.fingerprint else SOON_S
        self._result = _Result(fingerprint, devices, time.monotonic() + after_s)
        self._on_result()
