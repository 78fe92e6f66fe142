"""Maps from one clock's nanoseconds to another's, in straight pieces that each have a bound."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phcsyncd.align.assumptions import LONGEST_SILENCE_NS
from phcsyncd.align.messages import Floats, Ints, Statuses
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: Each map rounds its ends to whole nanoseconds.
_ROUNDING_NS = 2
#: Two clocks of a host place one step of its system clock at most this far apart.
_SAME_STEP_NS = 5 * NS_PER_S
_FAR_NS = 2**63 - 1


class Mapped(NamedTuple):
    value_ns: Ints
    bound_ns: Ints
    #: Where this is false, the others mean nothing.
    is_known: NDArray[np.bool_]


class Pieces(NamedTuple):
    """Each takes [start, end) to [first, last). They are in order, and do not overlap."""

    start_ns: Ints
    end_ns: Ints
    first_ns: Ints
    last_ns: Ints
    bound_ns: Ints
    statuses: Statuses

    @classmethod
    def joined(cls, parts: Sequence["Pieces"]) -> "Pieces":
        whole = cls(*map(np.concatenate, zip(NO_PIECES, *parts, strict=True)))
        return whole.take(np.argsort(whole.start_ns, kind="stable"))

    @property
    def is_empty(self) -> bool:
        return not len(self.start_ns)

    @property
    def slopes(self) -> Floats:
        return (self.last_ns - self.first_ns) / (self.end_ns - self.start_ns)

    def take(self, which: NDArray[Any] | slice) -> "Pieces":
        return Pieces(
            self.start_ns[which],
            self.end_ns[which],
            self.first_ns[which],
            self.last_ns[which],
            self.bound_ns[which],
            self.statuses[which],
        )

    def split(self, longest_ns: int) -> "Pieces":
        """Return the same map with no piece longer than this. A thinned day has long ones."""
        counts = np.maximum(-((self.start_ns - self.end_ns) // longest_ns), 1)
        if (counts == 1).all():
            return self
        whole = self.take(np.repeat(np.arange(len(counts)), counts))
        numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        starts_ns = whole.start_ns + numbers * longest_ns
        ends_ns = starts_ns + np.minimum(whole.end_ns - starts_ns, longest_ns)
        values_ns = _along(whole, starts_ns), _along(whole, ends_ns)
        return Pieces(starts_ns, ends_ns, *values_ns, whole.bound_ns + _ROUNDING_NS, whole.statuses)

    def at(self, ns: Ints) -> Mapped:
        if self.is_empty:
            return Mapped(np.zeros_like(ns), np.zeros_like(ns), np.zeros(len(ns), bool))
        its = self.take(np.maximum(np.searchsorted(self.start_ns, ns, "right") - 1, 0))
        is_known = (its.start_ns <= ns) & (ns < its.end_ns)
        return Mapped(_along(its, np.where(is_known, ns, its.start_ns)), its.bound_ns, is_known)

    def then(self, other: "Pieces") -> "Pieces":
        """This map, and then the other."""
        ours = self.take(self.last_ns > self.first_ns)
        lowest = np.searchsorted(other.end_ns, ours.first_ns, "right")
        counts = np.searchsorted(other.start_ns, ours.last_ns) - lowest
        indices = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts - lowest, counts)
        ours, theirs = ours.take(np.repeat(np.arange(len(counts)), counts)), other.take(indices)

        # What may truly lie within a step must not get a time from beside it.
        since_ns, until_ns = (edge_ns[indices] for edge_ns in _steps_around(other))
        low_ns = np.maximum.reduce([ours.first_ns, theirs.start_ns, since_ns + ours.bound_ns])
        high_ns = np.minimum.reduce([ours.last_ns, theirs.end_ns, until_ns - ours.bound_ns])
        is_left = low_ns < high_ns
        ours, theirs = _mirrored(ours.take(is_left)), theirs.take(is_left)
        low_ns, high_ns = low_ns[is_left], high_ns[is_left]

        both = Pieces(
            _along(ours, low_ns),
            _along(ours, high_ns),
            _along(theirs, low_ns),
            _along(theirs, high_ns),
            _stretched(ours.bound_ns, theirs) + theirs.bound_ns + _ROUNDING_NS,
            np.maximum(ours.statuses, theirs.statuses),
        )
        return both.take(both.end_ns > both.start_ns)

    def steady(self) -> "Pieces":
        """Those in which the system clock was not stepped."""
        return self.take((self.statuses != Status.STEPPED) & (self.last_ns > self.first_ns))

    def inverse(self) -> "Pieces":
        """It leaves out each value that the map may come to twice, as after a step back."""
        steady = _mirrored(self.steady())
        shadow_starts_ns, shadow_ends_ns = _shadows(self)
        edges_ns = np.concatenate(
            [steady.start_ns, shadow_starts_ns, steady.end_ns, shadow_ends_ns]
        )
        order = np.argsort(edges_ns, kind="stable")
        # Sweep along. Where just one piece is open, the sum of the open ones' numbers is its own.
        numbers = np.append(np.arange(len(steady.start_ns)), np.full(len(shadow_starts_ns), -1))
        open_counts = np.cumsum(np.repeat([1, -1], len(numbers))[order])[:-1]
        owners = np.cumsum(np.append(numbers, -numbers)[order])[:-1]
        starts_ns, ends_ns = edges_ns[order][:-1], edges_ns[order][1:]
        is_sole = (open_counts == 1) & (owners >= 0) & (starts_ns < ends_ns)
        its, starts_ns, ends_ns = steady.take(owners[is_sole]), starts_ns[is_sole], ends_ns[is_sole]
        bound_ns = _stretched(its.bound_ns, its) + _ROUNDING_NS
        values_ns = _along(its, starts_ns), _along(its, ends_ns)
        return Pieces(starts_ns, ends_ns, *values_ns, bound_ns, its.statuses)

    def onto(self, other: "Pieces") -> "Pieces":
        """From our counter to another of its host. Both maps are to that host's system clock.

        A time that came twice is matched by its side of the step, if both saw the same steps.
        """
        (ours, our_steps_ns), (theirs, their_steps_ns) = _eras(self), _eras(other)
        if len(ours) != len(theirs) or (abs(our_steps_ns - their_steps_ns) > _SAME_STEP_NS).any():
            ours, theirs = [self], [other]
        pairs = zip(ours, theirs, strict=True)
        return Pieces.joined([a.steady().then(b.inverse()) for a, b in pairs])


_NONE = np.empty(0, np.int64)
NO_PIECES = Pieces(_NONE, _NONE, _NONE, _NONE, _NONE, np.empty(0, np.uint8))


def _along(pieces: Pieces, ns: Ints) -> Ints:
    """Takes a piece for each value. Only the part beyond a slope of 1 passes through a float."""
    since_ns = ns - pieces.start_ns
    return pieces.first_ns + since_ns + np.rint(since_ns * (pieces.slopes - 1)).astype(np.int64)


def _mirrored(p: Pieces) -> Pieces:
    return Pieces(p.first_ns, p.last_ns, p.start_ns, p.end_ns, p.bound_ns, p.statuses)


def _stretched(bound_ns: Ints, by: Pieces) -> Ints:
    return np.ceil(np.maximum(by.slopes, 1) * bound_ns).astype(np.int64)


def _steps_around(pieces: Pieces) -> tuple[Ints, Ints]:
    """For a steady piece, where the last stepped one ends and where the next starts."""
    is_stepped = pieces.statuses == Status.STEPPED
    since_ns = np.maximum.accumulate(np.where(is_stepped, pieces.end_ns, -_FAR_NS))
    until_ns = np.minimum.accumulate(np.where(is_stepped, pieces.start_ns, _FAR_NS)[::-1])[::-1]
    return np.where(is_stepped, -_FAR_NS, since_ns), np.where(is_stepped, _FAR_NS, until_ns)


def _shadows(pieces: Pieces) -> tuple[Ints, Ints]:
    """What the system clock may have shown in each stepped piece: either neighbour's line."""
    steady, stepped = pieces.steady(), pieces.take(pieces.statuses == Status.STEPPED)
    if steady.is_empty:
        return _NONE, _NONE
    after = np.searchsorted(steady.start_ns, stepped.start_ns)
    beside = steady.take(np.clip(np.append(after - 1, after), 0, len(steady.start_ns) - 1))
    starts_ns, ends_ns = np.tile(stepped.start_ns, 2), np.tile(stepped.end_ns, 2)
    apart_ns = np.maximum(beside.start_ns - starts_ns, starts_ns - beside.end_ns)
    is_near = apart_ns < LONGEST_SILENCE_NS
    return (
        (_along(beside, starts_ns) - beside.bound_ns)[is_near],
        (_along(beside, ends_ns) + beside.bound_ns)[is_near],
    )


def _eras(pieces: Pieces) -> tuple[list[Pieces], Ints]:
    """The parts between the system clock's steps back, and when those were."""
    is_back = (pieces.statuses[:-1] == Status.STEPPED) & (pieces.first_ns[1:] < pieces.last_ns[:-1])
    cuts = np.flatnonzero(is_back) + 1
    ends = zip([0, *cuts], [*cuts, None], strict=True)
    return [pieces.take(slice(*each)) for each in ends], pieces.first_ns[cuts]
