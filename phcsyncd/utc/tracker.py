"""Turns polls of a time daemon into the present bound to UTC and into periods. It does no I/O.

A time daemon assumes that nothing else moves its clock, and learns otherwise only from its next few
samples. Until then, the bound that it reports is too small by the size of the move. phcsyncd sees
each move at once, by comparing the clock with CLOCK_MONOTONIC_RAW: a step exactly, and a slew as a
departure from the steady rate. `UnseenMoves` adds those moves up, as the bound's `unseen_ns` term.

`UtcTracker` then bounds the interval between each two polls, and joins consecutive intervals into
periods of about ten seconds for the history.
"""

import copy
import math
from collections import deque
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.utc.period import LONGEST_GAP_NS, PERIOD_NS, PresentBound, UtcPeriod, growth_ns
from phcsyncd.utc.reading import (
    NO_SOURCE,
    UPDATES_TO_NOTICE,
    SyncState,
    SyncStatus,
    UtcReading,
    UtcTerms,
    no_bound,
)

#: The time constant of the running mean that estimates the steady rate.
_RATE_TIME_CONSTANT_NS = 4 * 10**9
#: The interval between polls.
POLL_NS = 10**9
#: The length of a period while no time daemon is asked, when only steps need recording.
_IDLE_PERIOD_NS = 3600 * 10**9
#: A period also ends when the bound changes by this factor, so that a breach of a limit can be
#: dated to the second.
_JUMP_FACTOR = 2
#: The rate limit on periods that end in that way: this many at once, and then one in each interval.
#: It keeps a day's history under a megabyte even if the bound fluctuates.
_JUMP_BURST, _JUMP_INTERVAL_NS = 30, 30 * 10**9
#: A bound above this, which is about 36 years, is treated as no bound.
_LARGEST_BOUND_NS = 2**60


class UtcPoll(NamedTuple):
    """A time daemon's reading, and the system's clocks just after it was taken."""

    reading: UtcReading
    raw_ns: int
    realtime_ns: int
    #: CLOCK_REALTIME minus CLOCK_MONOTONIC, which only a step changes.
    step_ns: int
    #: The measurement error of `steered_ns`.
    error_ns: int = 0
    #: How far the steered clock, converted to UTC's timescale, is ahead of CLOCK_REALTIME. It is 0
    #: unless the time daemon steers a PHC.
    lead_ns: int = 0
    #: The greatest distance between that PHC and CLOCK_REALTIME since the previous poll.
    peak_phc_ns: int = 0
    #: The polls of the other sources that were asked at the same time.
    passed_over: tuple["UtcPoll", ...] = ()

    def with_terms(self, **terms_ns: int) -> "UtcPoll":
        """Return this poll with some of its reading's terms replaced."""
        terms = self.reading.terms._replace(**terms_ns)
        return self._replace(reading=self.reading._replace(terms=terms))

    @property
    def steered_ns(self) -> int:
        """The steered clock's offset from CLOCK_MONOTONIC_RAW, without the system clock's steps."""
        return self.realtime_ns + self.lead_ns - self.step_ns - self.raw_ns

    @property
    def utc_ns(self) -> int:
        """The same offset as `steered_ns`, but for the time daemon's estimate of UTC.

        When the time daemon slews the clock, its pending correction shrinks by as much. So this
        value changes at a steady rate unless something else slews the clock.
        """
        return self.steered_ns + self.reading.correction_ns


class _AcceptedRate(NamedTuple):
    """A change of the steady rate, and the count of updates and the time at which it was made."""

    size_ppb: float
    update: int
    raw_ns: int


class UnseenMoves:
    """Adds up the steps and slews of the clock that the time daemon may not have noticed yet.

    A move is counted until the time daemon has made UPDATES_TO_NOTICE more updates.
    """

    def __init__(self, inherited_ns: int = 0) -> None:
        """`inherited_ns` is the amount that was outstanding from before this process started."""
        #: The steady rate: how much faster than CLOCK_MONOTONIC_RAW the time daemon's estimate of
        #: UTC runs. It is None until it has been measured.
        self.rate_ppb: float | None = None
        #: The total moves forward and back in each of the latest intervals between updates, newest
        #: first. Both are positive.
        self._forward_ns = deque([0], UPDATES_TO_NOTICE)
        self._back_ns = deque([0], UPDATES_TO_NOTICE)
        #: The highest growth rate of the bound in this interval between updates, and in the one
        #: before. At an update, a time daemon may change its frequency by as much as its
        #: uncertainty in the old frequency.
        self._growths_ppb = deque([0], 2)
        #: The polls that first showed each of the latest updates, oldest first.
        self._at_updates: deque[UtcPoll] = deque(maxlen=UPDATES_TO_NOTICE)
        #: The change when a new steady rate was last accepted, with its update and its time.
        self._rate_change = _AcceptedRate(size_ppb=0.0, update=0, raw_ns=0)
        self._inherited_ns = inherited_ns
        self._updates = self._updates_off_rate = 0
        self._step_ns: int | None = None
        self._last_bounded: UtcPoll | None = None

    @property
    def unseen_ns(self) -> int:
        """The largest net move that the time daemon may not know about.

        The time daemon has accounted for the moves up to some recent instant, but there is no
        telling which. So a move is never taken to cancel an opposite one.
        """
        inherited_ns = self._inherited_ns if self._updates < UPDATES_TO_NOTICE else 0
        moves_ns = max(sum(self._forward_ns), sum(self._back_ns))
        return moves_ns + inherited_ns + self._new_rate_error_ns()

    def _new_rate_error_ns(self) -> int:
        """Return how much a newly accepted steady rate may have hidden so far.

        Several slews in a row look like a new rate. The slews that follow are then measured against
        a wrong rate, so the old one is allowed for too, until the time daemon has had time to tell.
        """
        change, poll = self._rate_change, self._last_bounded
        if poll is None or self._updates >= change.update + UPDATES_TO_NOTICE:
            return 0
        return math.ceil(abs(change.size_ppb) * (poll.raw_ns - change.raw_ns) / 1e9)

    def forget_rate(self) -> None:
        """Discard the steady rate. Call this when the time daemon or its steered clock changes."""
        self.rate_ppb = self._last_bounded = None
        self._at_updates.clear()
        self._updates_off_rate = 0

    def observe(self, poll: UtcPoll) -> int:
        """Record any step or slew since the last poll, and return the size of that move."""
        step_ns = 0 if self._step_ns is None else poll.step_ns - self._step_ns
        self._step_ns, slew_ns = poll.step_ns, 0
        if poll.reading.sync_status.state.has_bound:
            last, self._last_bounded = self._last_bounded, poll
            is_updated = last is not None and poll.reading.update_id != last.reading.update_id
            if is_updated:
                self._updates += 1
                self._forward_ns.appendleft(0)
                self._back_ns.appendleft(0)
                self._growths_ppb.appendleft(0)
                self._at_updates.append(poll)
            self._growths_ppb[0] = max(self._growths_ppb[0], poll.reading.growth_ppb)
            if last and poll.raw_ns > last.raw_ns:
                slew_ns = self._slew_ns(last, poll, is_updated)
        self._forward_ns[0] += max(step_ns, 0) + max(slew_ns, 0)
        self._back_ns[0] -= min(step_ns, 0) + min(slew_ns, 0)
        return max(abs(step_ns), abs(step_ns + slew_ns))

    def _slew_ns(self, last: UtcPoll, poll: UtcPoll, is_updated: bool) -> int:
        """Return the slew between two polls that the time daemon does not account for, or 0.

        A departure from the steady rate that is within the uncertainty refines the rate instead. A
        larger departure that persists for UPDATES_TO_NOTICE updates becomes the new steady rate.
        """
        length_ns = poll.raw_ns - last.raw_ns
        if self.rate_ppb is None:
            self.rate_ppb = _rate_ppb(last, poll) if poll.step_ns == last.step_ns else None
            return 0

        steady_ns = round(self.rate_ppb * length_ns / 1e9)
        slew_ns = poll.utc_ns - last.utc_ns - steady_ns
        # An update changes only the correction, and so moves `utc_ns` alone. A slew by another
        # program moves `steered_ns` too, so the smaller of the two changes is the slew.
        if is_updated:
            moved_ns = poll.steered_ns - last.steered_ns - steady_ns
            slew_ns = min(slew_ns, moved_ns, key=abs)
            # But an update that catches up with an earlier slew can cancel this one in `utc_ns`.
            # The time daemon only slews by part of a pending correction, so the rest is a move.
            corrections_ns = 0, last.reading.correction_ns, poll.reading.correction_ns
            own_ns = min(max(moved_ns, min(corrections_ns)), max(corrections_ns))
            slew_ns = max(slew_ns, moved_ns - own_ns, key=abs)
        # The time daemon's own bound already grows by the uncertainty of its rate.
        uncertainty_ns = max(self._growths_ppb) * length_ns // 10**9 + last.error_ns + poll.error_ns
        if abs(slew_ns) <= uncertainty_ns:
            self.rate_ppb += slew_ns * 1e9 / max(length_ns, _RATE_TIME_CONSTANT_NS)
            self._updates_off_rate = max(self._updates_off_rate - 1, 0)
            return 0

        self._updates_off_rate += is_updated
        if self._updates_off_rate >= UPDATES_TO_NOTICE:
            # The time daemon has had time to notice this rate, so accept it. Measure it over all
            # those updates, because a single interval would show mostly jitter.
            rate_ppb = _rate_ppb(self._at_updates[0], poll)
            self._rate_change = _AcceptedRate(rate_ppb - self.rate_ppb, self._updates, poll.raw_ns)
            self.rate_ppb, self._updates_off_rate = rate_ppb, 0
        return slew_ns


def _source_of(poll: UtcPoll) -> str:
    return poll.reading.sync_status.source


def _rate_ppb(first: UtcPoll, last: UtcPoll) -> float:
    """Return the rate of the time daemon's UTC against CLOCK_MONOTONIC_RAW between two polls."""
    return (last.utc_ns - first.utc_ns) * 1e9 / max(last.raw_ns - first.raw_ns, 1)


class TrackerResult(NamedTuple):
    """The results of one poll, for the caller to publish and record."""

    present: PresentBound
    #: The period that this poll ended, if any.
    closed: UtcPeriod | None
    #: The open period, which reaches up to this poll. It is None until there have been two polls.
    growing: UtcPeriod | None


class UtcTracker:
    """Computes the present bound from each poll, and joins the polls into periods."""

    def __init__(self, boot_id: str, previous: PresentBound | None = None) -> None:
        """`previous` is the last bound that an earlier daemon of this boot published, if any."""
        self._boot_id, self._last = boot_id, previous
        #: The moves that each source has not seen. One source's updates tell nothing of what
        #: another knows, so each counts for itself. NO_SOURCE has what a new source starts with.
        self._moves: dict[str, UnseenMoves] = {}
        self._growing: UtcPeriod | None = None
        self._is_separate = False
        self._jumps_spent_until_ns = 0

    def change_source(self) -> None:
        """Note that later polls come from another time daemon, or concern another clock."""
        for moves in self._moves.values():
            moves.forget_rate()

    def observe(self, poll: UtcPoll) -> TrackerResult:
        """Process one poll, and return the present bound and the periods that it affects."""
        last, is_first = self._last, not self._moves
        if is_first:
            self._moves[NO_SOURCE] = UnseenMoves(_inherited_ns(last, poll) if last else 0)
        move_ns = self._observe_moves(poll)
        self._last = present = _present_bound(poll, self._moves[_source_of(poll)])
        if last is None or present.raw_ns <= last.raw_ns:
            return TrackerResult(present, closed=None, growing=self._growing)

        latest = self._period_between(last, present, move_ns, poll.peak_phc_ns, is_first)
        # An interval that contains a step, or the gap since the previous daemon, is a period by
        # itself. The period's two ends then show which times it covers and how large the step was.
        is_separate = present.step_ns != last.step_ns or is_first
        closed, was_separate, self._is_separate = self._growing, self._is_separate, is_separate
        if closed and not (is_separate or was_separate) and self._may_join(closed, latest):
            latest = _joined(closed, latest)
            closed = None
        self._growing = latest
        return TrackerResult(present, closed, latest)

    def _observe_moves(self, poll: UtcPoll) -> int:
        """Count the latest moves for every source, and return their size for the one in use."""
        polls = {_source_of(each): each for each in (*poll.passed_over, poll)}
        for source in polls.keys() - self._moves.keys():
            self._moves[source] = copy.deepcopy(self._moves[NO_SOURCE])
        only_steps = poll._replace(reading=no_bound(NO_SOURCE, ""))
        moves_ns = {
            source: moves.observe(polls.get(source, only_steps))
            for source, moves in self._moves.items()
        }
        return moves_ns[_source_of(poll)]

    def _period_between(
        self,
        last: PresentBound,
        present: PresentBound,
        move_ns: int,
        peak_phc_ns: int,
        is_first: bool,
    ) -> UtcPeriod:
        """Return the period between two consecutive polls.

        It has the worse of their two states. Its bound is the larger of theirs, allowing for the
        move `move_ns`, for the greatest distance from a PHC, and for growth over the whole
        interval. After a restart or a long gap, it has no bound.
        """
        length_ns = present.raw_ns - last.raw_ns
        sync_status = max(present.sync_status, last.sync_status, key=lambda status: status.state)
        period = UtcPeriod(
            self._boot_id,
            last.raw_ns,
            length_ns,
            last.realtime_ns,
            present.realtime_ns,
            sync_status,
        )
        if is_first or length_ns > LONGEST_GAP_NS or sync_status.source == NO_SOURCE:
            unknown = SyncStatus(sync_status.source, SyncState.UNKNOWN)
            return period._replace(sync_status=unknown, is_watched=False)
        if not sync_status.state.has_bound:
            return period
        moved = last.terms._replace(unseen_ns=last.terms.unseen_ns + move_ns)
        phc_ns = max(moved.phc_ns, present.terms.phc_ns, peak_phc_ns)
        terms = max((each._replace(phc_ns=phc_ns) for each in (moved, present.terms)), key=sum)
        grown_ns = growth_ns(max(last.growth_ppb, present.growth_ppb), length_ns)
        terms = terms._replace(dispersion_ns=terms.dispersion_ns + grown_ns)
        return period._replace(bound_ns=sum(terms), terms=terms)

    def _may_join(self, growing: UtcPeriod, latest: UtcPeriod) -> bool:
        """Return whether the latest interval may extend the open period.

        The two must have the same status and fit within a period's length. A jump in the bound
        separates them too, while the rate limit allows.
        """
        if (growing.sync_status, growing.is_watched) != (latest.sync_status, latest.is_watched):
            return False
        longest_ns = _IDLE_PERIOD_NS if growing.sync_status.source == NO_SOURCE else PERIOD_NS
        if growing.length_ns + latest.length_ns > longest_ns + POLL_NS // 2:
            return False
        least_ns, most_ns = sorted((growing.bound_ns, latest.bound_ns))
        return most_ns <= _JUMP_FACTOR * least_ns or not self._spend_jump(latest.raw_ns)

    def _spend_jump(self, raw_ns: int) -> bool:
        """Return whether the rate limit lets a jump end a period now, and if so, count it."""
        spent_until_ns = max(self._jumps_spent_until_ns, raw_ns) + _JUMP_INTERVAL_NS
        if spent_until_ns > raw_ns + _JUMP_BURST * _JUMP_INTERVAL_NS:
            return False
        self._jumps_spent_until_ns = spent_until_ns
        return True


def _present_bound(poll: UtcPoll, moves: UnseenMoves) -> PresentBound:
    """Return the bound at a poll: the time daemon's terms, plus the moves that it has not seen."""
    reading = poll.reading
    present = PresentBound(
        reading.sync_status, poll.raw_ns, poll.realtime_ns, poll.step_ns, reason=reading.reason
    )
    if not reading.sync_status.state.has_bound:
        # Keep this term even with no bound, because a restarted daemon inherits it.
        return present._replace(terms=UtcTerms(unseen_ns=moves.unseen_ns))
    terms = reading.terms._replace(unseen_ns=moves.unseen_ns)
    if sum(terms) > _LARGEST_BOUND_NS:
        unknown = reading.sync_status._replace(state=SyncState.UNKNOWN)
        reason = "the clock may be decades from UTC; wait until the time daemon has set it"
        return present._replace(sync_status=unknown, reason=reason)
    return present._replace(
        rate_ppb=round(max(-1e9, min(moves.rate_ppb or 0, 1e9))),
        bound_ns=sum(terms),
        growth_ppb=reading.growth_ppb,
        terms=terms,
    )


def _inherited_ns(previous: PresentBound, poll: UtcPoll) -> int:
    """Return the unseen moves to carry over a restart of phcsyncd.

    They are those outstanding when the previous daemon stopped, any step since then, and any slew
    since then that exceeds the growth of the bound.
    """
    length_ns, step_ns = poll.raw_ns - previous.raw_ns, poll.step_ns - previous.step_ns
    slew_ns = poll.realtime_ns - previous.realtime_ns - step_ns - length_ns
    slew_ns -= previous.rate_ppb * length_ns // 10**9
    is_slewed = previous.bound_ns != NO_BOUND and abs(slew_ns) > growth_ns(
        previous.growth_ppb, length_ns
    )
    return previous.terms.unseen_ns + abs(step_ns) + abs(slew_ns) * is_slewed


def _joined(growing: UtcPeriod, latest: UtcPeriod) -> UtcPeriod:
    """Return the open period extended by the latest interval, with the worse of their bounds."""
    worst = max(growing, latest, key=lambda period: period.bound_ns)
    return growing._replace(
        length_ns=growing.length_ns + latest.length_ns,
        until_ns=latest.until_ns,
        bound_ns=worst.bound_ns,
        terms=worst.terms,
    )
