"""One clock of a history, with all its epochs laid out on one axis.

The axis counts nanoseconds at the counter's nominal rate, with its wraps undone. Nothing steers
or steps it. Epochs lie further apart on it than the longest silence, so no link spans two.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from phcsyncd.analysis.align.assumptions import LONGEST_SILENCE_NS
from phcsyncd.analysis.align.messages import Ints
from phcsyncd.analysis.align.pieces import Pieces
from phcsyncd.history.epochs import Epoch as StoredEpoch
from phcsyncd.history.epochs import Stretch, epochs_of
from phcsyncd.history.records import Description
from phcsyncd.history.stored_run import Complain, Run, ahead
from phcsyncd.model.segment import U64
from phcsyncd.status import Status

MOST_NS = 2**63 - 1
_NS_PER_MS = 10**6
_BETWEEN_EPOCHS_NS = 3 * LONGEST_SILENCE_NS
#: Segments that join are this far apart at most, by rounding.
_JOINT_NS = 3

_Count = TypeVar("_Count", int, Ints)


class Epoch(NamedTuple):
    number: int
    khz: int
    #: The position at which it starts, and where that is on the axis.
    first: int
    start_ns: int
    span: int

    def ns_of(self, counts: _Count) -> _Count:
        """Takes counts from its start."""
        whole_ms, rest = divmod(counts, self.khz)
        return self.start_ns + whole_ms * _NS_PER_MS + rest * _NS_PER_MS // self.khz

    def counts_of(self, ns: Ints) -> Ints:
        """The first count at or after a place on the axis."""
        whole_ms, rest_ns = np.divmod(ns - self.start_ns, _NS_PER_MS)
        counts: Ints = whole_ms * self.khz - (-rest_ns * self.khz // _NS_PER_MS)
        return counts

    @property
    def end_ns(self) -> int:
        return self.ns_of(self.span)


class Recorded(NamedTuple):
    #: The newest, with the narrowest wrap and the longest tick of any.
    about: Description
    #: Empty if it has no history.
    epochs: list[Epoch]
    #: From the axis to its host's CLOCK_REALTIME.
    realtime: Pieces

    @property
    def scale(self) -> float:
        """The usual length of the axis's nanosecond, by the system clock."""
        return float(np.median(self.realtime.slopes))

    @property
    def count_ns(self) -> float:
        return _NS_PER_MS / self.about.khz * self.scale


def as_given(counts_time: bool) -> Recorded:
    """For stamps that are nanoseconds already, and have no history. They are their own times."""
    zero, end_ns = np.zeros(1, np.int64), np.full(1, MOST_NS)
    itself = Pieces(zero, end_ns, zero, end_ns, zero, np.full(1, Status.SETTLED, np.uint8))
    about = Description(khz=_NS_PER_MS, is_phc=counts_time, tick_ns=1)
    return Recorded(about, [], itself)


def read_recorded(runs: Sequence[Run], span_ns: range, complain: Complain) -> Recorded | None:
    """None if it holds nothing of that span of CLOCK_REALTIME."""
    runs = [run for run in runs if not run.description.is_lost]
    epochs: list[Epoch] = []
    parts = []
    for number, stored in _numbered(epochs_of(runs)):
        first, khz = stored.first, stored.runs[0].description.khz
        rows = (row for s in stored.stretches for row in _rows(s, first.first, span_ns, complain))
        counts, spans, *times, statuses = np.fromiter(rows, np.dtype((np.int64, 6))).T
        if len(counts):
            start_ns = _BETWEEN_EPOCHS_NS + (epochs[-1].end_ns if epochs else 0)
            position, counts = (first.first + int(counts[0])) & U64, counts - counts[0]
            epochs.append(Epoch(number, khz, position, start_ns, int(counts[-1] + spans[-1])))
            ends_ns = epochs[-1].ns_of(counts), epochs[-1].ns_of(counts + spans)
            parts.append(_closed_up(Pieces._make([*ends_ns, *times, statuses.astype(np.uint8)])))
    if not epochs:
        return None
    about = runs[-1].description._replace(
        wrap_bits=min(run.description.wrap_bits for run in runs),
        tick_ns=max(r.description.tick_ns or -(-_NS_PER_MS // r.description.khz) for r in runs),
    )
    return Recorded(about, epochs, Pieces.joined(parts))


def _numbered(epochs: Sequence[StoredEpoch]) -> list[tuple[int, StoredEpoch]]:
    """By their own numbers, which a step back does not upset, unless a daemon began them anew."""
    by_number = {epoch.first.epoch: epoch for epoch in epochs}
    return sorted(by_number.items()) if len(by_number) == len(epochs) else [*enumerate(epochs, 1)]


def _rows(
    stretch: Stretch, origin: int, span_ns: range, complain: Complain
) -> Iterator[tuple[int, ...]]:
    ends_ns = stretch.first.time_ns, stretch.last.end_ns
    if max(ends_ns) < span_ns.start or min(ends_ns) >= span_ns.stop:
        return
    for s in stretch.segments(complain):
        if (end_ns := s.end_ns) >= span_ns.start and s.time_ns < span_ns.stop:
            yield ahead(origin, s.first), s.span, s.time_ns, end_ns, s.bound_ns, s.status


def _closed_up(pieces: Pieces) -> Pieces:
    """Else each joint would be a nanosecond that never came, or came twice."""
    pieces = pieces.take(pieces.end_ns > pieces.start_ns)
    gaps_ns = pieces.first_ns[1:] - pieces.last_ns[:-1]
    gaps_ns *= (pieces.start_ns[1:] == pieces.end_ns[:-1]) & (abs(gaps_ns) <= _JOINT_NS)
    pieces.last_ns[:-1] += gaps_ns
    pieces.bound_ns[:-1] += abs(gaps_ns)
    return pieces
