"""Turns polls of a source into the present bound, and into periods. It does no I/O.

Counts the steps and slews of the system clock that a source may have yet to notice.

A time daemon takes it that nobody else moves its clock, and learns otherwise only from its next few
samples. Until then its bound is too small by the move. We see each move at once, against
CLOCK_MONOTONIC_RAW: a step exactly, and a slew as a departure from the source's steady rate.
"""

from collections import deque
from itertools import accumulate
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.utc.period import LONGEST_GAP_NS, PERIOD_NS, Period, Present, growth_ns
from phcsyncd.utc.reading import NO_SOURCE, PATIENCE_UPDATES, Reading, Standing, State, Terms

#: The steady rate is a running mean over about this long.
RATE_MEMORY_NS = 4 * 10**9


class Poll(NamedTuple):
    """A reading, and the system's clocks just after it."""

    reading: Reading
    raw_ns: int
    realtime_ns: int
    #: CLOCK_REALTIME less CLOCK_MONOTONIC.
    step_ns: int
    #: How well `steered_ns` is known.
    error_ns: int = 0
    #: The clock that the source steers, on UTC's scale, less CLOCK_REALTIME.
    lead_ns: int = 0

    @property
    def steered_ns(self) -> int:
        """The steered clock less CLOCK_MONOTONIC_RAW, and less the system clock's steps."""
        return self.realtime_ns + self.lead_ns - self.step_ns - self.raw_ns

    @property
    def utc_ns(self) -> int:
        """UTC as the source has it, likewise. Its own slews leave this on a line."""
        return self.steered_ns + self.reading.correction_ns


class UnseenMoves:
    def __init__(self, inherited_ns: int = 0) -> None:
        #: How much faster than CLOCK_MONOTONIC_RAW the source has UTC run.
        self.rate_ppb: float | None = None
        #: The sum of the moves between each two of the latest updates. The newest is first.
        self._sums_ns = deque([0], PATIENCE_UPDATES)
        #: A source may change its rate, at an update, by as much as it doubted the old one.
        self._growths_ppb = deque([0], 2)
        self._at_updates: deque[Poll] = deque(maxlen=PATIENCE_UPDATES)
        self._inherited_ns = inherited_ns
        self._updates = self._updates_astray = 0
        self._step_ns: int | None = None
        self._last_bounded: Poll | None = None

    @property
    def unseen_ns(self) -> int:
        """The source knows of the moves up to one of those updates, and we can't tell which."""
        inherited_ns = self._inherited_ns if self._updates < PATIENCE_UPDATES else 0
        return max(map(abs, accumulate(self._sums_ns))) + inherited_ns

    def forget_rate(self) -> None:
        """Call it when another source, or another clock, is to be read."""
        self.rate_ppb = self._last_bounded = None
        self._at_updates.clear()
        self._updates_astray = 0

    def observe(self, poll: Poll) -> int:
        """Return the size of the move since the last poll."""
        step_ns = 0 if self._step_ns is None else poll.step_ns - self._step_ns
        self._step_ns, slew_ns = poll.step_ns, 0
        if poll.reading.standing.state.has_bound:
            last, self._last_bounded = self._last_bounded, poll
            is_updated = last is not None and poll.reading.update_id != last.reading.update_id
            if is_updated:
                self._updates += 1
                self._sums_ns.appendleft(0)
                self._growths_ppb.appendleft(0)
                self._at_updates.append(poll)
            self._growths_ppb[0] = max(self._growths_ppb[0], poll.reading.growth_ppb)
            if last and poll.raw_ns > last.raw_ns:
                slew_ns = self._slew_ns(last, poll, is_updated)
        self._sums_ns[0] += step_ns + slew_ns
        return max(abs(step_ns), abs(step_ns + slew_ns))

    def _slew_ns(self, last: Poll, poll: Poll, is_updated: bool) -> int:
        length_ns = poll.raw_ns - last.raw_ns
        if self.rate_ppb is None:
            self.rate_ppb = _rate_ppb(last, poll) if poll.step_ns == last.step_ns else None
            return 0

        steady_ns = round(self.rate_ppb * length_ns / 1e9)
        slew_ns = poll.utc_ns - last.utc_ns - steady_ns
        if is_updated:  # which moves the correction alone, whereas another's slew moves both
            slew_ns = min(slew_ns, poll.steered_ns - last.steered_ns - steady_ns, key=abs)
        # The source's bound already grows by as much as its rate may be out.
        doubt_ns = max(self._growths_ppb) * length_ns // 10**9 + last.error_ns + poll.error_ns
        if abs(slew_ns) <= doubt_ns:
            self.rate_ppb += slew_ns * 1e9 / max(length_ns, RATE_MEMORY_NS)
            self._updates_astray = max(self._updates_astray - 1, 0)
            return 0

        self._updates_astray += is_updated
        if self._updates_astray >= PATIENCE_UPDATES:
            # The source has lived with this rate. One interval would show mostly its jitter.
            self.rate_ppb, self._updates_astray = _rate_ppb(self._at_updates[0], poll), 0
        return slew_ns


def _rate_ppb(first: Poll, last: Poll) -> float:
    return (last.utc_ns - first.utc_ns) * 1e9 / max(last.raw_ns - first.raw_ns, 1)


POLL_NS = 10**9
#: While no source is asked there is nothing to tell but the steps.
IDLE_PERIOD_NS = 3600 * 10**9
#: A period also ends when the bound changes by this factor, so that a breach is dated to a second.
JUMP_FACTOR = 2
#: A restless bound may end this many at once, and then one in each interval. That keeps a day's
#: history under its megabyte.
JUMP_BURST, JUMP_INTERVAL_NS = 30, 30 * 10**9
#: A larger bound, of some 36 years, is no bound.
LARGEST_BOUND_NS = 2**60


class News(NamedTuple):
    present: Present
    #: The period that has ended, if one has.
    closed: Period | None
    #: The one that reaches the present, from the second poll on.
    growing: Period | None


class Tracker:
    def __init__(self, boot_id: str, left: Present | None = None) -> None:
        """`left` is where an earlier daemon of this boot stopped."""
        self._boot_id, self._last = boot_id, left
        self._moves: UnseenMoves | None = None
        self._growing: Period | None = None
        self._is_whole = False
        self._jumps_spent_until_ns = 0

    def change_source(self) -> None:
        if self._moves:
            self._moves.forget_rate()

    def observe(self, poll: Poll) -> News:
        last, is_first = self._last, self._moves is None
        self._moves = self._moves or UnseenMoves(_inherited_ns(last, poll) if last else 0)
        move_ns = self._moves.observe(poll)
        self._last = present = _present(poll, self._moves)
        if last is None or present.raw_ns <= last.raw_ns:
            return News(present, None, self._growing)

        latest = self._between(last, present, move_ns, is_first)
        # So that a period's ends tell which times it covers, and how large its step was.
        is_whole = present.step_ns != last.step_ns or is_first
        closed, was_whole, self._is_whole = self._growing, self._is_whole, is_whole
        if closed and not (is_whole or was_whole) and self._may_join(closed, latest):
            latest = _joined(closed, latest)
            closed = None
        self._growing = latest
        return News(present, closed, latest)

    def _between(self, last: Present, present: Present, move_ns: int, is_first: bool) -> Period:
        length_ns = present.raw_ns - last.raw_ns
        standing = max(present.standing, last.standing, key=lambda standing: standing.state)
        period = Period(
            self._boot_id, last.raw_ns, length_ns, last.realtime_ns, present.realtime_ns, standing
        )
        if is_first or length_ns > LONGEST_GAP_NS or standing.source == NO_SOURCE:
            unknown = Standing(standing.source, State.UNKNOWN)
            return period._replace(standing=unknown, is_watched=False)
        if not standing.state.has_bound:
            return period
        moved = last.terms._replace(unseen_ns=last.terms.unseen_ns + move_ns)
        terms = max(moved, present.terms, key=sum)
        grown_ns = growth_ns(max(last.growth_ppb, present.growth_ppb), length_ns)
        terms = terms._replace(dispersion_ns=terms.dispersion_ns + grown_ns)
        return period._replace(bound_ns=sum(terms), terms=terms)

    def _may_join(self, growing: Period, latest: Period) -> bool:
        if (growing.standing, growing.is_watched) != (latest.standing, latest.is_watched):
            return False
        longest_ns = IDLE_PERIOD_NS if growing.standing.source == NO_SOURCE else PERIOD_NS
        if growing.length_ns + latest.length_ns > longest_ns + POLL_NS // 2:
            return False
        least_ns, most_ns = sorted((growing.bound_ns, latest.bound_ns))
        return most_ns <= JUMP_FACTOR * least_ns or not self._spend_jump(latest.raw_ns)

    def _spend_jump(self, raw_ns: int) -> bool:
        spent_until_ns = max(self._jumps_spent_until_ns, raw_ns) + JUMP_INTERVAL_NS
        if spent_until_ns > raw_ns + JUMP_BURST * JUMP_INTERVAL_NS:
            return False
        self._jumps_spent_until_ns = spent_until_ns
        return True


def _present(poll: Poll, moves: UnseenMoves) -> Present:
    reading = poll.reading
    present = Present(
        reading.standing, poll.raw_ns, poll.realtime_ns, poll.step_ns, reason=reading.reason
    )
    if not reading.standing.state.has_bound:
        # The next daemon inherits this term, whatever the state.
        return present._replace(terms=Terms(unseen_ns=moves.unseen_ns))
    terms = reading.terms._replace(unseen_ns=moves.unseen_ns)
    if sum(terms) > LARGEST_BOUND_NS:
        unknown = reading.standing._replace(state=State.UNKNOWN)
        reason = "the clock may be decades from UTC; wait until the time daemon has set it"
        return present._replace(standing=unknown, reason=reason)
    return present._replace(
        rate_ppb=round(max(-1e9, min(moves.rate_ppb or 0, 1e9))),
        bound_ns=sum(terms),
        growth_ppb=reading.growth_ppb,
        terms=terms,
    )


def _inherited_ns(left: Present, poll: Poll) -> int:
    """What the source had yet to notice when the last daemon stopped, and the moves since."""
    length_ns, step_ns = poll.raw_ns - left.raw_ns, poll.step_ns - left.step_ns
    slew_ns = poll.realtime_ns - left.realtime_ns - step_ns - length_ns
    slew_ns -= left.rate_ppb * length_ns // 10**9
    is_slewed = left.bound_ns != NO_BOUND and abs(slew_ns) > growth_ns(left.growth_ppb, length_ns)
    return left.terms.unseen_ns + abs(step_ns) + abs(slew_ns) * is_slewed


def _joined(growing: Period, latest: Period) -> Period:
    worst = max(growing, latest, key=lambda period: period.bound_ns)
    return growing._replace(
        length_ns=growing.length_ns + latest.length_ns,
        until_ns=latest.until_ns,
        bound_ns=worst.bound_ns,
        terms=worst.terms,
    )
