"""/dev/ptpN, through the best ioctl that works: PRECISE, EXTENDED, then basic."""

import errno
import time
from collections.abc import Callable
from contextlib import closing
from math import ceil

from phcsyncd.linux.ptp import PtpDevice, Triple
from phcsyncd.linux.system import watch_offset
from phcsyncd.linux.uverbs import DRIVERS_WITH_PAGE
from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.base import READINGS_PER_BURST, NoClock, Unusable, explain
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.kind import ClockPlan, Route
from phcsyncd.sources.mapped_page import MappedPage

#: A cross-timestamp has no bracket. It is taken to be true to within this.
PRECISE_NS = 100
#: A PHC's tick where no clock page tells it: that of a 25 MHz oscillator.
ASSUMED_TICK_NS = 40
_PROBES = 3


def phc_counter(tick_ns: int = ASSUMED_TICK_NS) -> Counter:
    return Counter(khz=10**6, stamp_bits=63, wrap_bits=63, is_phc=True, tick_ns=tick_ns)


class Ptp(Route):
    name, rank = "ptp", 20
    why = "the kernel reads the counter itself"

    @classmethod
    def suits(cls, device: Device) -> bool:
        """Only the clock page tells the counter's rate and width."""
        return device.driver in DRIVERS_WITH_PAGE

    def open(self, plan: ClockPlan, device: Device) -> "PtpSource":
        counter = _counter_on_page(device)
        return PtpSource(_path(device), counter)


def open_phc(device: Device) -> "PtpSource":
    path = _path(device)
    try:
        counter = phc_counter(tick_ns=ceil(_counter_on_page(device).resolution_ns))
    except Unusable:
        counter = phc_counter()
    return PtpSource(path, counter)


class PtpSource:
    """Reads PHC time, or with a counter that is no PHC, raw cycles."""

    def __init__(self, path: str, counter: Counter) -> None:
        self.counter, self._cycles = counter, not counter.is_phc
        try:
            self.device = PtpDevice(path)
        except OSError as error:
            raise explain(error, path) from None
        try:
            self._ladder = self._probe()
        except Unusable:
            self.close()
            raise

    @property
    def method(self) -> str:
        return self._ladder[0].__name__.strip("_").replace("_", " ")

    def read(self) -> list[Reading]:
        for method in self._ladder:
            try:
                return method()
            except OSError:
                self._check_present()
        return []

    def close(self) -> None:
        self.device.close()

    def _probe(self) -> list[Callable[[], list[Reading]]]:
        methods = [self._precise, self._extended, self._extended_by_realtime]
        ladder, is_busy = [], False
        for method in methods if self._cycles else [*methods, self._basic]:
            for _ in range(_PROBES):
                try:
                    method()
                except OSError as error:
                    self._check_present()
                    is_busy |= error.errno == errno.EBUSY
                else:
                    ladder.append(method)
                    break
        if ladder:
            return ladder
        if is_busy or not self._cycles:
            raise Unusable(f"{self.device.path} is busy, as in a firmware reset; waiting for it")
        raise NoClock(
            f"{self.device.path} can't give raw cycles, for want of the kernel's _CYCLES ioctls; "
            "for PHC time, end the clock's name in .phc"
        )

    def _check_present(self) -> None:
        """PRECISE also answers ENODEV when the system's clocksource does not suit it."""
        try:
            self.device.check()
        except OSError as error:
            if error.errno == errno.ENOTTY:
                raise NoClock(
                    f"{self.device.path} is not a PTP clock; see /sys/class/ptp"
                ) from None
            raise explain(error, self.device.path) from None

    def _precise(self) -> list[Reading]:
        value, raw_ns = self.device.precise(self._cycles)
        return [Reading(raw_ns - PRECISE_NS, value, raw_ns + PRECISE_NS)]

    def _extended(self) -> list[Reading]:
        triples = self.device.extended(READINGS_PER_BURST, self._cycles, time.CLOCK_MONOTONIC_RAW)
        return list(map(Reading._make, triples))

    def _extended_by_realtime(self) -> list[Reading]:
        return _onto_raw(lambda: self.device.extended(READINGS_PER_BURST, self._cycles))

    def _basic(self) -> list[Reading]:
        return _onto_raw(lambda: self.device.basic(READINGS_PER_BURST))


def _onto_raw(read: Callable[[], list[Triple]]) -> list[Reading]:
    """Move CLOCK_REALTIME brackets onto RAW, widened by all that the offset did meanwhile."""
    triples, offset = watch_offset(read)
    if offset is None:
        return []
    return [
        Reading(before_ns - offset.most_ns, value, after_ns - offset.least_ns)
        for before_ns, value, after_ns in triples
    ]


def _path(device: Device) -> str:
    if not device.ptp_path:
        raise NoClock(f"{device.label} has no PHC; if it should, set `ptp` to its /dev/ptpN")
    return device.ptp_path


def _counter_on_page(device: Device) -> Counter:
    with (
        closing(MappedPage(device)) as page,
        closing(PtpSource(_path(device), phc_counter())) as phc,
    ):
        return page.counter(phc.device.frequency_ppb())
