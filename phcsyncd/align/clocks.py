"""The clocks that the messages name, and what the histories hold about each of them.

The solver needs every clock as one scale that nothing steers, steps or wraps. That is the clock's
*axis*: nanoseconds at the counter's nominal rate, with its wraps undone and its epochs laid out one
after another. The epochs are put further apart than the longest silence, so no link spans two.

`read_recorded_clock` builds that axis from a history, with the map from the axis to the host's
system clock. `FleetClocks` finds the clock that each name in the table means, reads each history
once, and chooses the free counter that stands in for a steered clock.
"""

import enum
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from phcsyncd.align.clock_map import ClockMap
from phcsyncd.align.messages import LONGEST_SILENCE_NS, Ints
from phcsyncd.errors import Error, format_names
from phcsyncd.history.catalogue import History
from phcsyncd.history.epochs import StoredEpoch, StoredStretch, epochs_of
from phcsyncd.history.handovers import Handover
from phcsyncd.history.names import ClockNames, host_part
from phcsyncd.history.records import Description
from phcsyncd.history.resolver import device_named, runs_identified
from phcsyncd.history.runs import StoredRun, Warn, counts_ahead
from phcsyncd.locations import PHC_SUFFIX
from phcsyncd.model.segment import U64
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_MS

#: The end of every axis, whose values are signed 64-bit integers. The end itself is excluded.
AXIS_END_NS = 2**63 - 1
#: The space that is left on an axis before each epoch.
_BETWEEN_EPOCHS_NS = 3 * LONGEST_SILENCE_NS
#: Rounding leaves the times of two adjoining segments at most this far apart.
_ROUNDING_GAP_NS = 3

_Count = TypeVar("_Count", int, Ints)


class AxisEpoch(NamedTuple):
    """One epoch of a counter, and where it lies on the clock's axis."""

    number: int
    khz: int
    #: The counter's position at the start of the epoch, and the same point on the axis.
    first: int
    start_ns: int
    #: The epoch's length, in counts.
    span: int

    def ns_of(self, counts: _Count) -> _Count:
        """Return the point on the axis that is `counts` after the epoch's start.

        Whole milliseconds are converted separately, so that 64-bit products do not overflow.
        """
        whole_ms, rest = divmod(counts, self.khz)
        return self.start_ns + whole_ms * NS_PER_MS + rest * NS_PER_MS // self.khz

    def counts_of(self, ns: Ints) -> Ints:
        """Return the first count from the epoch's start that is at or after each point given."""
        whole_ms, rest_ns = np.divmod(ns - self.start_ns, NS_PER_MS)
        counts: Ints = whole_ms * self.khz - (-rest_ns * self.khz // NS_PER_MS)
        return counts

    @property
    def end_ns(self) -> int:
        return self.ns_of(self.span)


class RecordedClock(NamedTuple):
    """A clock's axis, and the map from that axis to its host's system clock."""

    #: The clock's newest description, but with the narrowest wrap and the longest tick of any run.
    description: Description
    #: Empty if the clock has no history.
    epochs: list[AxisEpoch]
    #: The map from the axis to the host's CLOCK_REALTIME.
    realtime: ClockMap

    @property
    def scale(self) -> float:
        """The median length of one nanosecond of the axis, as the system clock measures it."""
        return float(np.median(self.realtime.slopes))

    @property
    def count_ns(self) -> float:
        """The median length of one count, as the system clock measures it."""
        return NS_PER_MS / self.description.khz * self.scale


def clock_without_history(counts_time: bool) -> RecordedClock:
    """Return a clock with no history, whose stamps are nanoseconds and serve as their own times.

    `counts_time` says that the stamps are a steered clock's, and not a free counter's.
    """
    zero, end_ns = np.zeros(1, np.int64), np.full(1, AXIS_END_NS)
    identity = ClockMap(
        start_ns=zero,
        end_ns=end_ns,
        first_ns=zero,
        last_ns=end_ns,
        bound_ns=zero,
        statuses=np.full(1, Status.SETTLED, np.uint8),
    )
    # One count is 1 ns, and a frequency in kHz is the number of counts in a millisecond.
    description = Description(khz=NS_PER_MS, is_phc=counts_time, tick_ns=1)
    return RecordedClock(description, epochs=[], realtime=identity)


def read_recorded_clock(
    runs: Sequence[StoredRun], span_ns: range, warn: Warn
) -> RecordedClock | None:
    """Build a clock's axis from its stored runs, or return None if none is within `span_ns`.

    `span_ns` is a range of the host's CLOCK_REALTIME.
    """
    runs = [run for run in runs if not run.description.is_lost]
    epochs: list[AxisEpoch] = []
    parts = []
    for number, stored in _numbered(epochs_of(runs)):
        first, khz = stored.first, stored.runs[0].description.khz
        rows = (
            row for s in stored.stretches for row in _segment_rows(s, first.first, span_ns, warn)
        )
        counts, spans, *times, statuses = np.fromiter(rows, np.dtype((np.int64, 6))).T
        if len(counts):
            start_ns = _BETWEEN_EPOCHS_NS + (epochs[-1].end_ns if epochs else 0)
            position, counts = (first.first + int(counts[0])) & U64, counts - counts[0]
            epochs.append(
                AxisEpoch(number, khz, position, start_ns, span=int(counts[-1] + spans[-1]))
            )
            ends_ns = epochs[-1].ns_of(counts), epochs[-1].ns_of(counts + spans)
            parts.append(
                _close_rounding_gaps(ClockMap._make([*ends_ns, *times, statuses.astype(np.uint8)]))
            )
    if not epochs:
        return None
    description = runs[-1].description._replace(
        wrap_bits=min(run.description.wrap_bits for run in runs),
        may_lack_carry=any(run.description.may_lack_carry for run in runs),
        tick_ns=max(r.description.tick_ns or -(-NS_PER_MS // r.description.khz) for r in runs),
    )
    return RecordedClock(description, epochs, ClockMap.concatenated(parts))


def _numbered(epochs: Sequence[StoredEpoch]) -> list[tuple[int, StoredEpoch]]:
    """Return the epochs in order, each with a number.

    The stored numbers are used, because a step back of the system clock does not upset their order.
    If they repeat, as when a daemon has begun counting again, the epochs are numbered as they come.
    """
    by_number = {epoch.first.epoch: epoch for epoch in epochs}
    return sorted(by_number.items()) if len(by_number) == len(epochs) else [*enumerate(epochs, 1)]


def _segment_rows(
    stretch: StoredStretch, first_position: int, span_ns: range, warn: Warn
) -> Iterator[tuple[int, ...]]:
    """Yield a row for each segment within `span_ns`, with positions from `first_position`."""
    ends_ns = stretch.first.time_ns, stretch.last.end_ns
    if max(ends_ns) < span_ns.start or min(ends_ns) >= span_ns.stop:
        return
    for s in stretch.segments(warn):
        if (end_ns := s.end_ns) >= span_ns.start and s.time_ns < span_ns.stop:
            yield (
                counts_ahead(first_position, s.first),
                s.span,
                s.time_ns,
                end_ns,
                s.bound_ns,
                s.status,
            )


def _close_rounding_gaps(clock_map: ClockMap) -> ClockMap:
    """Return the map with each segment's last value moved to meet the next segment's first.

    Only differences from rounding are closed, and they are added to the bound. Without this, the
    inverse map would find a missing or a repeated nanosecond at each boundary.
    """
    clock_map = clock_map.take(clock_map.end_ns > clock_map.start_ns)
    gaps_ns = clock_map.first_ns[1:] - clock_map.last_ns[:-1]
    is_adjoining = clock_map.start_ns[1:] == clock_map.end_ns[:-1]
    gaps_ns *= is_adjoining & (abs(gaps_ns) <= _ROUNDING_GAP_NS)
    clock_map.last_ns[:-1] += gaps_ns
    clock_map.bound_ns[:-1] += abs(gaps_ns)
    return clock_map


class StampKind(enum.StrEnum):
    """What the stamps in the table are: the choices of --stamps."""

    #: A counter's raw values, or a PHC's time. These need a history.
    TICKS = "ticks"
    #: A free counter's nanoseconds, at its nominal rate.
    UNSTEERED = "unsteered"
    #: Nanoseconds of CLOCK_REALTIME.
    REALTIME = "realtime"


class FleetClocks:
    """The clocks of all the hosts, by name.

    A *label* is the text of a `from` or `to` cell. A *name* is the full name of a clock in the
    histories, or else a label that no history has, which is taken as a host with one clock of its
    own.
    """

    def __init__(
        self, kind: StampKind, history: History | None, span_ns: range, warn: Warn
    ) -> None:
        """Index the clocks' names. A clock's segments within `span_ns` are read when first used."""
        self.kind, self._history, self._span_ns, self._warn = kind, history, span_ns, warn
        # `history.clock_names` would not do, as it includes clocks whose names have been lost.
        by_host = history.clocks_by_host() if history else {}
        self._clock_names = ClockNames((host, clock) for host in by_host for clock in by_host[host])
        self._names = frozenset(self._clock_names.names)
        #: The cached forms of `_recorded` and `_map_between`.
        self.recorded, self.map_between = cache(self._recorded), cache(self._map_between)

    def resolve(self, label: str) -> str:
        """Return the name of the clock that a label means, or raise `Error` if it fits several.

        A label is tried as a full name, then as a device's identity, then as a host, and then as a
        bare clock name. If the stamps are system times, a host may have several clocks, because any
        of them can undo the steering.
        """
        if self.has_history(label):
            return label
        if name := self._name_of_identity(label):
            return name
        on_host = self.clocks_of(label)
        if on_host and self.kind is StampKind.REALTIME:
            return next(iter(self._free_counters(label)), on_host[0])
        names = on_host or self._clock_names.matches(label) or [label]
        if len(names) > 1:
            raise Error(
                f"{label!r:.80} may be {format_names(names)}; in the messages, name the clock that "
                "took each stamp as HOST/CLOCK"
            )
        return names[0]

    def _name_of_identity(self, label: str) -> str:
        """Return the name that means the device with this identity, or "" for any other label."""
        if not (self._history and (found := runs_identified(self._history, label, self._warn))):
            return ""
        host = list(found)[-1]
        for run in sorted(found[host], key=lambda run: -run.last.time_ns):
            name = host.full_name(run.description.clock)
            if (
                device_named(self._history, name, lambda _: None).identity
                == run.description.identity
            ):
                return name
        raise Error(
            f"every name of {label!r:.80} has passed to another device; give an export of it "
            "alone, which `phcsyncd history export --clock IDENTITY` makes"
        )

    def handovers(self, label: str) -> Sequence[Handover]:
        """Return the spans in which the name that a label gives was another device's."""
        name = self.resolve(label)
        if not (self._history and self.has_history(name)) or self._name_of_identity(label):
            return ()
        return device_named(self._history, name, self._warn).handovers

    def counts_time(self, label: str) -> bool:
        """Return whether a label's stamps may be written as times, in seconds with a fraction."""
        if self.kind is not StampKind.TICKS:
            return True
        clock = self.recorded(self.resolve(label))
        return not clock or clock.description.is_phc

    def has_history(self, name: str) -> bool:
        return name in self._names

    def format_known(self) -> str:
        """Return the names of the histories' clocks, as a list for a message."""
        return format_names(sorted(self._names)) or "none"

    def host_of(self, name: str) -> str:
        """Return a clock's host. A clock whose host is not known counts as a host by itself."""
        return (host_part(name) or name) if self.has_history(name) else name

    def clocks_of(self, host: str) -> list[str]:
        """Return the names of a host's clocks that have a history."""
        is_hostless_clock = "" in self._clock_names.hosts_with(host)
        return [host] * is_hostless_clock + self._clock_names.on_host(host)

    def counter_for(self, name: str) -> str:
        """Return the clock on which a clock's stamps are aligned.

        That is the clock itself unless it is steered. A PHC is replaced by its NIC's free counter,
        or else by another free counter of its host, if there is one.
        """
        clock = self.recorded(name)
        if not (clock and clock.description.is_phc):
            return name
        free, same_nic = self._free_counters(self.host_of(name)), name.removesuffix(PHC_SUFFIX)
        return same_nic if same_nic in free else next(iter(free), name)

    def _free_counters(self, host: str) -> list[str]:
        """Return the names of a host's free counters, with the CPU's last.

        A NIC's counter is preferred, because a time in the table may have been converted from it.
        """
        recorded = {name: clock for name in self.clocks_of(host) if (clock := self.recorded(name))}
        free = [name for name, clock in recorded.items() if not clock.description.is_phc]
        return sorted(free, key=lambda name: recorded[name].description.source == "cpu")

    def _recorded(self, name: str) -> RecordedClock | None:
        """Return a clock's axis, or None if it needs a history and none covers `span_ns`."""
        if self._history and self.has_history(name):
            runs = device_named(self._history, name, self._warn).runs
            return read_recorded_clock(runs, self._span_ns, self._warn)
        if self.kind is StampKind.TICKS:
            return None
        return clock_without_history(counts_time=self.kind is StampKind.REALTIME)

    def _map_between(self, name: str, other: str) -> ClockMap:
        """Return the map from the axis of one clock to that of another on the same host."""
        source, target = self.recorded(name), self.recorded(other)
        assert source and target
        return source.realtime.onto(target.realtime)
