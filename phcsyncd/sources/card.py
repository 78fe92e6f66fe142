"""What the clocks of one process share: the devices found, and the PHCs that are open."""

import os
from collections.abc import Iterable

from phcsyncd.linux.system import raw_ns
from phcsyncd.sources.base import NoReading, Unusable
from phcsyncd.sources.budget import Budget, Pace
from phcsyncd.sources.device import Device, Phc, find_device, labels
from phcsyncd.sources.discovery import Scope, guess
from phcsyncd.sources.shared_phc import SharedPhc
from phcsyncd.sources.survey import ETHTOOL_WAIT, Survey

#: How long a survey is waited for: at the start, and once other clocks may be running.
FIRST_WAIT_S, WAIT_S = 0.5, 0.02


class Round:
    """A context within which what has been read may be used again."""

    def __init__(self) -> None:
        self._raw_ns: int | None = None

    def __enter__(self) -> None:
        self._raw_ns = raw_ns()

    def __exit__(self, *error: object) -> None:
        self._raw_ns = None

    def began_raw_ns(self) -> int:
        """Outside a round, nothing is used twice."""
        return self._raw_ns or raw_ns()


class Card:
    def __init__(self, devices: Iterable[str] = ()) -> None:
        """`devices` are those that it may be asked for."""
        self._survey = Survey(Scope(tuple(devices)))
        self._wait_s: float = FIRST_WAIT_S
        self._devices: list[Device] = []
        self._is_guess = False
        self._surveyed_raw_ns = -1
        self._phcs: dict[str, SharedPhc] = {}
        #: They outlive the descriptors, so that opening one again buys no reads.
        self._budgets: dict[str, Budget] = {}
        #: Within it, each PHC is read once, and devices are looked for once.
        self.round = Round()

    def find(self, name: str, ptp_path: str | None, planned_phc_path: str) -> Device:
        """Raises Unusable if it is not there, or NoReading if ethtool has yet to say."""
        if self._surveyed_raw_ns < self.round.began_raw_ns():
            self._surveyed_raw_ns = raw_ns()
            surveyed, self._wait_s = self._survey.current(self._wait_s), WAIT_S
            self._is_guess = surveyed is None
            self._devices = guess(self._survey.scope) if surveyed is None else surveyed
        device = find_device(name, self._devices)
        if device is None and name.startswith("/"):  # a container may have no sysfs entry for it
            device = Device(name, phc=Phc(name))
        device = device and device.with_ptp(ptp_path, self._devices)
        if self._is_guess and not (device and device.ptp_path == planned_phc_path):
            raise NoReading(ETHTOOL_WAIT)
        if device is None:
            found = labels(self._devices)
            raise Unusable(f"the device {name} is not present (found: {found}); waiting for it")
        return device

    def phc(self, path: str, pace: Pace) -> SharedPhc:
        """The first to ask for a PHC sets its pace. Raises Unusable."""
        node = os.path.realpath(path)
        if phc := self._phcs.get(node):
            phc.check()  # its number may be another device's by now
        if phc is None or phc.loss:
            budget = self._budgets.setdefault(node, Budget(pace.budget_per_second))
            phc = self._phcs[node] = SharedPhc(path, pace, budget, self.round.began_raw_ns)
            phc.check()
        if phc.loss:
            raise phc.loss
        return phc

    def close(self) -> None:
        for phc in self._phcs.values():
            phc.close(Unusable(f"{phc.device.path} was closed"))
