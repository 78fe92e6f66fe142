"""Piecewise linear maps from one clock's nanoseconds to another's, with error bounds.

A history maps a counter to its host's system clock, and the solver maps a counter to the
reference's counter. Both are a `ClockMap`, and every other conversion that alignment needs is made
by inverting and composing them. Each operation carries the bounds along, and adds its own rounding.

A map may have gaps. A step of the system clock also needs care. Within a *stepped* segment it is
not known on which side of the step a stamp lies, and after a step back some times occur twice. Such
times have no inverse, and are left out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phcsyncd.align.messages import LONGEST_SILENCE_NS, Floats, Ints, Statuses
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: The error that one operation adds, by rounding both ends of a segment to whole nanoseconds.
_ROUNDING_NS = 2
#: The histories of two clocks of one host date the same step of its system clock at most this far
#: apart.
_SAME_STEP_NS = 5 * NS_PER_S
#: Stands for infinity in a column of integers.
_INFINITE_NS = 2**63 - 1


class MappedTimes(NamedTuple):
    """The result of applying a map to some times."""

    value_ns: Ints
    bound_ns: Ints
    #: Whether the map covers each time. Where it does not, the value and the bound are meaningless.
    is_known: NDArray[np.bool_]


class ClockMap(NamedTuple):
    """A map made of straight segments, held as columns with an item for each segment.

    A segment maps the inputs [start_ns, end_ns) to the values [first_ns, last_ns), to within
    bound_ns. The segments are in order of input, and their inputs do not overlap. Their values may.
    """

    start_ns: Ints
    end_ns: Ints
    first_ns: Ints
    last_ns: Ints
    bound_ns: Ints
    statuses: Statuses

    @classmethod
    def concatenated(cls, parts: Sequence["ClockMap"]) -> "ClockMap":
        """Return one map with the segments of several, whose inputs must not overlap."""
        whole = cls(*map(np.concatenate, zip(EMPTY_MAP, *parts, strict=True)))
        return whole.take(np.argsort(whole.start_ns, kind="stable"))

    @property
    def is_empty(self) -> bool:
        return not len(self.start_ns)

    @property
    def slopes(self) -> Floats:
        return (self.last_ns - self.first_ns) / (self.end_ns - self.start_ns)

    def take(self, which: NDArray[Any] | slice) -> "ClockMap":
        """Return the segments that indices, a mask or a slice select."""
        return ClockMap(
            self.start_ns[which],
            self.end_ns[which],
            self.first_ns[which],
            self.last_ns[which],
            self.bound_ns[which],
            self.statuses[which],
        )

    def split(self, longest_ns: int) -> "ClockMap":
        """Return the same map with no segment longer than `longest_ns`.

        A day of history that has been thinned has very long segments.
        """
        counts = np.maximum(-((self.start_ns - self.end_ns) // longest_ns), 1)
        if (counts == 1).all():
            return self
        whole = self.take(np.repeat(np.arange(len(counts)), counts))
        numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        starts_ns = whole.start_ns + numbers * longest_ns
        ends_ns = starts_ns + np.minimum(whole.end_ns - starts_ns, longest_ns)
        values_ns = _values_at(whole, starts_ns), _values_at(whole, ends_ns)
        return ClockMap(
            starts_ns, ends_ns, *values_ns, whole.bound_ns + _ROUNDING_NS, whole.statuses
        )

    def at(self, ns: Ints) -> MappedTimes:
        """Return the map's value and its bound at each of the inputs."""
        if self.is_empty:
            return MappedTimes(np.zeros_like(ns), np.zeros_like(ns), np.zeros(len(ns), bool))
        segments = self.take(np.maximum(np.searchsorted(self.start_ns, ns, "right") - 1, 0))
        is_known = (segments.start_ns <= ns) & (ns < segments.end_ns)
        return MappedTimes(
            _values_at(segments, np.where(is_known, ns, segments.start_ns)),
            segments.bound_ns,
            is_known,
        )

    def then(self, other: "ClockMap") -> "ClockMap":
        """Return the composition that applies this map first, and `other` to the result.

        There is a segment for each overlap of a segment's values here with a segment's inputs in
        `other`.
        """
        inner = self.take(self.last_ns > self.first_ns)
        lowest = np.searchsorted(other.end_ns, inner.first_ns, "right")
        counts = np.searchsorted(other.start_ns, inner.last_ns) - lowest
        indices = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts - lowest, counts)
        inner, outer = inner.take(np.repeat(np.arange(len(counts)), counts)), other.take(indices)

        # A value within its own bound of a stepped segment may truly lie in that segment. It must
        # not get a time from the neighbouring segment, so it is left out.
        since_ns, until_ns = (edge_ns[indices] for edge_ns in _steps_around(other))
        low_ns = np.maximum.reduce([inner.first_ns, outer.start_ns, since_ns + inner.bound_ns])
        high_ns = np.minimum.reduce([inner.last_ns, outer.end_ns, until_ns - inner.bound_ns])
        is_kept = low_ns < high_ns
        inner, outer = _swapped(inner.take(is_kept)), outer.take(is_kept)
        low_ns, high_ns = low_ns[is_kept], high_ns[is_kept]

        composed = ClockMap(
            _values_at(inner, low_ns),
            _values_at(inner, high_ns),
            _values_at(outer, low_ns),
            _values_at(outer, high_ns),
            _scaled_bounds(inner.bound_ns, outer) + outer.bound_ns + _ROUNDING_NS,
            np.maximum(inner.statuses, outer.statuses),
        )
        return composed.take(composed.end_ns > composed.start_ns)

    def without_steps(self) -> "ClockMap":
        """Return the segments in which the system clock ran forwards and was not stepped."""
        return self.take((self.statuses != Status.STEPPED) & (self.last_ns > self.first_ns))

    def inverse(self) -> "ClockMap":
        """Return the inverse map, without the values that may occur twice, as after a step back."""
        unstepped = _swapped(self.without_steps())
        unsure_starts_ns, unsure_ends_ns = _times_during_steps(self)
        edges_ns = np.concatenate(
            [unstepped.start_ns, unsure_starts_ns, unstepped.end_ns, unsure_ends_ns]
        )
        order = np.argsort(edges_ns, kind="stable")
        # Sweep through the edges in order, counting the ranges that are open and summing their
        # numbers. Where just one is open, that sum is its number. A stepped range has the number
        # -1, so it can hide a segment but is never chosen.
        numbers = np.append(np.arange(len(unstepped.start_ns)), np.full(len(unsure_starts_ns), -1))
        open_counts = np.cumsum(np.repeat([1, -1], len(numbers))[order])[:-1]
        owners = np.cumsum(np.append(numbers, -numbers)[order])[:-1]
        starts_ns, ends_ns = edges_ns[order][:-1], edges_ns[order][1:]
        is_sole = (open_counts == 1) & (owners >= 0) & (starts_ns < ends_ns)
        segments = unstepped.take(owners[is_sole])
        starts_ns, ends_ns = starts_ns[is_sole], ends_ns[is_sole]
        bound_ns = _scaled_bounds(segments.bound_ns, segments) + _ROUNDING_NS
        values_ns = _values_at(segments, starts_ns), _values_at(segments, ends_ns)
        return ClockMap(starts_ns, ends_ns, *values_ns, bound_ns, segments.statuses)

    def onto(self, other: "ClockMap") -> "ClockMap":
        """Return the map from this map's counter to the counter of `other`, on the same host.

        Both maps must lead to that host's system clock. If both recorded the same steps back, they
        are matched part by part, so that a time that occurred twice is resolved by its side of the
        step.
        """
        own_parts, own_steps_ns = _split_at_backward_steps(self)
        other_parts, other_steps_ns = _split_at_backward_steps(other)
        if (
            len(own_parts) != len(other_parts)
            or (abs(own_steps_ns - other_steps_ns) > _SAME_STEP_NS).any()
        ):
            own_parts, other_parts = [self], [other]
        pairs = zip(own_parts, other_parts, strict=True)
        return ClockMap.concatenated([a.without_steps().then(b.inverse()) for a, b in pairs])


_NONE = np.empty(0, np.int64)
EMPTY_MAP = ClockMap(_NONE, _NONE, _NONE, _NONE, _NONE, np.empty(0, np.uint8))


def _values_at(segments: ClockMap, ns: Ints) -> Ints:
    """Return the value at each input, on the line of the segment with the same index.

    Only the departure from a slope of 1 passes through a float, so large values stay exact.
    """
    since_ns = ns - segments.start_ns
    return segments.first_ns + since_ns + np.rint(since_ns * (segments.slopes - 1)).astype(np.int64)


def _swapped(segments: ClockMap) -> ClockMap:
    """Return the segments with their inputs and values swapped. The bounds are not rescaled."""
    return ClockMap(
        segments.first_ns,
        segments.last_ns,
        segments.start_ns,
        segments.end_ns,
        segments.bound_ns,
        segments.statuses,
    )


def _scaled_bounds(bound_ns: Ints, segments: ClockMap) -> Ints:
    """Return bounds on some segments' inputs as bounds on their values, never made smaller."""
    return np.ceil(np.maximum(segments.slopes, 1) * bound_ns).astype(np.int64)


def _steps_around(clock_map: ClockMap) -> tuple[Ints, Ints]:
    """Return, for each segment, where the previous stepped segment ends and the next one starts.

    The result is infinite where there is no such segment, and for a stepped segment itself.
    """
    is_stepped = clock_map.statuses == Status.STEPPED
    ends_ns = np.where(is_stepped, clock_map.end_ns, -_INFINITE_NS)
    starts_ns = np.where(is_stepped, clock_map.start_ns, _INFINITE_NS)
    since_ns = np.where(is_stepped, -_INFINITE_NS, np.maximum.accumulate(ends_ns))
    until_ns = np.where(is_stepped, _INFINITE_NS, np.minimum.accumulate(starts_ns[::-1])[::-1])
    return since_ns, until_ns


def _times_during_steps(clock_map: ClockMap) -> tuple[Ints, Ints]:
    """Return the starts and ends of the times that the system clock may have shown around steps.

    During a stepped segment, the clock followed the line of either the segment before or the one
    after. So each stepped segment gives a range on both lines, unless a neighbour is a long silence
    away.
    """
    unstepped = clock_map.without_steps()
    stepped = clock_map.take(clock_map.statuses == Status.STEPPED)
    if unstepped.is_empty:
        return _NONE, _NONE
    after = np.searchsorted(unstepped.start_ns, stepped.start_ns)
    neighbours = unstepped.take(
        np.clip(np.append(after - 1, after), 0, len(unstepped.start_ns) - 1)
    )
    starts_ns, ends_ns = np.tile(stepped.start_ns, 2), np.tile(stepped.end_ns, 2)
    apart_ns = np.maximum(neighbours.start_ns - starts_ns, starts_ns - neighbours.end_ns)
    is_near = apart_ns < LONGEST_SILENCE_NS
    return (
        (_values_at(neighbours, starts_ns) - neighbours.bound_ns)[is_near],
        (_values_at(neighbours, ends_ns) + neighbours.bound_ns)[is_near],
    )


def _split_at_backward_steps(clock_map: ClockMap) -> tuple[list[ClockMap], Ints]:
    """Split a map at the system clock's backward steps. Return the parts, and the steps' times."""
    is_stepped = clock_map.statuses[:-1] == Status.STEPPED
    is_backward = clock_map.first_ns[1:] < clock_map.last_ns[:-1]
    cuts = np.flatnonzero(is_stepped & is_backward) + 1
    ends = zip([0, *cuts], [*cuts, None], strict=True)
    return [clock_map.take(slice(*each)) for each in ends], clock_map.first_ns[cuts]
