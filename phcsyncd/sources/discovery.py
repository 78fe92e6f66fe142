"""Finds the devices that may have a clock, and the PHC that stamps each one's packets.

Discovery has three steps:

1. Sysfs gives the devices: each RDMA device, and then each PHC that is not already the first PHC of
   an RDMA device.
2. Ethtool says which PHC stamps each netdev's packets, and overrides sysfs. That PHC may be another
   port's, a PHY's, or one of several that sub-functions have registered under one PCI function.
3. Each netdev and each PHC that no device accounts for so far becomes a device of its own.

A virtual clock (`n_vclocks`) is a device of its own, with the owner, driver and card of the PHC
that it runs on. A bond whose ports have different PHCs has none of its own.

The ethtool call waits for the kernel's RTNL lock, which another process may hold for seconds. Code
that must not block uses `BackgroundDiscovery`, which runs discovery in a thread, and falls back on
`discover_from_sysfs` until that thread has a result.
"""

import functools
import os
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from typing import NamedTuple

from phcsyncd.sources import sysfs
from phcsyncd.sources.addresses import read_ports
from phcsyncd.sources.base import NoClock, Unusable
from phcsyncd.sources.changes import SysfsWatch
from phcsyncd.sources.ptp_ioctls import PtpDevice
from phcsyncd.system import read_text, start_thread

_PCI_ADDRESS = re.compile(r"(?P<bus>[0-9a-f]{4,}:[0-9a-f]{2}):[0-9a-f]{2}\.[0-7]")
#: The kernel names a PHY by its MDIO bus, a colon, and its address from 00 to 1f.
_PHY_NAME = re.compile(r".+:[01][0-9a-f]")
#: mlx5's sub-functions have an auxiliary driver, which is treated as the main one.
_DRIVER_OF = {"mlx5_core.sf": "mlx5_core"}

#: A function that returns the name of a netdev's PHC, such as "ptp0", or "" if it has none.
#: It is `_ask_ethtool`, except in `discover_from_sysfs`, where it always returns "".
_Ethtool = Callable[[str], str]


ETHTOOL_WAIT = "waiting for ethtool; another process may hold the kernel's RTNL lock"
#: Discovery is repeated soon after a change, because a device's sysfs entries do not all appear at
#: once. The netdevs' settings are compared periodically, because a bond's failover or
#: `ethtool --set-hwtimestamp-cfg` changes nothing in sysfs.
_AFTER_CHANGE_S, _PERIODIC_S = 0.5, 4.5
#: In case the summaries miss a change, discovery is repeated after as long as the devices have been
#: unchanged, and at least this often.
_FALLBACK_S = 120


class Phc(NamedTuple):
    """A PTP clock, which several devices may share."""

    path: str
    #: The identity of the device that registered the PHC, or the PHC's own name if no device did.
    owner: str = ""
    #: The owner's driver, or the PHC's own name if it has no owner.
    driver: str = ""
    #: For a virtual clock, the path of the PHC that it runs on. The other fields are that PHC's.
    parent_path: str = ""
    #: Whether the hardware is an Ethernet PHY.
    is_phy: bool = False

    @property
    def physical(self) -> "Phc":
        """The PHC whose hardware is read when this one is. It differs only for a virtual clock."""
        return self._replace(path=self.parent_path, parent_path="") if self.parent_path else self


class ClockDevice(NamedTuple):
    """A PCI function, or any other device that has an RDMA device, a netdev or a PHC."""

    #: The bus address, or the GUID if there is none. Unlike names and numbers, it never changes.
    identity: str
    driver: str = ""
    rdma_name: str = ""
    uverbs_path: str = ""
    #: The PHC that stamps the device's packets.
    phc: Phc | None = None
    netdevs: tuple[str, ...] = ()
    #: Identifies the PCI card, and so is the same for all its functions. It is "" off the PCI bus.
    card: str = ""
    #: The paths of the candidates, if it is not known which of several PHCs is this device's.
    possible_phcs: tuple[str, ...] = ()
    #: True if the PHC was probed and has a free-running counter as well.
    has_cycles: bool = False
    #: The Ethernet addresses that the ports send from, in the text form of `sources/addresses.py`.
    addresses: str = ""
    #: If the device stands for a bond whose ports have different PHCs, those ports. Such a device
    #: is a netdev with no `phc`, or the bond's RDMA device, whose `phc` is only its own port's.
    mixed_ports: tuple[str, ...] = ()

    @property
    def is_virtual_clock(self) -> bool:
        """Whether the device is a virtual clock, and not a NIC that the config pairs with one."""
        return bool(self.phc and self.phc.parent_path and not (self.rdma_name or self.netdevs))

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
        """The name to show to people: that of the RDMA device, the first netdev, or the PHC."""
        return self.rdma_name or next(iter(self.netdevs), "") or os.path.basename(self.ptp_path)

    @property
    def phc_label(self) -> str:
        """The name for the device's PHC, which is its port's if the device stands for a bond."""
        return next((port for port in self.mixed_ports if port in self.netdevs), self.label)

    def why_no_single_phc(self) -> str:
        """Return the message for a request for the PHC of a device that has `mixed_ports`."""
        return (
            f"{self.label} has no single PHC, as its ports {' and '.join(self.mixed_ports)} have "
            "different clocks; give each port a [[clock]], and convert each stamp on the clock of "
            "the port that carried it"
        )

    def verbs_node(self) -> str:
        """Return the path of the device's uverbs node, or raise Unusable if it has none."""
        if not self.uverbs_path:
            raise Unusable(
                f"{self.label} has no verbs node; load the ib_uverbs module, or wait if the device "
                "is being reset"
            )
        return self.uverbs_path

    def ptp_node(self) -> str:
        """Return the path of the device's PHC. Raises Unusable if it is ambiguous or absent."""
        if self.phc:
            return self.phc.path
        if self.mixed_ports:
            raise Unusable(self.why_no_single_phc())
        if self.possible_phcs:
            raise Unusable(
                f"{self.label}'s PHC is one of {', '.join(self.possible_phcs)}, and ethtool does "
                "not say which; bring its netdev up in this namespace, or set `ptp`"
            )
        raise NoClock(
            f"{self.label} has no PHC; if it should have one, wait for any reset to end, bring its "
            "link up, or set `ptp` to its /dev/ptpN"
        )

    def with_ptp(self, path: str | None, known: Sequence["ClockDevice"]) -> "ClockDevice":
        """Return this device with the config's `ptp` as its PHC, or unchanged if `path` is None.

        If one of the `known` devices uses that PHC, its owner and driver are taken from there.
        """
        if not path:
            return self
        phc_user = find_device(path, known)
        phc = phc_user.phc if phc_user else Phc(os.path.realpath(path))
        return self._replace(phc=phc, mixed_ports=())

    def has_name(self, name: str) -> bool:
        """Return whether `name` refers to this device.

        A name may be an RDMA device, a netdev, the path of a PHC, or a bus address with or without
        its PCI domain.
        """
        if name.startswith("/"):
            return os.path.realpath(name) == self.ptp_path
        address = name.lower()
        return name in (self.identity, self.rdma_name, *self.netdevs) or self.identity in (
            address,
            f"0000:{address}",
        )

    def matches(self, patterns: Sequence[str]) -> bool:
        """Return whether any of the device's names matches any of the shell-style patterns."""
        ptp_names = self.ptp_path, os.path.basename(self.ptp_path)
        addresses = self.identity, self.identity.removeprefix("0000:")
        names = [*filter(None, (self.rdma_name, *self.netdevs, *ptp_names))]
        return any(fnmatchcase(name, pattern) for pattern in patterns for name in names) or any(
            fnmatchcase(name, pattern.lower()) for pattern in patterns for name in addresses
        )


def find_device(name: str, devices: Sequence[ClockDevice]) -> ClockDevice | None:
    """Return the first device that `name` refers to, or None."""
    return next((device for device in devices if device.has_name(name)), None)


def why_not_found(
    name: str, devices: Sequence[ClockDevice], hint: str = "correct `device`, or load its driver"
) -> str:
    """Return the message for a name that refers to no one clock, with the names that would work."""
    if (device := find_device(name, devices)) and device.mixed_ports:
        return device.why_no_single_phc()
    return f"no device is called {name} (found: {list_labels(devices)}); {hint}"


def list_labels(devices: Sequence[ClockDevice]) -> str:
    """List the devices that may have a clock, by names that the config's `device` accepts."""
    found = [device for device in devices if device.may_have_clock]
    return ", ".join(d.label if d.rdma_name or d.netdevs else d.ptp_path for d in found) or "none"


def exclude_devices(patterns: Sequence[str], devices: Sequence[ClockDevice]) -> list[ClockDevice]:
    """Return the devices that match none of the `exclude` patterns.

    A PHC with no netdev or RDMA name is left out too, if every named device that uses it is
    excluded. So are the virtual clocks of a PHC that is left out.
    """
    kept = [device for device in devices if not device.matches(patterns)]
    left_out = {device.phc for device in devices if device not in kept} if patterns else set()
    left_out -= {device.phc for device in kept if device.rdma_name or device.netdevs}
    return [
        device
        for device in kept
        if device.rdma_name
        or device.netdevs
        or left_out.isdisjoint((device.phc, device.phc and device.phc.physical))
    ]


class DiscoveryScope(NamedTuple):
    """What discovery looks for beyond the physical devices in sysfs."""

    #: The devices that the config names. A VLAN or a bond is found only if it is named here.
    named: tuple[str, ...] = ()
    #: Each PHC is opened to probe for a free-running counter, except those of the devices that
    #: these patterns match. With None, no PHC is opened.
    probe_cycles_except: tuple[str, ...] | None = None


def discover(scope: DiscoveryScope = DiscoveryScope()) -> list[ClockDevice]:  # noqa: B008
    """Return the host's devices. This may block for as long as ethtool does."""
    return _discover(scope, functools.cache(_ask_ethtool))


def discover_from_sysfs(scope: DiscoveryScope) -> list[ClockDevice]:
    """Return the devices that may have a clock, without calling ethtool.

    This never blocks, but it may pair a device with the wrong PHC.
    """
    return [device for device in _discover(scope, lambda _: "") if device.may_have_clock]


class _DiscoveryResult(NamedTuple):
    """One discovery: the sysfs fingerprint before it, its devices, and when to check them."""

    fingerprint: Hashable = None
    devices: list[ClockDevice] | None = None
    next_due_s: float = 0
    #: The settings before the discovery, as `BackgroundDiscovery._settings` gives them.
    settings: Hashable = None
    #: When the fingerprint was first seen, and when to repeat discovery even if nothing changes.
    since_s: float = 0
    expires_s: float = 0


class BackgroundDiscovery:
    """Refreshes the list of devices from a thread, so that callers never block on ethtool."""

    def __init__(
        self, scope: DiscoveryScope, on_result: Callable[[], object] = lambda: None
    ) -> None:
        """`on_result` is called from the discovery thread after each discovery."""
        self.scope, self._on_result = scope, on_result
        self._watch = SysfsWatch(scope.named)
        self._result = _DiscoveryResult()
        self._thread: threading.Thread | None = None

    @property
    def latest(self) -> list[ClockDevice] | None:
        """The devices of the last finished discovery, however old, or None before the first."""
        return self._result.devices

    def current(self, wait_s: float = 0) -> list[ClockDevice] | None:
        """Return the devices, or None if sysfs has changed since the last finished discovery.

        This starts a new run if one is due. If sysfs has changed, it waits up to `wait_s` for that
        run.
        """
        fingerprint = self._watch.devices()
        is_stale = fingerprint != self._result.fingerprint
        is_due = is_stale or time.monotonic() >= self._result.next_due_s
        if is_due and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, args=(fingerprint,), daemon=True)
            start_thread(self._thread)
        if is_stale and self._thread:
            self._thread.join(wait_s)
        result = self._result
        return result.devices if result.fingerprint == fingerprint else None

    def _run(self, fingerprint: Hashable) -> None:
        """Run discovery once and store its result, unless the last result still holds."""
        last, settings, now_s = self._result, self._settings(), time.monotonic()
        is_same = fingerprint == last.fingerprint
        if is_same and settings == last.settings and now_s < last.expires_s:
            self._result = last._replace(next_due_s=now_s + _PERIODIC_S)
            return
        devices, since_s = discover(self.scope), last.since_s if is_same else now_s
        next_due_s = time.monotonic() + (_PERIODIC_S if is_same else _AFTER_CHANGE_S)
        expires_s = now_s + min(now_s - since_s, _FALLBACK_S)
        self._result = _DiscoveryResult(
            fingerprint, devices, next_due_s, settings, since_s, expires_s
        )
        self._on_result()

    def _settings(self) -> Hashable:
        """Return the netdevs' settings, and each probe's result, as a refused probe may succeed."""
        return self._watch.settings(), tuple(_with_cycles(self.scope, self.latest or []))


def _discover(scope: DiscoveryScope, ethtool: _Ethtool) -> list[ClockDevice]:
    """Run the three steps that the module's docstring describes, then probe for cycles."""
    netdevs = sysfs.netdevs(scope.named)
    devices, folders = _devices_in_sysfs(ethtool)
    netdev_phcs = set(map(ethtool, netdevs))
    for identity, folder in folders.items():
        devices[identity] = _with_its_phc(devices[identity], folder, ethtool, netdev_phcs)

    # A netdev becomes a device of its own if it belongs to none, or if its PHC is not that of the
    # device that it belongs to.
    owners = {netdev: device.identity for device in devices.values() for netdev in device.netdevs}
    for netdev in netdevs:
        phc, owner = _describe_phc(ethtool(netdev)), devices.get(owners.get(netdev, ""))
        if owner and phc in (None, owner.phc):
            continue
        if owner:
            others = tuple(other for other in owner.netdevs if other != netdev)
            devices[owner.identity] = owner._replace(netdevs=others)
        port = _netdev_device(netdev, phc, devices)
        devices[port.identity] = port

    used = {device.ptp_path for device in devices.values()}
    for name in sysfs.entries(sysfs.class_path("ptp")):
        if f"/dev/{name}" not in used and (lone := _ptp_device(name, devices, is_first=False)):
            devices[lone.identity] = lone
    devices |= {device.identity: device for device in _bond_devices(list(devices.values()))}

    for identity in _with_cycles(scope, list(devices.values())):
        devices[identity] = devices[identity]._replace(has_cycles=True)
    return [_with_addresses(device, ethtool) for device in devices.values()]


def _with_cycles(scope: DiscoveryScope, devices: Sequence[ClockDevice]) -> Iterator[str]:
    """Yield the identity of each device whose PHC may be probed, and has a free-running counter."""
    if scope.probe_cycles_except is not None:
        for device in exclude_devices(scope.probe_cycles_except, devices):
            may_have_cycles = not (device.rdma_name or device.is_virtual_clock)
            if device.phc and may_have_cycles and _has_cycles(device.phc.path):
                yield device.identity


def _bond_devices(devices: list[ClockDevice]) -> Iterator[ClockDevice]:
    """Yield a corrected copy of each device that stands for several ports.

    Ethtool gives a bond the PHC of its active port, or none, but each packet is stamped by the port
    that carried it. The same holds for a VLAN on a bond, a team and a bridge.
    """
    by_netdev = {netdev: device for device in devices for netdev in device.netdevs}
    for netdev in dict.fromkeys([*by_netdev, *sysfs.bonds()]):
        ports = {port: by_netdev[port] for port in sysfs.ports_of(netdev) if port in by_netdev}
        if len(ports) < 2:
            continue
        phcs, upper = {port.phc for port in ports.values()}, by_netdev.get(netdev)
        if len(phcs) == 1:
            if upper:
                yield upper._replace(phc=upper.phc or phcs.pop())
            continue
        if upper:
            yield upper._replace(phc=None, mixed_ports=tuple(ports))
        for port in ports.values():
            if _is_bonded_rdma_device(port, ports.values()):
                yield port._replace(mixed_ports=tuple(ports))


def _is_bonded_rdma_device(device: ClockDevice, ports: Iterable[ClockDevice]) -> bool:
    """Return whether the RDMA device of one of a bond's `ports` serves the others too.

    Drivers give such a device a name like mlx5_bond_0. If it has been renamed, mlx5's still shows
    in that another port of the card has no RDMA device left.
    """
    if "_bond" in device.rdma_name:
        return True
    return bool(device.rdma_name and device.driver == "mlx5_core") and any(
        port.card == device.card and not port.rdma_name for port in ports
    )


def _with_addresses(device: ClockDevice, ethtool: _Ethtool) -> ClockDevice:
    """Return the device with the Ethernet addresses of its ports filled in.

    Netdevs that have a PHC are preferred, because a switchdev function also lists its VFs'
    representors, whose packets its PHC never stamps.
    """
    stamped = [netdev for netdev in device.netdevs if ethtool(netdev)]
    return device._replace(addresses=read_ports(stamped or device.netdevs))


def _devices_in_sysfs(ethtool: _Ethtool) -> tuple[dict[str, ClockDevice], dict[str, str]]:
    """Return the RDMA devices and remaining PHCs that sysfs lists, keyed by identity.

    The second result has the sysfs folder of each device that is a whole function, and not just a
    software device or a lone PHC.
    """
    devices: dict[str, ClockDevice] = {}
    folders = {}
    nodes = {
        read_text(sysfs.class_path("infiniband_verbs", node, "ibdev")): f"/dev/infiniband/{node}"
        for node in sysfs.entries(sysfs.class_path("infiniband_verbs"))
    }
    for name in sysfs.entries(sysfs.class_path("infiniband")):
        folder = sysfs.class_path("infiniband", name)
        function, guid = os.path.join(folder, "device"), read_text(f"{folder}/node_guid")
        address = sysfs.link_name(function)
        # A software device (rxe, siw) names a `parent` netdev, but does not use that netdev's
        # clock.
        if address in devices or os.path.exists(os.path.join(folder, "parent")):
            device = ClockDevice(f"{name}-{guid}")
        else:
            device = _function_device(address or guid or name, function)
            phcs = [*sysfs.entries(f"{function}/ptp"), *filter(None, map(ethtool, device.netdevs))]
            device = device._replace(phc=_describe_phc(phcs[0]) if phcs else None)
            folders[device.identity] = function
        devices[device.identity] = device._replace(rdma_name=name, uverbs_path=nodes.get(name, ""))
    claimed = {device.ptp_path for device in devices.values()}
    for name in sysfs.entries(sysfs.class_path("ptp")):
        if f"/dev/{name}" not in claimed and (lone := _ptp_device(name, devices, is_first=True)):
            devices[lone.identity] = lone
            if lone.netdevs:
                folders[lone.identity] = sysfs.class_path("ptp", name, "device")
    return devices, folders


def _with_its_phc(
    device: ClockDevice, function: str, ethtool: _Ethtool, netdev_phcs: set[str]
) -> ClockDevice:
    """Return the device with the PHC that stamps its packets, or with the candidates for it.

    Ethtool decides if it can. Otherwise, where several PHCs lie under the sysfs folder `function`,
    those in `netdev_phcs` are ruled out, since ethtool assigns them to other netdevs.
    """
    # Of several ports, the oldest stands for the function, because renaming does not change that.
    ports = sorted(device.netdevs, key=_ifindex) if len(device.netdevs) > 1 else device.netdevs
    if name := next(filter(None, map(ethtool, ports)), ""):
        return device._replace(phc=_describe_phc(name))
    listed = sysfs.entries(os.path.join(function, "ptp"))
    if len(listed) < 2:
        return device
    possible = [name for name in listed if name not in netdev_phcs] or listed
    if len(possible) == 1:
        return device._replace(phc=_describe_phc(possible[0]))
    return device._replace(phc=None, possible_phcs=tuple(f"/dev/{name}" for name in possible))


def _ifindex(netdev: str) -> int:
    """Return the number that the kernel gave a netdev when it registered it, or 0."""
    return int(read_text(sysfs.class_path("net", netdev, "ifindex")) or 0)


def _function_device(identity: str, folder: str) -> ClockDevice:
    """Describe the function whose sysfs folder is `folder`, without its PHC."""
    netdevs = tuple(sysfs.entries(os.path.join(folder, "net")))
    return ClockDevice(identity, _driver_name(folder), netdevs=netdevs, card=_card_id(folder))


def _netdev_device(netdev: str, phc: Phc | None, known: dict[str, ClockDevice]) -> ClockDevice:
    """Return a device for a single netdev.

    Its identity is its bus address. The port's number is appended if the address alone would be
    ambiguous.
    """
    function = sysfs.class_path("net", netdev, "device")
    address = sysfs.link_name(function)
    device = _function_device(address or netdev, function)
    if address and (address in known or len(device.netdevs) > 1):
        device = device._replace(identity=f"{address}-{sysfs.port_key(netdev, device.netdevs)}")
    return device._replace(phc=phc, netdevs=(netdev,))


def _ptp_device(name: str, known: dict[str, ClockDevice], is_first: bool) -> ClockDevice | None:
    """Return a device for the PHC called `name`, or None if it has just been removed.

    With `is_first`, the first PHC of a function that is not yet known represents that whole
    function, with its netdevs. Any other PHC, and any virtual clock, is a device by itself.
    """
    phc = _describe_phc(name)
    assert phc is not None
    function = sysfs.class_path("ptp", os.path.basename(phc.physical.path), "device")
    device = _function_device(phc.owner, function)._replace(phc=phc)
    if not os.path.exists(sysfs.class_path("ptp", name)):
        return None
    if phc.parent_path:
        # The number alone would not do, because another NIC's virtual clock may take it later.
        return device._replace(identity=f"{phc.owner}-virtual-{name}", netdevs=())
    if is_first and phc.owner not in known:
        return device
    return device._replace(identity=f"{phc.owner}-{name}", netdevs=())


def _describe_phc(name: str) -> Phc | None:
    """Describe the PHC with a name such as "ptp0", or return None for an empty name."""
    if not name:
        return None
    if parent := _describe_phc(sysfs.physical_phc(name)):
        return parent._replace(path=f"/dev/{name}", parent_path=parent.path)
    folder = sysfs.class_path("ptp", name)
    function, clock_name = os.path.join(folder, "device"), read_text(f"{folder}/clock_name")
    address = sysfs.link_name(function)
    is_phy = os.path.exists(f"{function}/phy_id") or bool(_PHY_NAME.fullmatch(address))
    driver = _driver_name(function) or clock_name
    return Phc(f"/dev/{name}", address or clock_name or name, driver, is_phy=is_phy)


def _driver_name(function: str) -> str:
    """Return the name of the driver that is bound to a function's sysfs folder, or ""."""
    name = sysfs.link_name(os.path.join(function, "driver"))
    return _DRIVER_OF.get(name, name)


def _card_id(function: str) -> str:
    """Return an identifier of the PCI card that a function is on, or "" if it is on none.

    A PCIe slot is a bus of its own, so the bus identifies the card. On the root bus, as in a
    virtual machine, each PCI device counts as a card. A virtual function is on its physical
    function's card.
    """
    folder = os.path.realpath(function)
    for candidate in (sysfs.link_name(f"{folder}/physfn"), *reversed(folder.split(os.sep)[-2:])):
        # A sub-function has no PCI address, but its folder lies within its parent's.
        if match := _PCI_ADDRESS.fullmatch(candidate):
            return candidate.rpartition(".")[0] if match["bus"].endswith(":00") else match["bus"]
    return ""


def _ask_ethtool(netdev: str) -> str:
    """Return the name of the PHC that ethtool gives for a netdev, or ""."""
    index = sysfs.phc_index(netdev)
    return "" if index is None else f"ptp{index}"


def _has_cycles(path: str) -> bool:
    """Return whether the PHC at `path` offers a free-running counter."""
    try:
        return _ask_for_cycles(
            path, os.stat(sysfs.class_path("ptp", os.path.basename(path))).st_ino
        )
    except OSError:
        # The device's .phc clock meets the same error, and reports it.
        return False


@functools.lru_cache(maxsize=1024)
def _ask_for_cycles(path: str, _inode: int) -> bool:
    """Open a PHC and probe it for a free-running counter.

    The sysfs inode is in the cache key, so the probe runs once for each clock that the kernel
    registers, even if a path is reused.
    """
    with closing(PtpDevice(path)) as device:
        return device.has_cycles()
