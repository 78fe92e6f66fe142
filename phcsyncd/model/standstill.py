"""Records a value to which a counter jumped, and at which it then stood still.

A counter that simply stops does so at a value that has not settled, which is cut out of the
segments. But a virtual clock jumps first when its NIC is reset, to a value that has settled already
or that will come later. The stamps of the standstill must not be given that other time.

So the value gets two epochs of one count each, at the two ends of the break, with a bound that
spans the break. Any other occurrence lies outside the break. A search from inside it therefore
meets one of these first, and a search with no window finds the value ambiguous.
"""

from collections.abc import Sequence

from phcsyncd.model.burst import Counter, Settings
from phcsyncd.model.chain import EdgeTags, Vertex
from phcsyncd.model.merge import MAX_BOUND_NS, segment_from
from phcsyncd.model.sample import Sample
from phcsyncd.model.segment import RATE_BITS, Segment
from phcsyncd.status import Status


def is_off_the_line(moved_ns: int, gap_ns: int, settings: Settings) -> bool:
    """Return whether a counter that has moved by `moved_ns` in `gap_ns` of RAW must have jumped."""
    return not 0 <= moved_ns <= gap_ns + settings.interval_ns // 2


def segments_for(
    value: int, samples: Sequence[Sample], last_epoch: int, counter: Counter, settings: Settings
) -> list[Segment]:
    """Return the two segments for a value that the counter showed in the break of `samples`.

    Their epochs are numbered after `last_epoch`.
    """
    ends = min(samples, key=_realtime_ns), max(samples, key=_realtime_ns)
    # Next to a step, the system clock may have shown times a little beyond those of the samples.
    bound_ns = _realtime_ns(ends[1]) - _realtime_ns(ends[0]) + settings.live_ns
    if any(sample.has_hidden_step for sample in samples):
        bound_ns = MAX_BOUND_NS
    rate = (10**6 << RATE_BITS) // counter.khz
    segments = []
    for epoch, end in enumerate(ends, last_epoch + 1):
        start = Vertex(value & counter.wrap_mask, _realtime_ns(end) - end.step_ns, 0.0, end.raw_ns)
        tags = EdgeTags.of(end, Status.HOLDOVER)
        segments.append(segment_from(start, rate, bound_ns, 1, epoch, tags, 0.0))
    return segments


def _realtime_ns(sample: Sample) -> int:
    return sample.raw_ns + round(sample.system.offset_ns) + sample.step_ns
