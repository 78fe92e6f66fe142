"""Makes one list of what the clocks and the UTC history saw, with each happening once.

What one clock's segments show of steps, slews, resets, restarts and gaps.

What the UTC history shows: changes of standing, restarts, gaps, and moves of the clock.
"""

import collections
import contextlib
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.errors import Error
from phcsyncd.history import records
from phcsyncd.history.epochs import StoredStretch, epochs_of
from phcsyncd.history.records import (
    KIND_OFFSET,
    LONG_KIND,
    RECORD_BYTES,
    Description,
    LongSegment,
    unpack_stored,
)
from phcsyncd.history.runs import StoredRun, Warn, open_for_reading
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.model.burst import MAX_RATE_PPB, SERVO_LIMIT_PPB
from phcsyncd.model.model import MAX_GAP_NS
from phcsyncd.model.segment import RATE_ONE, Segment
from phcsyncd.reports.detections import (
    ALLOWANCE_PPB,
    BLOCK_NS,
    ROUNDING_NS,
    Account,
    Happening,
    Kind,
    Piece,
    SlewFinder,
    kind_of_step,
)
from phcsyncd.reports.summary import LEAST_GAP_NS
from phcsyncd.reports.utc_span import (
    PAIR_DOUBT_NS,
    SEVERAL_HOSTS,
    end_raw_ns,
    gained_ns,
    is_surely_stepped,
    joined,
    walk,
)
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_DAY, NS_PER_S
from phcsyncd.utc.period import PERIOD_NS, UtcPeriod
from phcsyncd.utc.reading import NO_SOURCE, SyncStatus
from phcsyncd.wrap import shortest_step

#: About 25 minutes of a clock. So many records are read, or passed over, together.
_CHUNK_RECORDS = 4096
#: One bound is well above another if it is this many times as wide.
_HUMP_FACTOR = 2
#: Where bursts are a second apart, a sharp change of rate widens the bound for nearly this long.
_LEAST_HUMP_NS = 5 * 10**9


def accounts_of(runs: Sequence[StoredRun], span_ns: range, warn: Warn) -> list[Account]:
    """One for each boot of one device. Outside the span they hold only what runs' ends show."""
    boots: dict[str, list[StoredStretch]] = {}
    boot_id = ""
    for stretch in (stretch for epoch in epochs_of(runs) for stretch in epoch.stretches):
        boot_id = stretch.runs[0].description.boot_id or boot_id
        boots.setdefault(boot_id, []).append(stretch)
    return [_account(boot_id, own, span_ns, warn) for boot_id, own in boots.items()]


def _account(boot_id: str, stretches: list[StoredStretch], span_ns: range, warn: Warn) -> Account:
    # After a step back a later epoch may have the earlier times, but their numbers still rise.
    stretches.sort(key=lambda stretch: stretch.first.epoch)
    witness = _Witness(boot_id, stretches[0].first)
    for before, stretch in pairwise([None, *stretches]):
        assert stretch
        witness.about = stretch.runs[0].description
        if before and _is_restart(before, stretch):
            witness.tell_restart()
        for segment in _segments(stretch, span_ns, warn):
            if segment:
                witness.see(segment)
            else:
                witness.skip()
    return witness.finish()


class _Hump:
    """The model bridges a short gap. Its bound then rises by the allowance, and falls again."""

    def __init__(self) -> None:
        self._usual_ns = 0
        self._raised: list[Segment] = []

    def ended_by(self, segment: Segment) -> int | None:
        """When the gap began, if this segment is the first after one."""
        raised = self._raised
        is_raised = segment.bound_ns > _HUMP_FACTOR * self._usual_ns > 0
        if is_raised and (not raised or segment.time_ns - raised[0].time_ns < MAX_GAP_NS):
            raised.append(segment)
            return None
        self._usual_ns = segment.bound_ns
        if not raised:
            return None
        self._raised = []
        half_ns = (segment.time_ns - raised[0].time_ns) // 2
        middle = next((s for s in raised if s.end_ns >= raised[0].time_ns + half_ns), segment)
        is_wide = _HUMP_FACTOR * middle.bound_ns > ALLOWANCE_PPB * half_ns // 10**9
        is_gap = is_wide and 2 * half_ns > _LEAST_HUMP_NS
        return raised[0].time_ns if is_gap else None


class _Witness:
    def __init__(self, boot_id: str, first: Segment) -> None:
        self.about = Description()
        self._account = Account(boot_id, first.time_ns, first.time_ns)
        self._slews, self._hump = SlewFinder(), _Hump()
        self._last: Segment | None = None
        #: The last with a burst at both ends, and the steps since. Lines in holdover only guess.
        self._sampled: Segment | None = None
        self._unsampled_steps_ns = 0
        self._step_since_ns: int | None = None

    def see(self, segment: Segment) -> None:
        last, account = self._last, self._account
        if last and last.status == Status.STEPPED:
            self._see_step(last, segment)
        elif last and (last.epoch, last.end) != (segment.epoch, segment.first):
            account.placed += self._slews.finish()
        if segment.status == Status.STEPPED and self._step_since_ns is None:
            self._step_since_ns = segment.time_ns
        self._last, account.last_ns = segment, segment.end_ns
        if segment.status == Status.HOLDOVER:
            return
        if (sampled := self._sampled) and (sampled.epoch, sampled.end) != (
            segment.epoch,
            segment.first,
        ):
            self._see_break(sampled, segment)
        self._sampled, self._unsampled_steps_ns = segment, 0
        account.watch(segment.time_ns, account.last_ns)
        if segment.status == Status.STEPPED:
            self._hump = _Hump()
            return
        if not self.about.is_lost:
            self._slews.add(self._piece(segment, account.last_ns))
        if isinstance(segment, LongSegment):  # its bound no longer shows where bursts were missed
            self._hump = _Hump()
        elif since_ns := self._hump.ended_by(segment):
            times_ns = since_ns, segment.time_ns, segment.time_ns - since_ns
            self._tell(Happening(Kind.GAP, *times_ns, self.about.clock, is_rough=True))

    def skip(self) -> None:
        """Some segments are not read, which is no gap."""
        self._account.placed += self._slews.finish()
        self._last = self._sampled = self._step_since_ns = None
        self._hump = _Hump()

    def tell_restart(self) -> None:
        time_ns = self._account.last_ns
        self._tell(Happening(Kind.RESTART, time_ns, time_ns, is_doubtful=True))

    def finish(self) -> Account:
        if self._last and self._step_since_ns is not None:
            self._tell(Happening(Kind.STEP, self._step_since_ns, self._last.end_ns))
        self.skip()
        return self._account

    def _tell(self, happening: Happening) -> None:
        self._account.placed.append((happening.time_ns - self._account.stepped_ns, happening))

    def _see_step(self, last: Segment, segment: Segment) -> None:
        """The chain runs on through a step, so the jump after a `stepped` segment is its size."""
        assert self._step_since_ns is not None
        size_ns, times_ns = segment.time_ns - last.end_ns, (self._step_since_ns, last.end_ns)
        if (last.epoch, last.end) != (segment.epoch, segment.first):
            self._tell(Happening(Kind.STEP, *times_ns))
            self._account.placed += self._slews.finish()
        elif segment.status == Status.STEPPED and abs(size_ns) <= ROUNDING_NS:
            return
        else:
            tai_change_s = segment.tai_offset_s - last.tai_offset_s
            kind = kind_of_step(size_ns, last.end_ns, tai_change_s)
            self._tell(Happening(kind, *times_ns, size_ns))
            self._account.stepped_ns += size_ns
            self._unsampled_steps_ns += size_ns
        self._step_since_ns = None

    def _see_break(self, a: Segment, b: Segment) -> None:
        self._hump = _Hump()
        about, since_ns = self.about, a.end_ns + self._unsampled_steps_ns
        apart_ns = b.time_ns - since_ns
        until_ns = max(since_ns, b.time_ns)
        if a.epoch == b.epoch and self._see_hidden_step(a, b, since_ns):
            return
        if apart_ns > LEAST_GAP_NS:
            self._tell(Happening(Kind.GAP, since_ns, until_ns, apart_ns, about.clock))
        if a.epoch == b.epoch or about.is_lost:
            return
        count_ns, wrap = a.rate / RATE_ONE, 2**about.wrap_bits
        expected = round(apart_ns / count_ns) if count_ns else 0
        jump_ns = round(shortest_step(b.first - a.end - expected, wrap) * count_ns)
        # Unseen, the two clocks may have been steered apart.
        doubt_ns = a.bound_ns + b.bound_ns + abs(apart_ns) * SERVO_LIMIT_PPB // 10**9
        if abs(jump_ns) > doubt_ns or (about.is_phc and 0 <= apart_ns <= LEAST_GAP_NS):
            kind = Kind.PHC_STEP if about.is_phc else Kind.RESET
            is_doubtful = not -LEAST_GAP_NS <= apart_ns <= LEAST_GAP_NS
            self._tell(
                Happening(kind, since_ns, until_ns, jump_ns, about.clock, is_doubtful=is_doubtful)
            )
        elif apart_ns <= LEAST_GAP_NS:  # the counter ran on, so it was the timeline that was lost
            self._tell(Happening(Kind.RESTART, since_ns, until_ns, is_doubtful=True))

    def _see_hidden_step(self, a: Segment, b: Segment, since_ns: int) -> bool:
        """Several steps between two bursts leave a short hole. Tell their sum, if it shows."""
        counted_ns = round((b.first - a.end) * a.rate / RATE_ONE)
        size_ns = b.time_ns - since_ns - counted_ns
        doubt_ns = a.bound_ns + b.bound_ns + counted_ns * MAX_RATE_PPB // 10**9
        is_short = 0 < counted_ns <= LEAST_GAP_NS and a.status != Status.STEPPED
        if is_step := is_short and abs(size_ns) > doubt_ns:
            self._tell(Happening(Kind.STEP, since_ns, since_ns + counted_ns, size_ns))
            self._account.stepped_ns += size_ns
        return is_step

    def _piece(self, segment: Segment, end_ns: int) -> Piece:
        raw_count_ns = 1e6 / self.about.khz / max(1 + segment.drift_ppb / 1e9, 1e-9)
        return Piece(
            segment.time_ns - self._account.stepped_ns,
            segment.time_ns,
            end_ns,
            round(segment.span * raw_count_ns),
            segment.span * (segment.rate / RATE_ONE - raw_count_ns),
            2 * segment.bound_ns,
            is_thinned=isinstance(segment, LongSegment),
        )


def _is_restart(before: StoredStretch, stretch: StoredStretch) -> bool:
    """Whether a run begins where the last ended, for none of a writer's own reasons."""
    a, b = before.runs[-1], stretch.runs[0]
    return (
        (a.last.epoch, a.last.end, a.origin) == (b.first.epoch, b.first.first, b.origin)
        and a.last.time_ns // NS_PER_DAY == b.first.time_ns // NS_PER_DAY
        and not (a.description.is_phc and a.last.status == Status.STEPPED)
        and a.is_thinned == b.is_thinned
        and b.description.tick_ns <= a.description.tick_ns
        and b.description.addresses == a.description.addresses
        and not (b.notes.epochs and b.length == 1)  # an export ends each epoch so
    )


def _segments(stretch: StoredStretch, span_ns: range, warn: Warn) -> Iterator[Segment | None]:
    """At least its ends, and all that touch the span. None stands for those that are left out."""
    is_touched = False
    for run in stretch.runs:
        for part, is_wanted in _parts(run, span_ns):
            if len(stretch.runs) > 1:
                is_touched |= is_wanted
            else:
                yield from part.segments(warn) if is_wanted else _ends(part.first, part.last)
    if len(stretch.runs) > 1:
        yield from stretch.segments(warn) if is_touched else _ends(stretch.first, stretch.last)


def _ends(first: Segment, last: Segment) -> list[Segment | None]:
    return [first] if first == last else [first, None, last]


def _parts(run: StoredRun, span_ns: range) -> Iterator[tuple[StoredRun, bool]]:
    """The run in parts, each with whether it may touch the span."""
    if not run.may_touch(span_ns):
        yield run, False
        return
    for start in range(0, run.length, _CHUNK_RECORDS):
        offset, length = run.offset + start * RECORD_BYTES, min(_CHUNK_RECORDS, run.length - start)
        data = b""
        with contextlib.suppress(FileNotFoundError), open_for_reading(run.path) as fd:
            data = os.pread(fd, length * RECORD_BYTES, offset)
        ends = data[:RECORD_BYTES], data[(length - 1) * RECORD_BYTES :]
        first = unpack_stored(ends[0]) if start and records.is_segment(ends[0]) else run.first
        if not all(map(records.is_segment, ends)):  # its own reader names the damage
            yield run._replace(offset=offset, length=run.length - start, first=first), True
            return
        last = unpack_stored(ends[1])
        has_step = Status.STEPPED + LONG_KIND * run.is_thinned in data[KIND_OFFSET::RECORD_BYTES]
        is_wanted = has_step or (last.end_ns >= span_ns.start and first.time_ns < span_ns.stop)
        yield run._replace(offset=offset, length=length, first=first, last=last), is_wanted


#: An hour. So many periods are taken as one, if nothing happened in them.
_CHUNK_PERIODS = 360
#: A step has a period of its own, between two polls.
_LONGEST_STEP_NS = 3 * NS_PER_S // 2


class UtcWitness:
    def __init__(self, boot_id: str, first: UtcPeriod) -> None:
        self.account = Account(boot_id, first.since_ns, first.since_ns)
        #: The first period that tells a standing, and the last standing.
        self.opening: UtcPeriod | None = None
        self.sync_status: SyncStatus | None = None
        #: When a source was asked. A restart would show in those times.
        self.asked = Account(boot_id, first.since_ns, first.since_ns)
        self._slews = SlewFinder()
        self._last: UtcPeriod | None = None
        self._rate = 0.0

    def see(self, period: UtcPeriod) -> None:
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
        if period.is_watched or period.sync_status.source == NO_SOURCE:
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

    def _see_gap(self, period: UtcPeriod) -> None:
        if period.length_ns > LEAST_GAP_NS:
            until_ns = period.since_ns + period.length_ns
            gap = Happening(Kind.GAP, period.since_ns, until_ns, period.length_ns)
            self.account.placed.append((period.raw_ns, gap))

    def _see_standing(self, period: UtcPeriod) -> None:
        self.opening = self.opening or period
        if change := change_of(self.sync_status, period):
            self.account.placed.append((period.raw_ns, change))
        self.sync_status = period.sync_status

    def _see_clock(self, period: UtcPeriod) -> None:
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


def change_of(before: SyncStatus | None, period: UtcPeriod) -> Happening | None:
    after = period.sync_status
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


def _condensed(block: PeriodBlock) -> Iterator[UtcPeriod]:
    for start in range(0, block.length, _CHUNK_PERIODS):
        chunk = block.cut(start, start + _CHUNK_PERIODS)
        if chunk.length > 1 and _is_uneventful(chunk):
            yield chunk.period(0)
            yield joined(chunk.period(1), chunk.period(-1))
        else:
            yield from chunk.periods()


def _is_uneventful(block: PeriodBlock) -> bool:
    since_ns, until_ns, lengths_ns = map(block.column, ("since_ns", "until_ns", "length_ns"))
    if len(set(block.label_keys())) > 1 or 0 in lengths_ns or not block.period(0).is_watched:
        return False
    shown_ns = map(operator.sub, until_ns, since_ns)
    rates: list[float] = list(map(operator.truediv, shown_ns, lengths_ns))
    return (max(rates) - min(rates)) * 1e9 < ALLOWANCE_PPB / 2


#: Two witnesses date one step to within this, beyond what each admits to.
_STEP_SLACK_NS = 10**8


class Events(NamedTuple):
    happenings: list[Happening]
    #: The earliest and latest times that the clocks, and the UTC history, hold in or near the span.
    clocks_ns: range | None
    utc_ns: range | None
    #: The UTC source's, if it never changed in the span.
    sync_status: SyncStatus | None


@dataclass
class _Boot:
    #: The best witness of the system clock's rate is first.
    clocks: list[Account] = field(default_factory=list)
    utc: UtcWitness | None = None

    @property
    def accounts(self) -> list[Account]:
        return self.clocks + ([self.utc.account] if self.utc else [])

    @property
    def first_ns(self) -> int:
        return min(account.first_ns for account in self.accounts)

    @property
    def set_first_ns(self) -> int:
        """When it began, by the clock as that was later set."""
        return min(account.first_ns + account.stepped_ns for account in self.accounts)

    @property
    def last_ns(self) -> int:
        return max(account.last_ns for account in self.accounts)


def events(
    devices: Iterable[Sequence[StoredRun]],
    utc: UtcHistory,
    span_ns: range,
    is_one_host: bool,
    warn: Warn,
) -> Events:
    # A slew is known by the rate and the steering around it.
    read_ns = range(span_ns.start - BLOCK_NS, min(span_ns.stop + BLOCK_NS, 2**63))
    by_id: dict[str, _Boot] = collections.defaultdict(_Boot)
    # A PHC is itself steered, which blurs what its segments show of the system clock's rate.
    for runs in sorted(devices, key=lambda runs: runs[-1].description.is_phc):
        for account in accounts_of(runs, read_ns, warn):
            by_id[account.boot_id].clocks.append(account)
    for witness in witnesses_of(utc, read_ns):
        by_id[witness.account.boot_id].utc = witness
    boots = sorted(by_id.values(), key=lambda boot: boot.last_ns)

    found: list[Happening] = []
    earlier, standing = None, None
    for boot in boots:
        has_id = bool(boot.accounts[0].boot_id)
        if earlier and has_id:
            found.append(_reboot(earlier, boot, is_one_host))
        streams = _streams(boot)
        if boot.utc and boot.utc.opening:
            streams[-1][:0] = filter(None, [change_of(standing, boot.utc.opening)])
            standing = boot.utc.sync_status
        found += _within(list(_merged(streams)), span_ns)
        earlier = boot if has_id else earlier
    found = [h for h in found if h.kind != Kind.REBOOT or _touches(h, span_ns)]
    clocks = [account for boot in boots for account in boot.clocks]
    witnesses = [boot.utc for boot in boots if boot.utc]
    is_steady = not any(h.after for w in witnesses for _, h in w.account.placed)
    return Events(
        found,
        _extent(clocks),
        _extent([witness.account for witness in witnesses]),
        standing if is_steady and len({w.sync_status for w in witnesses}) == 1 else None,
    )


def _extent(accounts: Sequence[Account]) -> range | None:
    ends_ns = [
        time_ns
        for account in accounts
        for times_ns in (*account.watched, range(account.first_ns, account.last_ns))
        for time_ns in (times_ns.start, times_ns.stop)
    ]
    return range(min(ends_ns), max(ends_ns) + 1) if ends_ns else None


def _reboot(earlier: _Boot, boot: _Boot, is_one_host: bool) -> Happening:
    down_ns = boot.set_first_ns - earlier.last_ns
    if max(boot.first_ns, boot.set_first_ns) < earlier.last_ns and not is_one_host:
        raise Error(SEVERAL_HOSTS.format(earlier.accounts[0].boot_id, boot.accounts[0].boot_id))
    until_ns = earlier.last_ns + max(down_ns, 0)
    return Happening(Kind.REBOOT, earlier.last_ns, until_ns, down_ns if down_ns >= 0 else None)


def _touches(happening: Happening, span_ns: range) -> bool:
    is_stepped_in = happening.is_step and happening.until_ns + (happening.size_ns or 0) in span_ns
    ends_ns = happening.since_ns, happening.until_ns
    return is_stepped_in or (min(ends_ns) < span_ns.stop and max(ends_ns) >= span_ns.start)


def _within(happenings: list[Happening], span_ns: range) -> list[Happening]:
    """With all that happened while the clock was stepped out of the span."""
    steps = [i for i, h in enumerate(happenings) if h.is_step and _touches(h, span_ns)]
    between = range(steps[0], steps[-1]) if steps else ()
    return [h for i, h in enumerate(happenings) if i in between or _touches(h, span_ns)]


def _streams(boot: _Boot) -> list[list[Happening]]:
    """Each witness's happenings in order, less those that a better witness can judge."""
    utc = boot.utc.account.in_order() if boot.utc else []
    restarts = [happening for happening in utc if happening.kind == Kind.RESTART]
    gaps = [happening for happening in utc if happening.kind == Kind.GAP]
    asked = [boot.utc.asked] if boot.utc else []

    def is_news(happening: Happening, better: Sequence[Account]) -> bool:
        if happening.kind == Kind.SLEW or (happening.is_step and happening.is_doubtful):
            return not _was_watched(happening, better)
        if happening.kind == Kind.RESTART and happening.size_ns is None:
            is_told = any(_overlap(happening, other, LEAST_GAP_NS) for other in restarts)
            return not (is_told or _was_watched(happening, asked))
        is_clocks_gap = happening.kind == Kind.GAP and happening.clock
        return not (is_clocks_gap and any(_is_about(happening, gap) for gap in gaps))

    streams = []
    for number, account in enumerate(boot.accounts):
        streams.append([h for h in account.in_order() if is_news(h, boot.clocks[:number])])
        restarts += [happening for happening in streams[-1] if happening.kind == Kind.RESTART]
    return streams


def _was_watched(happening: Happening, accounts: Sequence[Account]) -> bool:
    """At either end, as a step may put the other among times that the clock never showed."""
    ends_ns = happening.since_ns, happening.until_ns
    return any(ns in times for account in accounts for times in account.watched for ns in ends_ns)


def _overlap(a: Happening, b: Happening, slack_ns: int) -> bool:
    return max(a.since_ns, b.since_ns) - min(a.until_ns, b.until_ns) <= slack_ns


def _is_about(gap: Happening, wider: Happening) -> bool:
    """A clock takes a moment to begin again after the daemon has."""
    assert gap.size_ns and wider.size_ns
    return _overlap(gap, wider, 0) and gap.size_ns <= wider.size_ns + 2 * LEAST_GAP_NS


def _merged(streams: Sequence[list[Happening]]) -> Iterator[Happening]:
    """By time, which rises between steps. All that saw a step pass it together."""
    queues = [collections.deque(stream) for stream in streams]
    while queues := [queue for queue in queues if queue]:
        earliest = min(queues, key=lambda queue: queue[0].time_ns)
        happening = earliest.popleft()
        twins = [happening]
        for queue in queues if happening.is_step else ():
            leading = list(itertools.takewhile(lambda h: not h.is_step, queue))
            if queue is earliest or len(leading) == len(queue):
                continue
            if _overlap(happening, queue[len(leading)], _STEP_SLACK_NS):
                yield from (queue.popleft() for _ in leading)
                twins.append(queue.popleft())
        yield min(twins, key=_vagueness)


def _vagueness(step: Happening) -> tuple[bool, bool, int]:
    return step.size_ns is None, step.is_rough, step.until_ns - step.since_ns
