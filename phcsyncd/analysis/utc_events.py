"""What the UTC history shows: changes of standing, restarts, gaps, and moves of the clock."""

import operator
from collections.abc import Iterator

from phcsyncd.analysis.happening import Account, Happening, Kind, kind_of_step
from phcsyncd.analysis.slews import ALLOWANCE_PPB, Piece, SlewFinder
from phcsyncd.analysis.survey import LEAST_GAP_NS
from phcsyncd.analysis.utc_walk import (
    PAIR_DOUBT_NS,
    end_raw_ns,
    gained_ns,
    is_surely_stepped,
    joined,
    walk,
)
from phcsyncd.answers import NO_BOUND
from phcsyncd.history.utc_blocks import Block
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.model.burst import NS_PER_S
from phcsyncd.utc.period import PERIOD_NS, Period
from phcsyncd.utc.reading import NO_SOURCE, Standing

#: An hour. So many periods are taken as one, if nothing happened in them.
_CHUNK_PERIODS = 360
#: A step has a period of its own, between two polls.
_LONGEST_STEP_NS = 3 * NS_PER_S // 2


class UtcWitness:
    def __init__(self, boot_id: str, first: Period) -> None:
        self.account = Account(boot_id, first.since_ns, first.since_ns)
        #: The first period that tells a standing, and the last standing.
        self.opening: Period | None = None
        self.standing: Standing | None = None
        #: When a source was asked. A restart would show in those times.
        self.asked = Account(boot_id, first.since_ns, first.since_ns)
        self._slews = SlewFinder()
        self._last: Period | None = None
        self._rate = 0.0

    def see(self, period: Period) -> None:
        last, self._last = self._last, period
        self.account.last_ns = period.until_ns
        if last and (hole_ns := period.raw_ns - end_raw_ns(last)) > 0:
            hole = period._replace(
                raw_ns=end_raw_ns(last),
                length_ns=hole_ns,
                since_ns=last.until_ns,
                until_ns=period.since_ns,
            )
            self._see_gap(hole)
            self._see_clock(hole)
        if period.is_watched or period.standing.source == NO_SOURCE:
            self.account.watch(period.since_ns, period.until_ns)
            self._see_standing(period)
        else:
            self._see_gap(period)
            times_ns = period.since_ns, period.until_ns, period.length_ns
            restart = Happening(Kind.RESTART, *times_ns, is_doubtful=period.length_ns > PERIOD_NS)
            self.account.placed.append((end_raw_ns(period), restart))
        if period.is_watched:
            self.asked.watch(period.since_ns, period.until_ns)
        self._see_clock(period)

    def finish(self) -> None:
        for place_ns, slew in self._slews.finish():
            if slew.is_doubtful and slew.until_ns - slew.since_ns <= _LONGEST_STEP_NS:
                step = slew._replace(kind=Kind.STEP, rate_ppb=None, is_lasting=False, is_rough=True)
                end_ns = place_ns + slew.until_ns - slew.since_ns
                self.account.placed.append((end_ns - 1, step))
            else:
                self.account.placed.append((place_ns, slew))

    def _see_gap(self, period: Period) -> None:
        if period.length_ns > LEAST_GAP_NS:
            until_ns = period.since_ns + period.length_ns
            gap = Happening(Kind.GAP, period.since_ns, until_ns, period.length_ns)
            self.account.placed.append((period.raw_ns, gap))

    def _see_standing(self, period: Period) -> None:
        self.opening = self.opening or period
        if change := change_of(self.standing, period):
            self.account.placed.append((period.raw_ns, change))
        self.standing = period.standing

    def _see_clock(self, period: Period) -> None:
        since_ns, length_ns, gain_ns = period.since_ns, period.length_ns, gained_ns(period)
        if is_surely_stepped(period):
            size_ns = gain_ns - round(self._rate * length_ns)
            kind = kind_of_step(size_ns, since_ns + length_ns)
            step = Happening(kind, since_ns, since_ns + length_ns, size_ns, is_rough=True)
            self.account.placed.append((end_raw_ns(period) - 1, step))
            self.account.stepped_ns += size_ns
            return
        if length_ns > _LONGEST_STEP_NS:
            self._rate = gain_ns / length_ns
        times_ns = period.raw_ns, since_ns, since_ns + length_ns, length_ns
        self._slews.add(Piece(*times_ns, gain_ns, PAIR_DOUBT_NS, may_hold_step=True))


def change_of(before: Standing | None, period: Period) -> Happening | None:
    after = period.standing
    if before is None or before._replace(stratum=after.stratum) == after:
        return None
    return Happening(
        Kind.REFERENCE if before.state == after.state else Kind.STATE,
        period.since_ns,
        period.since_ns,
        before=before,
        after=after,
        bound_ns=None if period.bound_ns == NO_BOUND else period.bound_ns,
    )


def witnesses_of(history: UtcHistory, span_ns: range) -> Iterator[UtcWitness]:
    """One for each boot in the span, and for what came just before and after it."""
    for boot_id, blocks in walk(history, *_to_neighbours(history, span_ns)):
        witness = None
        for period in (period for block in blocks for period in _condensed(block)):
            witness = witness or UtcWitness(boot_id, period)
            witness.see(period)
        assert witness
        witness.finish()
        yield witness


def _to_neighbours(history: UtcHistory, span_ns: range) -> tuple[int, int]:
    """Widen a span that begins or ends in a gap, until it holds the gap's ends."""
    first_ns, last_ns = history.span() or (0, 0)
    since_ns, until_ns = span_ns.start, span_ns.stop - 1
    reach_ns = PERIOD_NS
    while since_ns > first_ns and not history.boots(since_ns, span_ns.start):
        since_ns, reach_ns = max(since_ns - reach_ns, first_ns), 2 * reach_ns
    reach_ns = PERIOD_NS
    while until_ns < last_ns and not history.boots(span_ns.stop - 1, until_ns):
        until_ns, reach_ns = min(until_ns + reach_ns, last_ns), 2 * reach_ns
    return since_ns, until_ns


def _condensed(block: Block) -> Iterator[Period]:
    for start in range(0, block.length, _CHUNK_PERIODS):
        chunk = block.cut(start, start + _CHUNK_PERIODS)
        if chunk.length > 1 and _is_uneventful(chunk):
            yield chunk.period(0)
            yield joined(chunk.period(1), chunk.period(-1))
        else:
            yield from chunk.periods()


def _is_uneventful(block: Block) -> bool:
    since_ns, until_ns, lengths_ns = map(block.column, ("since_ns", "until_ns", "length_ns"))
    if len(set(block.label_keys())) > 1 or 0 in lengths_ns or not block.period(0).is_watched:
        return False
    shown_ns = map(operator.sub, until_ns, since_ns)
    rates: list[float] = list(map(operator.truediv, shown_ns, lengths_ns))
    return (max(rates) - min(rates)) * 1e9 < ALLOWANCE_PPB / 2
