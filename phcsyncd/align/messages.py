"""Messages on free counters, cut up wherever a counter's run is broken.

The messages between clocks, gathered by direction, and the delays that are found for them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phcsyncd.align.assumptions import LONGEST_SILENCE_NS

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Stamps: TypeAlias = NDArray[np.uint64]
Rows: TypeAlias = NDArray[np.uint32]
Statuses: TypeAlias = NDArray[np.uint8]


class Flow(NamedTuple):
    """The messages from one name to another, in the order of their rows."""

    sender: str
    receiver: str
    rows: Rows
    sent: Stamps
    received: Stamps


class Messages(NamedTuple):
    flows: list[Flow]
    #: For every row: 0 if it is in a flow, or else BLANK or INVALID.
    statuses: Statuses


class Delays(NamedTuple):
    """An item for every row. With no delay, all three numbers are NO_TIME."""

    delay_ns: Ints
    least_ns: Ints
    most_ns: Ints
    #: Keys of columns.DELAY_WORDS.
    statuses: Statuses


#: Silences are sought among cells of about a second.
_CELL_BITS = 30


class Track(NamedTuple):
    """A counter, for as long as it stamps messages with no reset and no long silence."""

    clock: str
    #: A little before its first stamp.
    origin_ns: int


class Leg(NamedTuple):
    """Messages from one counter to another. Stamps are nanoseconds at the nominal rate."""

    sender: str
    receiver: str
    rows: Rows
    sent_ns: Ints
    received_ns: Ints
    #: How far off each one's two stamps may be, together.
    slack_ns: Ints

    def take(self, which: NDArray[Any]) -> "Leg":
        columns = self.rows, self.sent_ns, self.received_ns, self.slack_ns
        return Leg(self.sender, self.receiver, *(column[which] for column in columns))

    def where(self, is_kept: NDArray[np.bool_]) -> "Leg":
        return self if is_kept.all() else self.take(is_kept)

    def turned(self) -> "Leg":
        """The way that acknowledgements went."""
        return Leg(
            self.receiver, self.sender, self.rows, self.received_ns, self.sent_ns, self.slack_ns
        )

    def split(self, keys: Ints) -> Iterator[tuple[int, "Leg"]]:
        if len(keys) and keys.min() == keys.max():
            yield int(keys[0]), self
            return
        order = np.argsort(keys, kind="stable")
        distinct, starts = np.unique(keys[order], return_index=True)
        yield from zip(distinct.tolist(), map(self.take, np.split(order, starts[1:])), strict=False)


def joined(legs: Sequence[Leg]) -> Leg:
    if len(legs) == 1:
        return legs[0]
    columns = zip(*((g.rows, g.sent_ns, g.received_ns, g.slack_ns) for g in legs), strict=True)
    return Leg(legs[0].sender, legs[0].receiver, *map(np.concatenate, columns))


def spell_ends(stamps_ns: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Cut some stamps of one counter at long silences. Return the ends of the parts, and a bit."""
    cells = np.unique(np.concatenate([_cells(stamps) for stamps in stamps_ns]))
    is_silence = np.diff(cells) > LONGEST_SILENCE_NS >> _CELL_BITS
    firsts, lasts = cells[np.append(True, is_silence)], cells[np.append(is_silence, True)]
    return firsts << _CELL_BITS, lasts << _CELL_BITS | (2**_CELL_BITS - 1)


def stamps_by_clock(legs: Iterable[Leg]) -> dict[str, list[Ints]]:
    stamps_ns: dict[str, list[Ints]] = defaultdict(list)
    for leg in legs:
        stamps_ns[leg.sender].append(leg.sent_ns)
        stamps_ns[leg.receiver].append(leg.received_ns)
    return stamps_ns


def spells_of(stamps_ns: Ints, starts_ns: Ints) -> Ints:
    if len(starts_ns) == 1:
        return np.zeros(len(stamps_ns), np.int64)
    return np.searchsorted(starts_ns, stamps_ns, "right") - 1


def _cells(stamps_ns: Ints) -> Ints:
    cells = stamps_ns >> _CELL_BITS
    return np.unique(cells[np.diff(cells, prepend=-1) != 0])


class Tracks:
    """Cuts legs where either end passes from one track to another."""

    def __init__(self, legs: Sequence[Leg]) -> None:
        self._starts_ns = {clock: spell_ends(ns)[0] for clock, ns in stamps_by_clock(legs).items()}

    def parts(self, leg: Leg) -> Iterator[tuple[Track, Track, Leg]]:
        if not len(leg.rows):
            return
        ours, theirs = self._starts_ns[leg.sender], self._starts_ns[leg.receiver]
        keys = spells_of(leg.sent_ns, ours) * len(theirs) + spells_of(leg.received_ns, theirs)
        for key, part in leg.split(keys):
            i, j = divmod(key, len(theirs))
            yield Track(leg.sender, int(ours[i])), Track(leg.receiver, int(theirs[j])), part
