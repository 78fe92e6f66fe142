"""Writes alignment files whose answers are easy to work out by hand.

The clocks are built directly, without running the solver, so that tests of the file format and of
its readers do not depend on the solver's results.
"""

import io

from phcsyncd.history import alignment_file
from phcsyncd.history.alignment_file import (
    AlignedClock,
    AlignedStretch,
    AlignmentMetadata,
    EpochExtent,
)
from tests.support.histories import FIRST, T0, S

#: The counter values of `b/nic`, `b/nic.phc` and `w/nic` at T0, and the modulus of `w/nic`, which
#: wraps every 17 s.
B_FIRST, PHC_FIRST, W_FIRST, W_WRAP = 2**63 + 7, T0 + 37 * S, 1000, 2**32
#: How far b's system clock is ahead of a's.
B_AHEAD_NS = 3_000_123
#: The reason that is stored for `c/tsc`, the clock that could not be aligned.
UNALIGNED_REASON = "it only sent; log some messages to it"


def stretch(first, seconds, count_ns=4, bound_ns=5000, epoch=1, time_ns=T0):
    """Return a stretch with a segment for each of `seconds`, which count from `time_ns`.

    The counter reads `first` at `time_ns`, and ticks every `count_ns`.
    """
    span, count = S // count_ns, len(seconds)
    times_ns = [time_ns + s * S for s in seconds]
    ends_ns = [each_ns + S for each_ns in times_ns]
    columns = [span] * count, times_ns, ends_ns, [bound_ns] * count, [1] * count
    return AlignedStretch(epoch, first + seconds[0] * span, *columns)


def fleet():
    """Return the default clocks of an alignment, which cover 100 s from T0.

    `b/nic` has a gap, only a part of `w/nic` is aligned, and `c/tsc` is not aligned at all.
    """
    whole = range(100)

    def nic(name, first, bits, *parts, bound_ns=5000):
        stretches = [stretch(first, part, bound_ns=bound_ns) for part in parts]
        extents = [EpochExtent(1, first, 25 * S, T0 + 10**6)]
        return AlignedClock(name, 250_000, bits, bits, stretches=stretches, extents=extents)

    def time_of_day_clock(name, first):
        stretches = [stretch(first, whole, count_ns=1, bound_ns=7000)]
        return AlignedClock(name, 10**6, 63, 63, counts_time=True, stretches=stretches)

    return [
        nic("a/nic", FIRST, 48, whole, bound_ns=600),
        time_of_day_clock("a/realtime", T0),
        nic("b/nic", B_FIRST, 64, range(10, 40), range(50, 90)),
        time_of_day_clock("b/nic.phc", PHC_FIRST),
        time_of_day_clock("b/realtime", T0 + B_AHEAD_NS),
        nic("w/nic", W_FIRST, 32, range(20, 60)),
        AlignedClock("c/tsc", 10**6, reason=UNALIGNED_REASON),
    ]


def write(clocks, reference="a/nic", is_realtime=True, is_assumed=False, aliases=None):
    """Return the bytes of an alignment file that holds these clocks."""
    out = io.BytesIO()
    alignment_file.write(
        out, AlignmentMetadata(reference, is_realtime, is_assumed, aliases or {}), clocks
    )
    return out.getvalue()


def saved(folder, clocks=None, **heading):
    """Write `folder`/run.phca, by default with the clocks of `fleet`, and return its path."""
    path = folder / "run.phca"
    path.write_bytes(write(fleet() if clocks is None else clocks, **heading))
    return path


def counters(folder, **heading):
    """Write an alignment like one made without histories, and return its path.

    The reference clock, `left`, starts at 1000 ns. The clock `right one` is 5 s ahead of it.
    """
    clocks = [
        AlignedClock(name, 10**6, stretches=[stretch(first, range(100), 1, bound, time_ns=1000)])
        for name, first, bound in (("left", 1000, 0), ("right one", 1000 + 5 * S, 4000))
    ]
    return saved(folder, clocks, reference="left", is_realtime=False, **heading)


def stamp_at(first, after_ns, wrap=2**64):
    """Return the value of a counter that ticks every 4 ns, `after_ns` after it read `first`."""
    return (first + after_ns // 4) % wrap
