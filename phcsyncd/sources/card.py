"""What the clocks of one process share: the devices found, and the PHCs that are open.

One open PTP device, read once a round for all the clocks that need it.
"""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from phcsyncd.model.burst import Reading
from phcsyncd.sources.base import Busy, NoReading, Unusable, explain
from phcsyncd.sources.budget import Budget, Pace
from phcsyncd.sources.discovery import (
    ETHTOOL_WAIT,
    Device,
    Phc,
    Scope,
    Survey,
    find_device,
    guess,
    labels,
)
from phcsyncd.sources.phc_reader import Ladder, check_present
from phcsyncd.sources.ptp_ioctls import PtpDevice
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S


class _Batch(NamedTuple):
    started_raw_ns: int
    readings: list[Reading]
    failure: NoReading | None = None


class SharedPhc:
    def __init__(
        self, path: str, pace: Pace, budget: Budget, round_raw_ns: Callable[[], int]
    ) -> None:
        """`round_raw_ns` tells when this round began."""
        try:
            self.device = device = PtpDevice(path)
        except OSError as error:
            raise explain(error, path) from None
        self._pace, self._round_raw_ns = pace, round_raw_ns
        self.time, self.cycles = (Ladder(device, budget, pace, cycles) for cycles in (False, True))
        self._batches = {ladder: _Batch(-1, []) for ladder in (self.time, self.cycles)}
        self._next_tick_raw_ns = 0
        #: Why it was closed.
        self.loss: Unusable | None = None

    def read(self, ladder: Ladder, since_raw_ns: int = 0) -> list[Reading]:
        """Return this round's readings, or new ones if those began before `since_raw_ns`."""
        if self.loss:
            raise self.loss.with_traceback(None)
        round_raw_ns = self._round_raw_ns()
        for batch in self._batches.values():
            if isinstance(batch.failure, Busy) and batch.started_raw_ns >= round_raw_ns:
                raise batch.failure.with_traceback(None)
        batch = self._batches[ladder]
        if batch.started_raw_ns < max(round_raw_ns, since_raw_ns):
            batch = self._batches[ladder] = self._take(ladder)
        if batch.failure:
            raise batch.failure.with_traceback(None)
        return batch.readings

    def check(self) -> None:
        """Close it if the device has gone, or is no PTP clock."""
        try:
            if not self.loss:
                check_present(self.device)
        except Unusable as error:
            self.close(error)

    def close(self, why: Unusable) -> None:
        if not self.loss:
            self.loss = why
            self.device.close()

    def _take(self, ladder: Ladder) -> _Batch:
        now_ns, count = raw_ns(), self._pace.reads_per_burst
        if ladder is self.time and now_ns >= self._next_tick_raw_ns:
            count, self._next_tick_raw_ns = self._pace.tick_reads, now_ns + NS_PER_S
        try:
            return _Batch(now_ns, ladder.read(count))
        except NoReading as failure:
            return _Batch(now_ns, [], failure)
        except Unusable as error:
            self.close(error)
            raise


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
