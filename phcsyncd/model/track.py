"""Measures a burst against where the counter was expected to be."""

from collections.abc import Sequence
from dataclasses import dataclass

from phcsyncd.model.bound import sample_error_ns
from phcsyncd.model.burst import MAX_RATE_PPB, SERVO_LIMIT_PPB, Counter, Reading
from phcsyncd.model.filter import Filter
from phcsyncd.model.measurement import Measurement, Origin


def median_reading(readings: Sequence[Reading]) -> Reading:
    """No one bad reading can be it."""
    return sorted(readings, key=lambda reading: reading.value)[len(readings) // 2]


def measure_first(
    counter: Counter, readings: Sequence[Reading], raw_ns: int, rate_ppb: float
) -> tuple[Origin, Measurement]:
    """Measure a burst against an origin of its own."""
    reading = median_reading(readings)
    origin = Origin(counter, reading.before_ns, reading.value & counter.wrap_mask)
    return origin, origin.measure(readings, raw_ns, 0.0, rate_ppb)


@dataclass(slots=True)
class Miss:
    """How a burst differs from what its track expected."""

    residual_ns: float = 0.0
    #: The least change of rate that would explain it.
    change_ppb: float = 0.0


@dataclass(slots=True)
class Track:
    """The counter through one epoch."""

    origin: Origin
    filter: Filter

    def measure_at_rate(
        self, readings: Sequence[Reading], raw_ns: int, rate_ppb: float
    ) -> Measurement:
        return self.origin.measure(readings, raw_ns, self.filter.last.predict_ns(raw_ns), rate_ppb)

    def measure(self, readings: Sequence[Reading], raw_ns: int) -> tuple[Measurement, Miss]:
        last = self.filter.last
        expected_ns = last.predict_ns(raw_ns)
        found = self.origin.measure(readings, raw_ns, expected_ns, last.rate_ppb)
        rate_has_changed = last.cannot_carry(
            raw_ns, found.middle_ns, found.half_ns, found.carried_ns
        )
        if rate_has_changed:
            found = self.origin.measure(readings, raw_ns, expected_ns, last.rate_ppb, alone=True)
        miss_ns = abs(found.middle_ns - expected_ns) - found.half_ns - sample_error_ns(last)
        miss_ns, interval_ns = max(miss_ns, 0.0), raw_ns - last.raw_ns
        # The filter's own rate may be off by its skew, with no change at all. The limit keeps a
        # short, noisy chord from explaining away a jump in a long silence. It also keeps a wide
        # half and the skew that it causes from feeding each other.
        skew_ppb = min(last.skew_ppb, abs(last.rate_ppb) + SERVO_LIMIT_PPB)
        change_ppb = max(miss_ns / interval_ns * 1e9 - skew_ppb, 0.0)
        # The miss built up before the readings were taken, which may be well before the sample.
        off_rate_ppb = min(miss_ns / max(interval_ns - found.carried_ns, 1) * 1e9, MAX_RATE_PPB)
        miss = Miss(found.middle_ns - expected_ns, change_ppb)
        return found.carried_within(off_rate_ppb + skew_ppb), miss
