"""The bound on the time between two stamps of one clock. docs/latency.md derives it."""

from array import array
from collections.abc import Sequence

from phcsyncd.answers import NO_BOUND, Times
from phcsyncd.clock import lookup
from phcsyncd.clock.coverage import Coverage, coverage_of
from phcsyncd.clock.store import Store
from phcsyncd.model.bound import ROUNDING_NS
from phcsyncd.model.burst import LEAST_INTERVAL_NS
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers, SharedError
from phcsyncd.status import Status

#: The floor is the least bound at so many places in all that a store holds.
FLOOR_PROBES = 256


def shared_error(store: Store) -> SharedError:
    coverage = coverage_of(store)
    count_ns = -(-coverage.rate >> RATE_BITS)
    # A PHC counts nanoseconds, but may advance by very many at once.
    tick_ns = store.tick_ns() or (NO_BOUND if store.is_phc() else count_ns)
    always_ns = max(tick_ns, count_ns) + 2 * ROUNDING_NS
    floor_ns = _floor_ns(store, coverage)
    return SharedError(coverage.wrap - 1, coverage.rate, floor_ns, always_ns, LEAST_INTERVAL_NS)


def _floor_ns(store: Store, coverage: Coverage) -> int:
    """With no settled answer it is 0, which narrows nothing."""
    spans = [(extent.last - extent.first) % 2**64 for extent in coverage.extents]
    step, passed, bounds_ns = sum(spans) // FLOOR_PROBES + 1, 0, []
    for extent, span in zip(coverage.extents, spans, strict=True):
        for offset in range(-passed % step, span, step):
            stamp = array("Q", [(extent.first + offset) % 2**coverage.stamp_bits])
            near_ns = extent.first_ns + coverage.as_ns(offset)
            [answer] = lookup.convert(store, memoryview(stamp), near_ns)
            bounds_ns += [answer.bound_ns] * (answer.status == Status.SETTLED)
        passed += span
    return min(bounds_ns, default=0)


def narrow(
    bounds_ns: memoryview, stamps: Sequence[Integers], answers: Sequence[Times], shared: SharedError
) -> None:
    """Lower each sum of two ends' bounds to their difference's own, where that is less."""
    start, end = (
        (values, times.time_ns, times.bound_ns, times.status, times.epoch)
        for values, times in zip(stamps, answers, strict=True)
    )
    bulk.narrow_bounds(bounds_ns, start, end, shared)
