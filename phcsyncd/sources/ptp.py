"""/dev/ptpN: its PHC time, and where the kernel has the _CYCLES ioctls, its raw counter."""

from contextlib import closing
from math import ceil

from phcsyncd.model.burst import LEAST_KHZ, MOST_KHZ, Counter, Reading, measured_khz, narrowest
from phcsyncd.sources.base import NoReading, NotOffered, Unusable, explain
from phcsyncd.sources.card import Card, SharedPhc
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.kind import ClockPlan, Route
from phcsyncd.sources.uverbs import DRIVERS_WITH_PAGE, MappedPage

NANOSECOND_KHZ = 10**6
#: The ioctls give a signed count of nanoseconds.
_VALUE_BITS = 63
PHC_COUNTER = Counter(NANOSECOND_KHZ, _VALUE_BITS, _VALUE_BITS, is_phc=True)
#: A rate is measured over this many times its brackets' widths, and for this long at least.
_RATE_WIDTHS, _LEAST_RATE_NS = 10_000, 50_000_000
#: A counter whose rate is this close to a nanosecond's counts nanoseconds.
_NANOSECOND_RATIO = 0.001


class Ptp(Route):
    name, rank = "ptp", 20
    why = "the kernel reads the counter itself"

    @classmethod
    def suits(cls, device: Device) -> bool:
        """The clock page tells the counter's rate and width."""
        return device.driver in DRIVERS_WITH_PAGE

    def open(self, plan: ClockPlan, device: Device) -> "CyclesSource":
        with closing(MappedPage(device)) as page:
            phc = _with_cycles(self.card, plan, device)
            return CyclesSource(phc, page.counter(phc.device.frequency_ppb()))


class Cycles(Route):
    name, rank = "cycles", 40
    why = "the kernel reads the free-running counter behind the PHC"
    needs_rdma = False

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._first: tuple[SharedPhc, Reading] | None = None

    @classmethod
    def suits(cls, device: Device) -> bool:
        return device.phc is not None

    def open(self, plan: ClockPlan, device: Device) -> "CyclesSource":
        phc = _with_cycles(self.card, plan, device)
        return CyclesSource(phc, Counter(plan.khz or self._khz(phc), _VALUE_BITS, _VALUE_BITS))

    def _khz(self, phc: SharedPhc) -> int:
        """Nothing tells it. It is measured from one try to the next, so that no burst waits."""
        measuring = NoReading(f"measuring the rate of {phc.device.path}'s counter")
        if not (readings := phc.read(phc.cycles)):
            raise measuring
        last = narrowest(readings)
        if self._first is None or self._first[0] is not phc:
            self._first = phc, last
        _, first = self._first
        widths_ns = first.after_ns - first.before_ns + last.after_ns - last.before_ns
        if last.before_ns - first.after_ns < max(_RATE_WIDTHS * widths_ns // 2, _LEAST_RATE_NS):
            raise measuring
        self._first, khz = None, round(measured_khz(first, last, 2**_VALUE_BITS - 1))
        if not LEAST_KHZ <= khz <= MOST_KHZ:
            raise Unusable(f"{phc.device.path}'s counter stands still or jumps; is the device up?")
        return NANOSECOND_KHZ if abs(khz / NANOSECOND_KHZ - 1) < _NANOSECOND_RATIO else khz


class CyclesSource:
    def __init__(self, phc: SharedPhc, counter: Counter) -> None:
        self._phc, self.counter = phc, counter

    @property
    def _is_timer(self) -> bool:
        """A timer that counts nanoseconds may advance by several at once."""
        return self.counter.khz == NANOSECOND_KHZ

    def read(self) -> list[Reading]:
        readings, ladder = self._phc.read(self._phc.cycles), self._phc.cycles
        return _widened(readings, ladder.tick.ns or 0) if self._is_timer else readings

    def tick_counts(self) -> int:
        return self._phc.cycles.tick.steady_ns if self._is_timer else 1

    def close(self) -> None:
        pass


class PhcSource:
    def __init__(self, phc: SharedPhc) -> None:
        self.phc, self.counter = phc, PHC_COUNTER

    def read(self) -> list[Reading]:
        phc = self.phc
        readings, tick = phc.read(phc.time), phc.time.tick.ns
        if tick is None and phc.time.tick.stands_still:
            return readings  # so that it is reported as stuck
        if tick is None:
            raise NoReading(f"measuring {phc.device.path}'s tick")
        return _widened(readings, ceil(tick * NANOSECOND_KHZ / self.counter.khz))

    def tick_counts(self) -> int:
        return self.phc.time.tick.steady_ns

    def close(self) -> None:
        pass


def _widened(readings: list[Reading], tick_ns: int) -> list[Reading]:
    """A reading and a stamp may each lie at either end of their ticks."""
    return [Reading(before - tick_ns, value, after + tick_ns) for before, value, after in readings]


def _with_cycles(card: Card, plan: ClockPlan, device: Device) -> SharedPhc:
    phc = card.phc(device.ptp_node(), plan.pace)
    try:
        has_cycles = phc.device.has_cycles()
    except OSError as error:
        raise explain(error, phc.device.path) from None
    if not has_cycles:
        raise NotOffered(
            f"{phc.device.path} can't give raw cycles, for want of the kernel's _CYCLES ioctls; "
            "for PHC time, end the clock's name in .phc"
        )
    return phc
