"""What the clocks of one process share: the devices found, and the PHCs that are open."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from phcsyncd.linux.system import raw_ns
from phcsyncd.sources.base import NoReading, Unusable
from phcsyncd.sources.budget import Budget, Pace
from phcsyncd.sources.device import Device
from phcsyncd.sources.discovery import Scope
from phcsyncd.sources.shared_phc import SharedPhc
from phcsyncd.sources.survey import ETHTOOL_WAIT, Survey

#: How long a survey is waited for: at the start, and once other clocks may be running.
FIRST_WAIT_S, WAIT_S = 2, 0.02


class Card:
    def __init__(self, devices: Iterable[str] = ()) -> None:
        """`devices` are those that it may be asked for."""
        self._survey = Survey(Scope(tuple(devices)))
        self._wait_s: float = FIRST_WAIT_S
        self._devices: list[Device] | None = None
        self._surveyed_raw_ns = -1
        self._phcs: dict[str, SharedPhc] = {}
        #: They outlive the descriptors, so that opening one again buys no reads.
        self._budgets: dict[str, Budget] = {}
        self._round_raw_ns: int | None = None

    @contextmanager
    def round(self) -> Iterator[None]:
        """Within it, each PHC is read once, and devices are looked for once."""
        self._round_raw_ns = raw_ns()
        try:
            yield
        finally:
            self._round_raw_ns = None

    def devices(self) -> list[Device]:
        """Raises NoReading if they are not yet known."""
        if self._surveyed_raw_ns < self._round_began_raw_ns():
            self._surveyed_raw_ns = raw_ns()
            self._devices, self._wait_s = self._survey.current(self._wait_s), WAIT_S
        if self._devices is None:
            raise NoReading(ETHTOOL_WAIT)
        return self._devices

    def phc(self, path: str, pace: Pace) -> SharedPhc:
        """The first to ask for a PHC sets its pace. Raises Unusable."""
        node = os.path.realpath(path)
        if phc := self._phcs.get(node):
            phc.check()  # its number may be another device's by now
        if phc is None or phc.loss:
            budget = self._budgets.setdefault(node, Budget(pace.budget_per_second))
            phc = self._phcs[node] = SharedPhc(path, pace, budget, self._round_began_raw_ns)
            phc.check()
        if phc.loss:
            raise phc.loss
        return phc

    def close(self) -> None:
        for phc in self._phcs.values():
            phc.close(Unusable(f"{phc.device.path} was closed"))

    def _round_began_raw_ns(self) -> int:
        """Outside a round, nothing is used twice."""
        return self._round_raw_ns or raw_ns()
