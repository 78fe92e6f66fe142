"""Which clock each name in the messages means, and what the histories hold of it.

One clock of a history, with all its epochs laid out on one axis.

The axis counts nanoseconds at the counter's nominal rate, with its wraps undone. Nothing steers
or steps it. Epochs lie further apart on it than the longest silence, so no link spans two.
"""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from phcsyncd.align.assumptions import LONGEST_SILENCE_NS
from phcsyncd.align.messages import Ints
from phcsyncd.align.pieces import Pieces
from phcsyncd.errors import Error, format_names
from phcsyncd.history.catalogue import History
from phcsyncd.history.epochs import StoredEpoch, StoredStretch, epochs_of
from phcsyncd.history.records import Description
from phcsyncd.history.resolver import device_named
from phcsyncd.history.runs import StoredRun, Warn, counts_ahead
from phcsyncd.locations import PHC_SUFFIX
from phcsyncd.model.segment import U64
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_MS

MOST_NS = 2**63 - 1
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
        return self.start_ns + whole_ms * NS_PER_MS + rest * NS_PER_MS // self.khz

    def counts_of(self, ns: Ints) -> Ints:
        """The first count at or after a place on the axis."""
        whole_ms, rest_ns = np.divmod(ns - self.start_ns, NS_PER_MS)
        counts: Ints = whole_ms * self.khz - (-rest_ns * self.khz // NS_PER_MS)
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
        return NS_PER_MS / self.about.khz * self.scale


def as_given(counts_time: bool) -> Recorded:
    """For stamps that are nanoseconds already, and have no history. They are their own times."""
    zero, end_ns = np.zeros(1, np.int64), np.full(1, MOST_NS)
    itself = Pieces(zero, end_ns, zero, end_ns, zero, np.full(1, Status.SETTLED, np.uint8))
    about = Description(khz=NS_PER_MS, is_phc=counts_time, tick_ns=1)
    return Recorded(about, [], itself)


def read_recorded(runs: Sequence[StoredRun], span_ns: range, warn: Warn) -> Recorded | None:
    """None if it holds nothing of that span of CLOCK_REALTIME."""
    runs = [run for run in runs if not run.description.is_lost]
    epochs: list[Epoch] = []
    parts = []
    for number, stored in _numbered(epochs_of(runs)):
        first, khz = stored.first, stored.runs[0].description.khz
        rows = (row for s in stored.stretches for row in _rows(s, first.first, span_ns, warn))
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
        tick_ns=max(r.description.tick_ns or -(-NS_PER_MS // r.description.khz) for r in runs),
    )
    return Recorded(about, epochs, Pieces.joined(parts))


def _numbered(epochs: Sequence[StoredEpoch]) -> list[tuple[int, StoredEpoch]]:
    """By their own numbers, which a step back does not upset, unless a daemon began them anew."""
    by_number = {epoch.first.epoch: epoch for epoch in epochs}
    return sorted(by_number.items()) if len(by_number) == len(epochs) else [*enumerate(epochs, 1)]


def _rows(
    stretch: StoredStretch, origin: int, span_ns: range, warn: Warn
) -> Iterator[tuple[int, ...]]:
    ends_ns = stretch.first.time_ns, stretch.last.end_ns
    if max(ends_ns) < span_ns.start or min(ends_ns) >= span_ns.stop:
        return
    for s in stretch.segments(warn):
        if (end_ns := s.end_ns) >= span_ns.start and s.time_ns < span_ns.stop:
            yield counts_ahead(origin, s.first), s.span, s.time_ns, end_ns, s.bound_ns, s.status


def _closed_up(pieces: Pieces) -> Pieces:
    """Else each joint would be a nanosecond that never came, or came twice."""
    pieces = pieces.take(pieces.end_ns > pieces.start_ns)
    gaps_ns = pieces.first_ns[1:] - pieces.last_ns[:-1]
    gaps_ns *= (pieces.start_ns[1:] == pieces.end_ns[:-1]) & (abs(gaps_ns) <= _JOINT_NS)
    pieces.last_ns[:-1] += gaps_ns
    pieces.bound_ns[:-1] += abs(gaps_ns)
    return pieces


class Kind(enum.StrEnum):
    """What the stamps are."""

    TICKS = "ticks"
    UNSTEERED = "unsteered"
    REALTIME = "realtime"


class Clocks:
    def __init__(self, kind: Kind, history: History | None, span_ns: range, warn: Warn) -> None:
        self.kind, self._history, self._span_ns, self._warn = kind, history, span_ns, warn
        #: Each host's clocks. Where a history names no host, no two can be taken for one host's.
        self._of_host: dict[str, list[str]] = {}
        self._meant: dict[str, list[str]] = defaultdict(list)
        for host, bare_names in history.clocks_by_host().items() if history else ():
            for bare in bare_names:
                name = f"{host}/{bare}" if host else bare
                self._of_host.setdefault(host or bare, []).append(name)
                for label in {name, bare, host} - {""}:
                    self._meant[label].append(name)
        self._hosts = {name: host for host, names in self._of_host.items() for name in names}
        self.recorded, self.onto = cache(self._recorded), cache(self._onto)

    def named(self, label: str) -> str:
        """The clock that a name in the messages means. With no history, it is its own."""
        if label in self._hosts:
            return label
        names = self._of_host.get(label) or self._meant.get(label) or [label]
        if self.kind is Kind.REALTIME and label in self._of_host:
            return next(iter(self._free_counters(label)), names[0])
        if len(names) > 1:
            raise Error(
                f"{label!r:.80} may be {format_names(names)}; in the messages, name the clock that "
                "took each stamp as HOST/CLOCK"
            )
        return names[0]

    def counts_time(self, label: str) -> bool:
        if self.kind is not Kind.TICKS:
            return True
        clock = self.recorded(self.named(label))
        return not clock or clock.about.is_phc

    def has_history(self, name: str) -> bool:
        return name in self._hosts

    def known(self) -> str:
        return format_names(sorted(self._hosts)) or "none"

    def host_of(self, name: str) -> str:
        return self._hosts.get(name, name)

    def of_host(self, host: str) -> list[str]:
        return self._of_host.get(host, [])

    def counter_for(self, name: str) -> str:
        """A PHC is steered, so its NIC's free counter stands in for it, or else its host's."""
        clock = self.recorded(name)
        if not (clock and clock.about.is_phc):
            return name
        free, own = self._free_counters(self.host_of(name)), name.removesuffix(PHC_SUFFIX)
        return own if own in free else next(iter(free), name)

    def _free_counters(self, host: str) -> list[str]:
        """NICs' first, as a time in the messages may have been converted from one."""
        held = {name: clock for name in self.of_host(host) if (clock := self.recorded(name))}
        free = [name for name, clock in held.items() if not clock.about.is_phc]
        return sorted(free, key=lambda name: held[name].about.source == "cpu")

    def _recorded(self, name: str) -> Recorded | None:
        if self._history and name in self._hosts:
            runs = device_named(self._history, name, self._warn).runs
            return read_recorded(runs, self._span_ns, self._warn)
        return None if self.kind is Kind.TICKS else as_given(self.kind is Kind.REALTIME)

    def _onto(self, name: str, other: str) -> Pieces:
        """From one clock of a host to another."""
        ours, theirs = self.recorded(name), self.recorded(other)
        assert ours and theirs
        return ours.realtime.onto(theirs.realtime)
