"""Converts a file's columns through a store."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times, no_time, put
from phcsyncd.clock import lookup
from phcsyncd.clock.causes import Diagnosis, Question
from phcsyncd.clock.coverage import Coverage, coverage_of
from phcsyncd.clock.store import Store
from phcsyncd.columns import Column, read_column
from phcsyncd.convert import near, wraps
from phcsyncd.convert.follower import LogFollower
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.native import bulk
from phcsyncd.stamps import unpack
from phcsyncd.status import Cause, Status


class Conversion(NamedTuple):
    """How stamps are to be read, and their times given."""

    near_ns: int | None = None
    to: str = "realtime"
    is_packed: bool = False
    within_ns: int | None = None
    #: Says when the file was last written, if it can.
    written_ns: Callable[[], int | None] = lambda: None
    #: Other files begin near `near_ns` too.
    is_one_of_several: bool = False


class Converter:
    """One column's or interface's stamps, in the file's order: each is sought near the last.

    It raises an Error on finding that the times so far are of the wrong wrap. While that may
    still happen it is among the tally's doubters.
    """

    def __init__(self, store: Store, how: Conversion, tally: Tally) -> None:
        self._store, self._how, self._tally = store, how, tally
        self._coverage = coverage_of(store)
        self._counts_time = store.is_phc() and not how.is_packed
        question = Question(how.near_ns, how.within_ns, how.to)
        self._follower = LogFollower(store, question, self._coverage)
        plain = partial(lookup.convert, store, near_ns=how.near_ns)
        self._diagnosis = Diagnosis(question, self._fresh_coverage, plain, follows=True)
        self._latest_wrap, self._turns = wraps.LatestWrapCheck(tally), wraps.TurnsCheck(tally)
        self._followed = None
        if how.near_ns is not None:
            self._followed = near.FollowedCheck(how.near_ns, how.within_ns is not None, tally)
        self._pace, self._has_times = wraps.Pace(), False

    def convert(self, column: Column, beside: Sequence[Column] = ()) -> Times:
        """`beside` are the same rows' columns on this clock, which show a sparse one its wrap."""
        others = [other for other in beside if other is not column] if self._followed else []
        column = column.for_clock(self._counts_time)
        self._tally.note(*column.reasons)
        mask = bytearray(column.mask or len(column.values))
        # A stamp that was lent is followed like any other, and its answer then taken away.
        column, lent_rows = _filled_from([c.for_clock(self._counts_time) for c in others], column)
        unanswered = {row: mask[row] or Status.OUT_OF_RANGE for row in lent_rows}
        for row in lent_rows:
            mask[row] = 0
        if self._how.is_packed:
            column = read_column(column.values, unpack, column.where)
            self._tally.note(*column.reasons)
            bulk.overlay(mask, column.mask)
        stamps = memoryview(column.values)
        times, plain = answers = self._follower.convert(stamps)
        bulk.overlay(times.status, mask)
        causes = self._diagnosis.causes(stamps, answers)
        if stamps:
            self._check(wraps.Rows(stamps, plain, causes, column.where))
        for row, status in unanswered.items():
            put(times, row, no_time(status))
            causes[row] = Cause.ZERO if status == Status.OUT_OF_RANGE else 0
        self._tally.add(statuses := times.status.tobytes())
        if (row := statuses.find(Status.UNALIGNED)) >= 0:
            place = f"{column.where(row)}, on {self._store.name}"
            self._tally.add_unaligned(place, self._diagnosis.why_unaligned(stamps[row]))
        self._tally.add_causes(causes, stamps, column.where)
        return times

    def _fresh_coverage(self) -> Coverage:
        if self._coverage.is_live:
            self._coverage = coverage_of(self._store)
        return self._coverage

    def _check(self, rows: wraps.Rows) -> None:
        coverage, timed = self._fresh_coverage(), bulk.outline(rows.plain.time_ns, NO_TIME)
        latest_ns = timed.most if timed.present else NO_TIME
        self._has_times |= latest_ns != NO_TIME
        is_in_doubt = coverage.is_live and coverage.has_wrapped()
        if self._followed:
            self._followed.add(rows, coverage, self._follower)
        elif is_in_doubt:
            self._latest_wrap.add(rows, coverage, self._has_times)
        elif coverage.can_wrap and not coverage.is_live:
            self._turns.add(rows, coverage, self._has_times)
        self._check_file_date(rows, latest_ns, coverage)
        if self._followed and self._how.is_one_of_several and self._how.within_ns is None:
            near.warn_of_several(coverage, self._tally)
        if is_in_doubt and not self._pace.is_kept(latest_ns):
            self._tally.doubters.add(self)
        else:
            self._tally.doubters.discard(self)
            self._latest_wrap.forget()

    def _check_file_date(self, rows: wraps.Rows, latest_ns: int, coverage: Coverage) -> None:
        written_ns = self._how.written_ns() if coverage.has_dates else None
        if written_ns and (text := wraps.check_file_date(rows, latest_ns, written_ns, coverage)):
            if coverage.is_live:
                raise Error(text)
            self._tally.warn("file date", text)  # the file may have been dated by another host


class OneClock:
    """The columns of a table that share a clock."""

    def __init__(self, store: Store, how: Conversion, tally: Tally) -> None:
        self.store = store
        self._converters: dict[int, Converter] = defaultdict(lambda: Converter(store, how, tally))

    def convert(self, columns: Sequence[Column]) -> list[Times]:
        return [self._converters[i].convert(column, columns) for i, column in enumerate(columns)]


def _filled_from(others: Sequence[Column], column: Column) -> tuple[Column, list[int]]:
    """Lend each row that has no stamp another column's. Return which rows those are."""
    if not others or bulk.outline(column.values, 0).present == len(column.values):
        return column, []
    values, lent_rows = array("Q", bytes(column.values)), []
    for other in (other.values for other in others):
        for row in [row for row, stamp in enumerate(values) if not stamp and other[row]]:
            values[row] = other[row]
            lent_rows.append(row)
    return column._replace(values=values), lent_rows
