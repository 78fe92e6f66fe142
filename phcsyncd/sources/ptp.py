"""The sources that read /dev/ptpN: PHC time, and the raw counter behind it.

`PhcSource` reads PHC time, and serves every `.phc` clock. `CyclesSource` reads the free-running
counter by the _CYCLES ioctls, which need Linux 6.18. Those ioctls do not report the counter's rate
or width, so two kinds open that source: `ptp` takes both from the clock page, and `cycles` measures
the rate.

Both sources read through a `SharedPhc`, which the `Card` owns and closes.
"""

from contextlib import closing

from phcsyncd.model.burst import (
    LEAST_KHZ,
    MOST_KHZ,
    Counter,
    Reading,
    as_reading,
    measured_khz,
    narrowest,
)
from phcsyncd.sources.base import NoReading, NotOffered, Unusable, explain_os_error
from phcsyncd.sources.card import Card, SharedPhc
from phcsyncd.sources.discovery import ClockDevice
from phcsyncd.sources.kind import ClockPlan, DeviceSourceKind
from phcsyncd.sources.uverbs import DRIVERS_WITH_PAGE, MappedPage

#: The rate of a counter that counts nanoseconds.
NANOSECOND_KHZ = 10**6
#: The usable bits of a value, which the ioctls give as a signed count of nanoseconds.
_VALUE_BITS = 63
PHC_COUNTER = Counter(NANOSECOND_KHZ, stamp_bits=_VALUE_BITS, wrap_bits=_VALUE_BITS, is_phc=True)
#: A rate is measured over this many times the mean width of its two brackets, which gives 100 ppm,
#: and over at least this long.
_RATE_WIDTHS, _LEAST_RATE_NS = 10_000, 50_000_000
#: A counter whose measured rate is within this fraction of 1 GHz is taken to count nanoseconds.
_NANOSECOND_RATIO = 0.001


class PtpKind(DeviceSourceKind):
    """The kind of source that reads cycles by ioctl, and takes their rate from the clock page."""

    name, rank = "ptp", 20
    why = "the kernel reads the counter itself"

    @classmethod
    def suits(cls, device: ClockDevice) -> bool:
        """Return whether the driver has a clock page, to give the counter's rate and width."""
        return device.driver in DRIVERS_WITH_PAGE

    def open(self, plan: ClockPlan, device: ClockDevice) -> "CyclesSource":
        with closing(MappedPage(device)) as page:
            phc = _open_phc_with_cycles(self.card, plan, device)
            return CyclesSource(phc, page.counter(phc.device.frequency_ppb()))


class CyclesKind(DeviceSourceKind):
    """The kind of source that reads cycles by ioctl and measures their rate. It needs no RDMA."""

    name, rank = "cycles", 40
    why = "the kernel reads the free-running counter behind the PHC"
    needs_rdma = False

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        #: The reading that began the measurement of the rate, and the PHC that gave it.
        self._first: tuple[SharedPhc, Reading] | None = None

    @classmethod
    def suits(cls, device: ClockDevice) -> bool:
        return device.phc is not None

    def open(self, plan: ClockPlan, device: ClockDevice) -> "CyclesSource":
        phc = _open_phc_with_cycles(self.card, plan, device)
        return CyclesSource(
            phc,
            Counter(
                plan.khz or self._measure_khz(phc), stamp_bits=_VALUE_BITS, wrap_bits=_VALUE_BITS
            ),
        )

    def _measure_khz(self, phc: SharedPhc) -> int:
        """Return the counter's measured rate, or raise NoReading until enough time has passed.

        The measurement spans several attempts to open the source, because sleeping here would delay
        the bursts of the card's other clocks.
        """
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
    """The free-running counter behind a PHC."""

    def __init__(self, phc: SharedPhc, counter: Counter) -> None:
        self._phc, self.counter = phc, counter

    @property
    def _counts_nanoseconds(self) -> bool:
        """Whether the counter counts nanoseconds, and so may advance by several counts at once."""
        return self.counter.khz == NANOSECOND_KHZ

    def read(self) -> list[Reading]:
        """Return this round's readings, widened by the tick if the counter counts nanoseconds."""
        readings, reader = self._phc.read(self._phc.cycles), self._phc.cycles
        return _widened(readings, reader.tick.ns or 0) if self._counts_nanoseconds else readings

    def tick_counts(self) -> int:
        return self._phc.cycles.tick.steady_ns if self._counts_nanoseconds else 1

    def close(self) -> None:
        pass


class PhcSource:
    """A PHC's time, in nanoseconds."""

    def __init__(self, phc: SharedPhc) -> None:
        self.phc, self.counter = phc, PHC_COUNTER

    def read(self) -> list[Reading]:
        """Return this round's readings, widened by the tick.

        Raises NoReading until the tick has been measured.
        """
        phc = self.phc
        readings, tick = phc.read(phc.time), phc.time.tick.ns
        if tick is None and phc.time.tick.stands_still:
            # A stopped clock has no tick. Pass its readings on, so that the model reports it as
            # stuck.
            return readings
        if tick is None:
            raise NoReading(f"measuring {phc.device.path}'s tick")
        return _widened(readings, -(-tick * NANOSECOND_KHZ // self.counter.khz))

    def tick_counts(self) -> int:
        return self.phc.time.tick.steady_ns

    def close(self) -> None:
        pass


def _widened(readings: list[Reading], tick_ns: int) -> list[Reading]:
    """Widen each bracket by a tick on both sides.

    A reading and a stamp that is later converted may each have been taken at either end of their
    ticks.
    """
    return [as_reading((b - tick_ns, value, a + tick_ns)) for b, value, a in readings]


def _open_phc_with_cycles(card: Card, plan: ClockPlan, device: ClockDevice) -> SharedPhc:
    """Return the device's shared PHC, or raise NotOffered if it cannot give raw cycles."""
    phc = card.phc(device, plan.rate_limit)
    try:
        has_cycles = phc.device.has_cycles()
    except OSError as error:
        raise explain_os_error(error, phc.device.path) from None
    if not has_cycles:
        raise NotOffered(
            f"{phc.device.path} can't give raw cycles, as its driver or the kernel lacks the "
            "_CYCLES ioctls; for PHC time, end the clock's name in .phc"
        )
    return phc
