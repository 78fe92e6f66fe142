"""What one clock's segments show of steps, slews, resets, restarts and gaps."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise

from phcsyncd.analysis.happening import ROUNDING_NS, Account, Happening, Kind, kind_of_step
from phcsyncd.analysis.slews import ALLOWANCE_PPB, Piece, SlewFinder
from phcsyncd.analysis.survey import LEAST_GAP_NS
from phcsyncd.history import records
from phcsyncd.history.epochs import Stretch, epochs_of
from phcsyncd.history.long_segment import KIND_OFFSET, LONG_KIND, LongSegment, unpack_stored
from phcsyncd.history.records import RECORD_BYTES, Description
from phcsyncd.history.stored_run import NS_PER_DAY, Complain, Run, opened
from phcsyncd.model.burst import MAX_RATE_PPB, SERVO_LIMIT_PPB
from phcsyncd.model.model import MAX_GAP_NS
from phcsyncd.model.segment import RATE_ONE, Segment
from phcsyncd.status import Status

#: About 25 minutes of a clock. So many records are read, or passed over, together.
_CHUNK_RECORDS = 4096
#: One bound is well above another if it is this many times as wide.
_HUMP_FACTOR = 2
#: Where bursts are a second apart, a sharp change of rate widens the bound for nearly this long.
_LEAST_HUMP_NS = 5 * 10**9


def accounts_of(runs: Sequence[Run], span_ns: range, complain: Complain) -> list[Account]:
    """One for each boot of one device. Outside the span they hold only what runs' ends show."""
    boots: dict[str, list[Stretch]] = {}
    boot_id = ""
    for stretch in (stretch for epoch in epochs_of(runs) for stretch in epoch.stretches):
        boot_id = stretch.runs[0].description.boot_id or boot_id
        boots.setdefault(boot_id, []).append(stretch)
    return [_account(boot_id, own, span_ns, complain) for boot_id, own in boots.items()]


def _account(boot_id: str, stretches: list[Stretch], span_ns: range, complain: Complain) -> Account:
    # After a step back a later epoch may have the earlier times, but their numbers still rise.
    stretches.sort(key=lambda stretch: stretch.first.epoch)
    witness = _Witness(boot_id, stretches[0].first)
    for before, stretch in pairwise([None, *stretches]):
        assert stretch
        witness.about = stretch.runs[0].description
        if before and _is_restart(before, stretch):
            witness.tell_restart()
        for segment in _segments(stretch, span_ns, complain):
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
        jump_ns = round(((b.first - a.end - expected + wrap // 2) % wrap - wrap // 2) * count_ns)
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


def _is_restart(before: Stretch, stretch: Stretch) -> bool:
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


def _segments(stretch: Stretch, span_ns: range, complain: Complain) -> Iterator[Segment | None]:
    """At least its ends, and all that touch the span. None stands for those that are left out."""
    is_touched = False
    for run in stretch.runs:
        for part, is_wanted in _parts(run, span_ns):
            if len(stretch.runs) > 1:
                is_touched |= is_wanted
            else:
                yield from part.segments(complain) if is_wanted else _ends(part.first, part.last)
    if len(stretch.runs) > 1:
        yield from stretch.segments(complain) if is_touched else _ends(stretch.first, stretch.last)


def _ends(first: Segment, last: Segment) -> list[Segment | None]:
    return [first] if first == last else [first, None, last]


def _parts(run: Run, span_ns: range) -> Iterator[tuple[Run, bool]]:
    """The run in parts, each with whether it may touch the span."""
    if not run.may_touch(span_ns):
        yield run, False
        return
    for start in range(0, run.length, _CHUNK_RECORDS):
        offset, length = run.offset + start * RECORD_BYTES, min(_CHUNK_RECORDS, run.length - start)
        data = b""
        with contextlib.suppress(FileNotFoundError), opened(run.path) as fd:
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
