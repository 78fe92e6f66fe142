"""Alignments that tests write themselves, with lines that are easy to work out by hand."""

import io

from phcsyncd.history import alignment_file
from phcsyncd.history.alignment_file import (
    AlignedClock,
    AlignedStretch,
    AlignmentMetadata,
    EpochExtent,
)
from tests.support.histories import FIRST, T0, S

#: Where the counters of `b/nic`, `b/nic.phc` and `w/nic` stood at T0. The last wraps every 17 s.
B_FIRST, PHC_FIRST, W_FIRST, W_WRAP = 2**63 + 7, T0 + 37 * S, 1000, 2**32
#: How far b's system clock is ahead of a's.
B_AHEAD_NS = 3_000_123
ISLAND = "it only sent; log some messages to it"


def stretch(first, seconds, count_ns=4, bound_ns=5000, epoch=1, time_ns=T0):
    """A segment for each of some seconds, of a counter that was at `first` at `time_ns`."""
    span, count = S // count_ns, len(seconds)
    times_ns = [time_ns + s * S for s in seconds]
    ends_ns = [each_ns + S for each_ns in times_ns]
    columns = [span] * count, times_ns, ends_ns, [bound_ns] * count, [1] * count
    return AlignedStretch(epoch, first + seconds[0] * span, *columns)


def fleet():
    """100 s that were watched. `b/nic` has a gap, and only a part of `w/nic` is aligned."""
    whole = range(100)

    def nic(name, first, bits, *parts, bound_ns=5000):
        stretches = [stretch(first, part, bound_ns=bound_ns) for part in parts]
        extents = [EpochExtent(1, first, 25 * S, T0 + 10**6)]
        return AlignedClock(name, 250_000, bits, bits, stretches=stretches, extents=extents)

    def timely(name, first):
        stretches = [stretch(first, whole, count_ns=1, bound_ns=7000)]
        return AlignedClock(name, 10**6, 63, 63, counts_time=True, stretches=stretches)

    return [
        nic("a/nic", FIRST, 48, whole, bound_ns=600),
        timely("a/realtime", T0),
        nic("b/nic", B_FIRST, 64, range(10, 40), range(50, 90)),
        timely("b/nic.phc", PHC_FIRST),
        timely("b/realtime", T0 + B_AHEAD_NS),
        nic("w/nic", W_FIRST, 32, range(20, 60)),
        AlignedClock("c/tsc", 10**6, reason=ISLAND),
    ]


def write(clocks, reference="a/nic", is_realtime=True, is_assumed=False, aliases=None):
    out = io.BytesIO()
    alignment_file.write(
        out, AlignmentMetadata(reference, is_realtime, is_assumed, aliases or {}), clocks
    )
    return out.getvalue()


def saved(folder, clocks=None, **heading):
    path = folder / "run.phca"
    path.write_bytes(write(fleet() if clocks is None else clocks, **heading))
    return path


def counters(folder, **heading):
    """As from no histories: `left` began at 1000 ns, and `right one` was 5 s ahead."""
    clocks = [
        AlignedClock(name, 10**6, stretches=[stretch(first, range(100), 1, bound, time_ns=1000)])
        for name, first, bound in (("left", 1000, 0), ("right one", 1000 + 5 * S, 4000))
    ]
    return saved(folder, clocks, reference="left", is_realtime=False, **heading)


def stamp_at(first, after_ns, wrap=2**64):
    """Of a counter that ticks every 4 ns."""
    return (first + after_ns // 4) % wrap
