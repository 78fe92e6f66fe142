"""The rate by which a free counter's counts become a delay. docs/latency.md derives its error."""

from fractions import Fraction
from math import ceil
from statistics import median_low

from phcsyncd.clock.history import HistoryStore
from phcsyncd.clock.shared import SharedStore
from phcsyncd.clock.store import Store
from phcsyncd.convert.axes import runs_of
from phcsyncd.model.burst import NS_PER_S, SERVO_LIMIT_PPB
from phcsyncd.model.segment import RATE_BITS, U64, Segment
from phcsyncd.native.bulk import CountedRate
from phcsyncd.timeline.layout import take_snapshot

#: The true rate is within this of the one by the system clock or of the one by the host's crystal.
#: Ethernet allows an oscillator 100 ppm, and there are two: the host's and the counter's.
OSCILLATOR_LIMIT_PPB = 200_000
#: An epoch's rate is the median of about so many of its segments.
_SAMPLES = 15


def counted_rate(store: Store | None, epoch: int) -> CountedRate:
    """Return no rate for a PHC, which may be stepped, nor for a clock of an alignment."""
    if isinstance(store, HistoryStore) and not store.is_phc():
        segments, nominal, wrap_bits = _recorded(store, epoch)
    elif isinstance(store, SharedStore) and not store.is_phc():
        segments, nominal, wrap_bits = _live(store, epoch)
    else:
        return CountedRate()
    if not (segments and nominal):
        return CountedRate()
    # A time daemon corrects the system clock's rate, but may also slew it. Nothing slews RAW.
    by_system = median_low(segment.rate for segment in segments)
    by_raw = [nominal * NS_PER_S / max(NS_PER_S + segment.drift_ppb, 1) for segment in segments]
    usual_by_raw = median_low(by_raw)
    is_slewed = abs(by_system - usual_by_raw) * NS_PER_S > usual_by_raw * SERVO_LIMIT_PPB
    rate = round(usual_by_raw) if is_slewed else by_system
    error = max(abs(other - rate) for other in [Fraction(by_system), *by_raw])
    error += Fraction(rate * OSCILLATOR_LIMIT_PPB, NS_PER_S)
    # Both were measured from the same bursts. In a young epoch those are close together.
    counts = max((segment.end - segments[0].first) & U64 for segment in segments)
    bound_ns = median_low(segment.bound_ns for segment in segments)
    error += Fraction(2 * bound_ns << RATE_BITS, max(counts, 1))
    tick_ns = max(store.tick_ns(), ceil(Fraction(rate, 1 << RATE_BITS)))
    return CountedRate(2**wrap_bits - 1, min(rate, U64), min(ceil(error), U64), tick_ns)


def _recorded(store: HistoryStore, epoch: int) -> tuple[list[Segment], Fraction, int]:
    """Return some segments of the epoch, oldest first, its nominal rate and its wrap's bits."""
    runs = runs_of(store, epoch)
    # Histories that were joined may have two epochs of one number, which the answers don't part.
    kinds = {(run.description.boot_id, run.description.khz) for run in runs}
    if len(kinds) != 1 or (about := runs[0].description).is_lost:
        return [], Fraction(0), 0
    runs = runs[:: -(-len(runs) // _SAMPLES)]
    count, segments = _SAMPLES // len(runs), list[Segment]()
    for run in runs:
        positions = (
            (run.first.first + run.span * (2 * i + 1) // (2 * count)) for i in range(count)
        )
        segments += filter(None, (run.segment_at(position & U64) for position in positions))
    return segments, Fraction(10**6 << RATE_BITS, about.khz), about.wrap_bits


def _live(store: SharedStore, epoch: int) -> tuple[list[Segment], Fraction, int]:
    """The same from shared memory, where the nominal rate follows from the live line's."""
    snapshot = store.snapshot()
    live, state = snapshot.live, snapshot.state
    if not (state.ready and state.system_rate):
        return [], Fraction(0), 0
    by_raw = Fraction(live.rate << RATE_BITS, state.system_rate)
    segments = []
    for run in reversed(snapshot.runs):
        for number in range(run.begin, run.end, (run.end - run.begin) // _SAMPLES + 1):
            segments += take_snapshot(store.finder, number, 1).segments[:1]
    # The newest run's start stands in for the segments that have yet to settle.
    start = [live._replace(first=run.first) for run in snapshot.runs[:1] if run.begin == run.end]
    segments = [segment for segment in (*segments, *start, live) if segment.epoch == epoch]
    return segments, by_raw * (NS_PER_S + live.drift_ppb) / NS_PER_S, store.bits()[1]
