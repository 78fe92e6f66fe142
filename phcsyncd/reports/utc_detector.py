"""Finds the events in a host's UTC history.

The UTC periods show changes of the synchronisation status and restarts of the daemon, and they show
steps and slews of the system clock roughly. `detect_in_utc` passes each boot's periods, in order,
to a `UtcDetector`.
"""

import operator
from collections.abc import Iterator

from phcsyncd.answers import NO_BOUND
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.reports.detectors import (
    LEAST_GAP_NS,
    DetectorLog,
    EventKind,
    HistoryEvent,
    kind_of_step,
    slew_event,
)
from phcsyncd.reports.selection import (
    PAIR_UNCERTAINTY_NS,
    blocks_by_boot,
    end_raw_ns,
    gained_ns,
    is_certainly_stepped,
    join_periods,
)
from phcsyncd.reports.slews import ALLOWANCE_PPB, RateInterval, SlewFinder
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.period import PERIOD_NS, UtcPeriod
from phcsyncd.utc.reading import NO_SOURCE, SyncStatus

#: This many periods, an hour's worth, are treated as one if nothing happened in them.
_CHUNK_PERIODS = 360
#: The longest period that a step can have to itself, between two polls of the time daemon.
_LONGEST_STEP_NS = 3 * NS_PER_S // 2


class UtcDetector:
    """Finds changes of status, restarts, gaps, steps and slews in one boot's UTC periods.

    Periods are up to ten seconds long, so the sizes of steps and slews are less exact than those
    from a clock's segments.
    """

    def __init__(self, boot_id: str, first: UtcPeriod) -> None:
        self.log = DetectorLog(boot_id, first_ns=first.since_ns, last_ns=first.since_ns)
        #: The boot's first period that has a synchronisation status, and the latest status.
        self.first_status_period: UtcPeriod | None = None
        self.sync_status: SyncStatus | None = None
        #: The times in which a time daemon was polled. A restart in those times would show in the
        #: UTC history. Only the `recorded` ranges of this log are used.
        self.polled = DetectorLog(boot_id, first_ns=first.since_ns, last_ns=first.since_ns)
        self._slews = SlewFinder()
        self._last: UtcPeriod | None = None
        #: The system clock's recent gain on RAW, per nanosecond. A step's size excludes it.
        self._rate = 0.0

    def add(self, period: UtcPeriod) -> None:
        """Examine the next period, and the hole before it if there is one."""
        last, self._last = self._last, period
        self.log.last_ns = period.until_ns
        if last and (hole_ns := period.raw_ns - end_raw_ns(last)) > 0:
            hole = period._replace(
                raw_ns=end_raw_ns(last),
                length_ns=hole_ns,
                since_ns=last.until_ns,
                until_ns=period.since_ns,
            )
            self._check_gap(hole)
            self._check_system_clock(hole)
        if period.is_watched or period.sync_status.source == NO_SOURCE:
            self.log.add_recorded(period.since_ns, period.until_ns)
            self._check_status(period)
        else:
            self._check_gap(period)
            times_ns = period.since_ns, period.until_ns, period.length_ns
            restart = HistoryEvent(
                EventKind.RESTART, *times_ns, is_uncertain=period.length_ns > PERIOD_NS
            )
            self.log.timed_events.append((end_raw_ns(period), restart))
        if period.is_watched:
            self.polled.add_recorded(period.since_ns, period.until_ns)
        self._check_system_clock(period)

    def finish(self) -> None:
        """Log the slews. A slew within one very short period is logged as a probable step."""
        for found in self._slews.finish():
            steady_ns, slew = found.steady_ns, slew_event(found)
            if slew.is_uncertain and slew.until_ns - slew.since_ns <= _LONGEST_STEP_NS:
                step = slew._replace(
                    kind=EventKind.STEP, rate_ppb=None, is_lasting=False, is_estimate=True
                )
                end_ns = steady_ns + slew.until_ns - slew.since_ns
                self.log.timed_events.append((end_ns - 1, step))
            else:
                self.log.timed_events.append((steady_ns, slew))

    def _check_gap(self, period: UtcPeriod) -> None:
        """Log a gap for a period in which nothing was watched, if the period is long enough."""
        if period.length_ns > LEAST_GAP_NS:
            until_ns = period.since_ns + period.length_ns
            gap = HistoryEvent(EventKind.GAP, period.since_ns, until_ns, period.length_ns)
            self.log.timed_events.append((period.raw_ns, gap))

    def _check_status(self, period: UtcPeriod) -> None:
        """Log any change of the synchronisation status."""
        self.first_status_period = self.first_status_period or period
        if change := status_change(self.sync_status, period):
            self.log.timed_events.append((period.raw_ns, change))
        self.sync_status = period.sync_status

    def _check_system_clock(self, period: UtcPeriod) -> None:
        """Log a step if the period certainly has one, or else pass its gain to the slew finder."""
        since_ns, length_ns, gain_ns = period.since_ns, period.length_ns, gained_ns(period)
        if is_certainly_stepped(period):
            size_ns = gain_ns - round(self._rate * length_ns)
            kind = kind_of_step(size_ns, since_ns + length_ns)
            step = HistoryEvent(kind, since_ns, since_ns + length_ns, size_ns, is_estimate=True)
            self.log.timed_events.append((end_raw_ns(period) - 1, step))
            self.log.stepped_ns += size_ns
            return
        if length_ns > _LONGEST_STEP_NS:
            self._rate = gain_ns / length_ns
        times_ns = period.raw_ns, since_ns, since_ns + length_ns, length_ns
        self._slews.add([RateInterval(*times_ns, gain_ns, PAIR_UNCERTAINTY_NS, may_hold_step=True)])


def status_change(before: SyncStatus | None, period: UtcPeriod) -> HistoryEvent | None:
    """Return the event for a period whose status differs from `before` in more than its stratum."""
    after = period.sync_status
    if before is None or before._replace(stratum=after.stratum) == after:
        return None
    return HistoryEvent(
        EventKind.REFERENCE if before.state == after.state else EventKind.STATE,
        period.since_ns,
        period.since_ns,
        before=before,
        after=after,
        bound_ns=None if period.bound_ns == NO_BOUND else period.bound_ns,
    )


def detect_in_utc(history: UtcHistory, span_ns: range) -> Iterator[UtcDetector]:
    """Yield a finished detector for each boot in the span, and for the boots around a gap in it."""
    for boot_id, blocks in blocks_by_boot(history, *_widen_to_records(history, span_ns)):
        detector = None
        for period in (period for block in blocks for period in _condensed(block)):
            detector = detector or UtcDetector(boot_id, period)
            detector.add(period)
        assert detector
        detector.finish()
        yield detector


def _widen_to_records(history: UtcHistory, span_ns: range) -> tuple[int, int]:
    """Return the ends of a span, widened to the nearest records if an end lies in a gap."""
    first_ns, last_ns = history.span() or (0, 0)
    since_ns, until_ns = span_ns.start, span_ns.stop - 1
    reach_ns = PERIOD_NS
    while since_ns > first_ns and not history.boots(since_ns, span_ns.start):
        since_ns, reach_ns = max(since_ns - reach_ns, first_ns), 2 * reach_ns
    reach_ns = PERIOD_NS
    while until_ns < last_ns and not history.boots(span_ns.stop - 1, until_ns):
        until_ns, reach_ns = min(until_ns + reach_ns, last_ns), 2 * reach_ns
    return since_ns, until_ns


def _condensed(block: PeriodBlock) -> Iterator[UtcPeriod]:
    """Yield a block's periods, with uneventful chunks joined so that long spans are quick."""
    for start in range(0, block.length, _CHUNK_PERIODS):
        chunk = block.cut(start, start + _CHUNK_PERIODS)
        if chunk.length > 1 and _is_uneventful(chunk):
            yield chunk.period(0)
            yield join_periods(chunk.period(1), chunk.period(-1))
        else:
            yield from chunk.periods()


def _is_uneventful(block: PeriodBlock) -> bool:
    """Return whether a block was watched throughout, with one status and a steady clock rate."""
    since_ns, until_ns, lengths_ns = map(block.column, ("since_ns", "until_ns", "length_ns"))
    if len(set(block.label_keys())) > 1 or 0 in lengths_ns or not block.period(0).is_watched:
        return False
    realtime_lengths_ns = map(operator.sub, until_ns, since_ns)
    rates: list[float] = list(map(operator.truediv, realtime_lengths_ns, lengths_ns))
    return (max(rates) - min(rates)) * 1e9 < ALLOWANCE_PPB / 2
