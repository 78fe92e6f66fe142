"""Turns polls of a source into the present bound, and into periods. It does no I/O."""

from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.utc.moves import Poll, UnseenMoves
from phcsyncd.utc.period import LONGEST_GAP_NS, PERIOD_NS, Period, Present, growth_ns
from phcsyncd.utc.reading import NO_SOURCE, Standing, State, Terms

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
