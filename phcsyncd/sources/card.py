"""The state that the clocks of one process share: discovered devices and open PHCs.

Several clocks may depend on one PHC. A NIC's `.phc` clock and its `page` source both read it, and
several ports may have the same one. Reading it for each clock would multiply the load on the
device. So the sampler reads all its clocks within a `SamplingRound`, and a `SharedPhc` reads the
device once in each round and gives every clock the same readings.

`Card` holds the shared state. It is named so because one sampler serves all the functions of one
PCI card.
"""

import os
from collections.abc import Callable, Iterable

from phcsyncd.model.burst import Reading
from phcsyncd.sources import sysfs
from phcsyncd.sources.base import Busy, NoReading, Unusable, explain_os_error, removed_error
from phcsyncd.sources.budget import RateLimit, ReadBudget
from phcsyncd.sources.discovery import (
    ETHTOOL_WAIT,
    BackgroundDiscovery,
    ClockDevice,
    DiscoveryScope,
    Phc,
    discover_from_sysfs,
    find_device,
    list_labels,
)
from phcsyncd.sources.phc_reader import PhcReader, check_present
from phcsyncd.sources.phy import QuietPeriod
from phcsyncd.sources.ptp_ioctls import PtpDevice
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S

#: How long to wait for discovery: the first time, and later, when waiting would delay the bursts of
#: other clocks.
_FIRST_WAIT_S, _WAIT_S = 0.5, 0.02


class SamplingRound:
    """A context manager that marks one pass over the clocks, within which reads are shared."""

    def __init__(self) -> None:
        #: When the round began. A caller that reads only within rounds may just set this.
        self.raw_ns: int | None = None

    def __enter__(self) -> None:
        self.raw_ns = raw_ns()

    def __exit__(self, *error: object) -> None:
        self.raw_ns = None

    def began_raw_ns(self) -> int:
        """Return when the round began, or outside a round the present, so nothing is reused."""
        return self.raw_ns or raw_ns()


#: The latest burst on one of a PHC's counters, kept until the round ends: the RAW time at which it
#: began, its readings, and its failure if it had one.
_CachedBurst = tuple[int, list[Reading], NoReading | None]


class SharedPhc:
    """An open PTP device, read once in each round for all the clocks that need it.

    `time` reads its PHC time and `cycles` reads its free-running counter. Both draw on one budget.
    """

    def __init__(
        self,
        phc: Phc,
        rate_limit: RateLimit,
        budget: ReadBudget,
        quiet: QuietPeriod | None,
        round_raw_ns: Callable[[], int],
    ) -> None:
        """Open the device, or raise Unusable.

        `quiet` is None unless the hardware is a PHY.
        `round_raw_ns` is `SamplingRound.began_raw_ns`, which returns the start of the round.
        """
        try:
            self.device = device = PtpDevice(phc.path)
        except OSError as error:
            raise explain_os_error(error, phc.path) from None
        self._rate_limit, self._round_raw_ns = rate_limit, round_raw_ns
        self._quiet, self._is_virtual = quiet, bool(phc.parent_path)
        self.time, self.cycles = (
            PhcReader(device, budget, rate_limit, cycles) for cycles in (False, True)
        )
        self._cached: dict[PhcReader, _CachedBurst] = {
            reader: (-1, [], None) for reader in (self.time, self.cycles)
        }
        #: The latest refusal by EBUSY, on either counter, and when that burst began.
        self._busy: Busy | None = None
        self._busy_raw_ns = 0
        self._next_tick_raw_ns = 0
        #: The error that closed the device, or None while it is open.
        self.close_reason: Unusable | None = None

    def read(self, reader: PhcReader, since_raw_ns: int = 0) -> list[Reading]:
        """Return this round's readings from `reader`, which is `self.time` or `self.cycles`.

        The device is read again if the cached burst began before `since_raw_ns`. Once either
        counter has answered EBUSY, neither is read for the rest of the round. Raises NoReading or
        Unusable.
        """
        if self.close_reason:
            raise self.close_reason.with_traceback(None)
        round_raw_ns = self._round_raw_ns()
        if self._busy and self._busy_raw_ns >= round_raw_ns:
            raise self._busy.with_traceback(None)
        started_raw_ns, readings, failure = self._cached[reader]
        if started_raw_ns < round_raw_ns or started_raw_ns < since_raw_ns:
            _, readings, failure = self._cached[reader] = self._read_device(reader)
        if failure:
            raise failure.with_traceback(None)
        return readings

    def check(self) -> None:
        """Close the device if it has been removed, or is not a PTP clock."""
        try:
            if not self.close_reason:
                check_present(self.device)
        except Unusable as error:
            self.close(error)

    def close(self, why: Unusable) -> None:
        """Close the device. Later reads raise `why`."""
        if not self.close_reason:
            self.close_reason = why
            self.device.close()

    def _read_device(self, reader: PhcReader) -> _CachedBurst:
        """Take a burst from the device. Once a second, a longer burst measures the PHC's tick."""
        now_ns, count, quiet = raw_ns(), self._rate_limit.reads_per_burst, self._quiet
        try:
            if quiet:
                quiet.keep(self.device.path)
            if reader is self.time and now_ns >= self._next_tick_raw_ns:
                count, self._next_tick_raw_ns = self._rate_limit.tick_reads, now_ns + NS_PER_S
            readings = reader.read(count)
            if quiet and readings and reader is self.time and not self._is_virtual:
                quiet.last = readings[-1]
            return now_ns, readings, None
        except NoReading as failure:
            if isinstance(failure, Busy):
                self._busy, self._busy_raw_ns = failure, now_ns
            return now_ns, [], failure
        except Unusable as error:
            self.close(error)
            raise


class Card:
    """Finds devices and opens their PHCs, on behalf of all the clocks of one process."""

    def __init__(self, devices: Iterable[str] = ()) -> None:
        """`devices` lists the names that `find` may be asked for."""
        self._discovery = BackgroundDiscovery(DiscoveryScope(tuple(devices)))
        self._wait_s: float = _FIRST_WAIT_S
        self._devices: list[ClockDevice] = []
        self._is_sysfs_only = False
        self._discovered_raw_ns = -1
        self._phcs: dict[str, SharedPhc] = {}
        #: The budget of each physical PHC, which its virtual clocks draw on too. It outlives the
        #: descriptors, so that reopening cannot reset it.
        self._budgets: dict[str, ReadBudget] = {}
        #: The quiet period of each physical PHC that is a PHY's, which is shared in the same way.
        self._quiet_periods: dict[str, QuietPeriod] = {}
        #: Within a round, each PHC is read once and the list of devices is refreshed once.
        self.round = SamplingRound()

    def find(self, name: str, ptp_path: str | None, planned_phc_path: str) -> ClockDevice:
        """Return the device called `name`, with `ptp_path` as its PHC if the config gives one.

        Until ethtool has answered, only sysfs is available, and sysfs may name the wrong PHC. Its
        answer is accepted only if it is `planned_phc_path`; otherwise this raises NoReading. Raises
        Unusable if the device is not present.
        """
        if self._discovered_raw_ns < self.round.began_raw_ns():
            self._discovered_raw_ns = raw_ns()
            discovered, self._wait_s = self._discovery.current(self._wait_s), _WAIT_S
            self._is_sysfs_only = discovered is None
            self._devices = (
                discover_from_sysfs(self._discovery.scope) if discovered is None else discovered
            )
        device = find_device(name, self._devices)
        if device is None and name.startswith("/"):  # a container may have no sysfs entry for it
            device = ClockDevice(name, phc=Phc(name))
        device = device and device.with_ptp(ptp_path, self._devices)
        if self._is_sysfs_only and not (device and device.ptp_path == planned_phc_path):
            raise NoReading(ETHTOOL_WAIT)
        if device is None:
            found = list_labels(self._devices)
            raise Unusable(f"the device {name} is not present (found: {found}); waiting for it")
        return device

    def phc(self, device: ClockDevice, rate_limit: RateLimit) -> SharedPhc:
        """Return the device's shared PHC, and open it if necessary. Raises Unusable.

        The first caller to ask for a PHC sets its rate limit.
        """
        path = device.ptp_node()
        assert device.phc is not None
        node, physical = os.path.realpath(path), os.path.realpath(device.phc.physical.path)
        if phc := self._phcs.get(node):
            # If the device was removed, its number may belong to another device by now.
            phc.check()
        if phc is None or phc.close_reason:
            budget = self._budgets.setdefault(physical, ReadBudget(rate_limit.budget_per_second))
            quiet = None
            if device.phc.is_phy:
                quiet = self._quiet_periods.setdefault(
                    physical, QuietPeriod(rate_limit.interval_ns)
                )
            phc = SharedPhc(device.phc, rate_limit, budget, quiet, self.round.began_raw_ns)
            self._phcs[node] = phc
            phc.check()
            # Another NIC's virtual clock may have taken the number since discovery ran.
            if sysfs.physical_phc(os.path.basename(node)) not in ("", os.path.basename(physical)):
                phc.close(removed_error(path))
        if phc.close_reason:
            raise phc.close_reason
        return phc

    def close(self) -> None:
        """Close every PHC that is open."""
        for phc in self._phcs.values():
            phc.close(Unusable(f"{phc.device.path} was closed"))
