"""The messages between clocks, in the forms in which the stages of alignment pass them on.

Messages are held in columns, as NumPy arrays. A `RawFlow` has one direction's stamps as the table
gave them. A `CounterFlow` has the same messages once their stamps are nanoseconds on the axes of
two counters. Both keep each message's row number, so that results can be written beside the rows.

Nothing is known about a counter while it stamps no message, so its stamps are divided into
*sessions* at each long silence. Epochs lie further apart than that on a counter's axis, so a reset
also ends a session. Every later stage works on sessions, and never interpolates from one to the
next.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from phcsyncd.units import NS_PER_S

#: How far a stamp may lie from the moment that it marks, in addition to its counter's tick.
STAMP_NOISE_NS = 50
#: No offset is interpolated across a longer silence than this. In the middle of such a silence,
#: drift alone would take the bound past 0.7 ms.
LONGEST_SILENCE_NS = 120 * NS_PER_S
#: Silences are found among cells of 2**30 ns, or about a second, so that the stamps need no
#: sorting.
_CELL_BITS = 30

#: The types of the columns. `Stamps` are as the table gave them, and `Rows` are row numbers.
Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Stamps: TypeAlias = NDArray[np.uint64]
Rows: TypeAlias = NDArray[np.uint32]
Statuses: TypeAlias = NDArray[np.uint8]

_T = TypeVar("_T")


class Progress(Protocol):
    """A function that returns the items of a long stage, and may show progress through them.

    The command passes `cli.progress.stage`.
    """

    def __call__(self, items: Sequence[_T], label: str, /) -> Iterable[_T]: ...


class RawFlow(NamedTuple):
    """The messages from one name in the table to another, in row order and with raw stamps."""

    sender: str
    receiver: str
    rows: Rows
    sent: Stamps
    received: Stamps


class Messages(NamedTuple):
    """All the rows of the input tables, grouped by direction."""

    flows: list[RawFlow]
    #: The status of every row. It starts as 0 for a row that is in a flow, and as BLANK or INVALID
    #: for any other. Each later stage overwrites it in place with what that stage found.
    statuses: Statuses


class DelayColumns(NamedTuple):
    """The delay of every row, and the interval that contains the true delay.

    All three numbers are NO_TIME for a row that has no delay.
    """

    delay_ns: Ints
    least_ns: Ints
    most_ns: Ints
    #: Keys of columns.DELAY_WORDS.
    statuses: Statuses


class CounterSession(NamedTuple):
    """A period in which a counter stamped messages with no reset and no long silence."""

    clock: str
    #: A point on the counter's axis, up to about a second before the session's first stamp. Times
    #: are made relative to it before they become floats.
    origin_ns: int


class CounterFlow(NamedTuple):
    """Messages from one counter to another, with stamps in nanoseconds on those counters' axes."""

    sender: str
    receiver: str
    rows: Rows
    sent_ns: Ints
    received_ns: Ints
    #: For each message, the bound on the combined error of its two stamps: noise, ticks, and the
    #: bounds of any maps through which the stamps were converted.
    slack_ns: Ints
    #: For each message, whether either stamp has two readings, as an mlx4's may. Such a stamp is
    #: put midway between them, and the slack covers both. It is too rough to estimate an offset.
    is_rough: NDArray[np.bool_]

    def take(self, which: NDArray[Any]) -> "CounterFlow":
        """Return the messages that an array of indices or a mask selects."""
        columns = self.rows, self.sent_ns, self.received_ns, self.slack_ns, self.is_rough
        return CounterFlow(self.sender, self.receiver, *(column[which] for column in columns))

    def where(self, is_kept: NDArray[np.bool_]) -> "CounterFlow":
        """Return the messages that a mask selects, with no copy if it selects them all."""
        return self if is_kept.all() else self.take(is_kept)

    def reversed(self) -> "CounterFlow":
        """Return the flow with its ends swapped, which is the way that acknowledgements went."""
        return self._replace(
            sender=self.receiver,
            receiver=self.sender,
            sent_ns=self.received_ns,
            received_ns=self.sent_ns,
        )

    def split(self, keys: Ints) -> Iterator[tuple[int, "CounterFlow"]]:
        """Group the messages by a key for each, and yield every distinct key with its messages."""
        if len(keys) and keys.min() == keys.max():
            yield int(keys[0]), self
            return
        order = np.argsort(keys, kind="stable")
        distinct, starts = np.unique(keys[order], return_index=True)
        yield from zip(distinct.tolist(), map(self.take, np.split(order, starts[1:])), strict=False)


def concatenated(flows: Sequence[CounterFlow]) -> CounterFlow:
    """Return several flows between the same two counters as one flow."""
    if len(flows) == 1:
        return flows[0]
    columns = zip(*(flow[2:] for flow in flows), strict=True)
    return CounterFlow(flows[0].sender, flows[0].receiver, *map(np.concatenate, columns))


def session_ends(stamps_ns: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Divide one counter's stamps into sessions, and return each session's start and its end.

    The ends are rounded outwards to whole cells.
    """
    cells = np.unique(np.concatenate([_cells(stamps) for stamps in stamps_ns]))
    is_silence = np.diff(cells) > LONGEST_SILENCE_NS >> _CELL_BITS
    firsts, lasts = cells[np.append(True, is_silence)], cells[np.append(is_silence, True)]
    return firsts << _CELL_BITS, lasts << _CELL_BITS | (2**_CELL_BITS - 1)


def stamps_by_clock(flows: Iterable[CounterFlow]) -> dict[str, list[Ints]]:
    """Return the columns of stamps that each counter took, whether as sender or as receiver."""
    stamps_ns: dict[str, list[Ints]] = defaultdict(list)
    for flow in flows:
        stamps_ns[flow.sender].append(flow.sent_ns)
        stamps_ns[flow.receiver].append(flow.received_ns)
    return stamps_ns


def session_numbers(stamps_ns: Ints, starts_ns: Ints) -> Ints:
    """Return the index of the session that each stamp is in, given the sessions' starts."""
    if len(starts_ns) == 1:
        return np.zeros(len(stamps_ns), np.int64)
    return np.searchsorted(starts_ns, stamps_ns, "right") - 1


def _cells(stamps_ns: Ints) -> Ints:
    """Return the distinct cells that contain a stamp. Repeats are dropped before the sort."""
    cells = stamps_ns >> _CELL_BITS
    return np.unique(cells[np.diff(cells, prepend=-1) != 0])


class CounterSessions:
    """The sessions of every counter in some flows."""

    def __init__(self, flows: Sequence[CounterFlow]) -> None:
        self._starts_ns = {
            clock: session_ends(ns)[0] for clock, ns in stamps_by_clock(flows).items()
        }

    def split(
        self, flow: CounterFlow
    ) -> Iterator[tuple[CounterSession, CounterSession, CounterFlow]]:
        """Split a flow, and yield the sender's session, the receiver's and their messages."""
        if not len(flow.rows):
            return
        sender_starts, receiver_starts = (
            self._starts_ns[flow.sender],
            self._starts_ns[flow.receiver],
        )
        keys = session_numbers(flow.sent_ns, sender_starts) * len(receiver_starts)
        keys += session_numbers(flow.received_ns, receiver_starts)
        for key, part in flow.split(keys):
            i, j = divmod(key, len(receiver_starts))
            yield (
                CounterSession(flow.sender, int(sender_starts[i])),
                CounterSession(flow.receiver, int(receiver_starts[j])),
                part,
            )
