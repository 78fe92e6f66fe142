"""Writes timeline files in shared-memory format with the real writer, but without a daemon."""

import time

from phcsyncd.model.burst import Counter
from phcsyncd.model.segment import RATE_ONE, LiveLine, NewestBurst, Segment, SystemLine, Update
from phcsyncd.shm.files import open_writer
from phcsyncd.shm.writer import new_header
from phcsyncd.system import boot_id

HOUR_NS = 3600 * 10**9


def new_writer(
    runtime_dir,
    stamp_bits=64,
    wrap_bits=64,
    capacity=1024,
    name="t",
    is_phc=False,
    may_lack_carry=False,
):
    """Create the timeline file of a 1 GHz counter in `runtime_dir`, and return its writer."""
    folder = runtime_dir / "clocks/v1"
    folder.mkdir(parents=True, exist_ok=True)
    counter = Counter(10**6, stamp_bits, wrap_bits, is_phc, may_lack_carry=may_lack_carry)
    header = new_header(counter, capacity, boot_id(), name)
    return open_writer(str(folder / name), header)


def segment(first, time_ns, rate, span, bound_ns=100, epoch=1, status=1, tai_offset_s=0):
    """Return a segment, settled by default. `rate` is nanoseconds per count, times 2**48."""
    return Segment(first, time_ns, rate, bound_ns, span, epoch, status, True, tai_offset_s, 0)


def update(settled, live_span=1, reach=1, growth=0, provisional=()):
    """Return an update that publishes these segments, and a live line that continues them.

    The newest burst is dated now, so readers do not find the timeline stale. The prediction of the
    system clock is taken from this machine's clocks, so a checked answer is widened only slightly.
    """
    last = [*settled, *provisional][-1]
    start = last._replace(first=last.end, time_ns=last.end_ns, span=0, status=2)
    offset_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
    live = LiveLine(start, growth, live_span, reach, SystemLine(1 + offset_ns, int(RATE_ONE), 0))
    return Update(settled, provisional, live, NewestBurst(time.time_ns(), 1, 1), HOUR_NS)
