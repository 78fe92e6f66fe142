"""A device that may have a clock, and the names that it goes by."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from phcsyncd.sources.base import NoClock, Unusable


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
    #: The Ethernet addresses that its ports send from, as `linux/addresses.py` writes them.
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
