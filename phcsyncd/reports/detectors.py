"""Defines a history's events, and the log in which a detector returns those that it found.

A history has two sources of events: each clock's segments, which `clock_detector.py` reads, and the
UTC periods, which `utc_detector.py` reads. Each detector reads one source for one boot, and returns
a `DetectorLog`. Several detectors usually find the same event, so `events.py` merges their logs
into the list that users see.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from phcsyncd.model.segment import Segment
from phcsyncd.reports.slews import Slew
from phcsyncd.units import NS_PER_DAY, NS_PER_S
from phcsyncd.utc.reading import SyncStatus
from phcsyncd.wrap import shortest_step

#: A shorter hole in a history is a corrupt record or a rounding, and is not reported as a gap.
LEAST_GAP_NS = 2 * NS_PER_S
#: Receives the segments that a detector reads, a list at a time, so that a caller which also needs
#: them does not have to read the history again. The sinks are `_SegmentCounts.add` and
#: `_ClockSeries.add`, in `overview.py`.
SegmentSink = Callable[[list[Segment]], None]


class EventKind(enum.StrEnum):
    """The kinds of event, with the names that the output uses. docs/audit.md defines each."""

    STEP = "step"
    LEAP_SECOND = "leap_second"
    SLEW = "slew"
    RESET = "reset"
    PHC_STEP = "phc_step"
    RESTART = "restart"
    GAP = "gap"
    REBOOT = "reboot"
    STATE = "state"
    REFERENCE = "reference"


class HistoryEvent(NamedTuple):
    """Something that happened to one clock, or to the host."""

    kind: EventKind
    #: The times between which the event happened, by the system clock. For a step, both are on the
    #: clock as it was before the step.
    since_ns: int
    until_ns: int
    #: How far a clock moved, or how long nothing was recorded. None if that is not known.
    size_ns: int | None = None
    #: The clock's name, or empty for an event of the whole host.
    clock: str = ""
    #: A slew's largest frequency offset from the usual rate.
    rate_ppb: int | None = None
    #: Whether a slew's rate was not seen to return to the usual one.
    is_lasting: bool = False
    #: Whether the data has another explanation, as for a step that may have been a brief slew.
    is_uncertain: bool = False
    #: Whether the size is an estimate, where other events of its kind have exact sizes.
    is_estimate: bool = False
    #: For a change of state or reference: the synchronisation status before and after it.
    before: SyncStatus | None = None
    after: SyncStatus | None = None
    #: The bound to UTC just after such a change, if there is one.
    bound_ns: int | None = None

    @property
    def is_step(self) -> bool:
        return self.kind in (EventKind.STEP, EventKind.LEAP_SECOND)

    @property
    def time_ns(self) -> int:
        """The single time at which the event is listed.

        This is the end for a step, because the daemon samples at once after one, and for a restart,
        which ends the daemon's downtime. It is the start for other events.
        """
        return self.until_ns if self.is_step or self.kind == EventKind.RESTART else self.since_ns


@dataclass
class DetectorLog:
    """What one detector found in one boot: the events, and the times that it had data for."""

    boot_id: str
    first_ns: int
    last_ns: int
    #: Each event, with its time on a timescale that is never stepped, by which the events are
    #: sorted.
    timed_events: list[tuple[int, HistoryEvent]] = field(default_factory=list)
    #: The ranges of system time that were recorded without a break.
    recorded: list[range] = field(default_factory=list)
    #: The sum of the sizes of the steps that were found.
    stepped_ns: int = 0

    def in_order(self) -> list[HistoryEvent]:
        """Return the events in the order in which they happened, even across backward steps."""
        return [event for _, event in sorted(self.timed_events, key=lambda pair: pair[0])]

    def add_recorded(self, since_ns: int, until_ns: int) -> None:
        """Add a range of time to `recorded`, and join it to the last range if the two meet."""
        if self.recorded and abs(since_ns - self.recorded[-1].stop) <= ROUNDING_NS:
            since_ns = self.recorded.pop().start
        self.recorded.append(range(since_ns, until_ns))


#: Where one segment ends and the next begins may differ by this much, with no step.
ROUNDING_NS = 2
#: A leap second's size is measured to within the first of these, and it is seen within the second
#: of midnight.
_LEAP_TOLERANCE_NS, _LEAP_DELAY_NS = 10**6, 2 * NS_PER_S


def kind_of_step(size_ns: int, time_ns: int, tai_change_s: int = 0) -> EventKind:
    """Return whether a step of the system clock is a leap second or an ordinary step.

    A leap second changes the kernel's TAI offset in the opposite direction. That offset may be
    unset, so a step of one second at midnight UTC also counts.
    """
    from_midnight_ns = abs(shortest_step(time_ns, NS_PER_DAY))
    is_leap = abs(abs(size_ns) - NS_PER_S) <= _LEAP_TOLERANCE_NS and (
        tai_change_s == (1 if size_ns < 0 else -1) or from_midnight_ns <= _LEAP_DELAY_NS
    )
    return EventKind.LEAP_SECOND if is_leap else EventKind.STEP


def slew_event(slew: Slew) -> HistoryEvent:
    """Return a slew as an event. It is uncertain if it may have been a step."""
    return HistoryEvent(
        EventKind.SLEW,
        slew.since_ns,
        slew.until_ns,
        slew.size_ns,
        rate_ppb=slew.rate_ppb,
        is_lasting=slew.is_lasting,
        is_uncertain=slew.may_be_step,
    )
