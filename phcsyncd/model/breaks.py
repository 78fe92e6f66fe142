"""Tells what a counter did across a break, by how far it moved.

Nothing shows when in a gap a counter jumped. So each epoch's line reaches over the whole gap, and a
value that both lines hold is ambiguous. But a virtual machine that is restored finds that RAW has
leapt while the counter stood still. Lines that reached over such a gap would only hold values that
the counter showed at other, known times, so there neither reaches.
"""

from collections.abc import Sequence

from phcsyncd.model.burst import Counter, Reading, Settings
from phcsyncd.model.track import median_reading

#: A counter that moved by under one part in this many of a gap stood still. For a jump back to
#: look the same, it would have to match the gap's length as closely.
STILL_DIVISOR = 32


def counted_ns(counter: Counter, since_stamp: int, readings: Sequence[Reading]) -> int:
    """It is negative if the counter has gone back."""
    mask, value = counter.wrap_mask, median_reading(readings).value
    counts = ((value - since_stamp + mask // 2) & mask) - mask // 2
    return counts * 10**6 // counter.khz


def stood_still(moved_ns: int, gap_ns: int, settings: Settings) -> bool:
    if moved_ns < 0:
        return False
    # Past a holdover the lines would not cover the gap anyway, so less evidence will do.
    if gap_ns > settings.holdover_ns and moved_ns <= settings.live_ns:
        return True
    return max(moved_ns, settings.interval_ns) * STILL_DIVISOR <= gap_ns
