"""Converts a file's columns through a store, and counts the answers.

The `Log` chooses each stamp's window. This module prepares the stamps for it, moves the answers
onto the timescale that was asked for, and works out why any stamp got no time.

Which store a file's stamps are converted through.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from phcsyncd.answers import Times, joined
from phcsyncd.columns import Column, read_column
from phcsyncd.convert.lanes import Lane, Part, Piece
from phcsyncd.convert.log import Dates, Log, Plan
from phcsyncd.convert.tally import Tally
from phcsyncd.convert.window import When
from phcsyncd.errors import Error, NoSuchClock
from phcsyncd.history.catalogue import History
from phcsyncd.history.runs import Complain
from phcsyncd.locations import PHC_SUFFIX
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.reader import lookup
from phcsyncd.reader.alignment import AlignedStores
from phcsyncd.reader.causes import Answers, Diagnosis, Question
from phcsyncd.reader.history import HistoryStore
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import Store
from phcsyncd.stamps import unpack
from phcsyncd.status import Status

#: Takes a clock's name.
OpenStore = Callable[[str], Store]


def store_opener(history_paths: Sequence[str], runtime_dir: str, complain: Complain) -> OpenStore:
    """It gives the same store for the same name."""
    if not history_paths:
        return cache(lambda name: SharedStore(name, runtime_dir))
    history = History(history_paths, complain)
    return cache(lambda name: HistoryStore(history, name, complain))


def aligned_opener(stores: AlignedStores) -> OpenStore:
    """It gives the same store for each of a clock's names."""
    open_store = cache(stores.store)
    return lambda name: open_store(stores.names.resolve(name))


def store_for(open_store: OpenStore, name: str, is_packed: bool) -> Store:
    store = open_store(name)

    def beside(other: str) -> Store:
        """In a history, the PHC of a bare name might be another host's."""
        return open_store(other) if other == store.name or store.aligned else store.phc()

    if is_packed:
        return beside(phc_name(store.name, lambda other: beside(other).is_phc()))
    return store


def phc_name(name: str, is_phc: Callable[[str], bool]) -> str:
    """A packed stamp is PHC time, so it belongs to the NIC's other clock."""
    if is_phc(name):
        return name
    with contextlib.suppress(NoSuchClock):
        if is_phc(name + PHC_SUFFIX):
            return name + PHC_SUFFIX
    raise Error(
        f"a packed stamp is PHC time, but {name} counts cycles and has no {PHC_SUFFIX} clock"
    )


class Conversion(NamedTuple):
    """How one input's stamps are to be read, and their times given."""

    when: When = When()
    to: str = "realtime"
    is_packed: bool = False
    #: These say when the file was last written and when it was created, if they can.
    written_ns: Callable[[], int | None] = lambda: None
    created_ns: Callable[[], int | None] = lambda: None
    plan: Plan = Plan()
    #: Is given each Log that is made, which must be finished once the input has ended.
    on_log: Callable[[Log], None] = lambda log: None

    def new_log(self, tally: Tally) -> Log:
        log = Log(self.when, Dates(self.written_ns, self.created_ns), self.plan, tally)
        self.on_log(log)
        return log


class Converter:
    """Converts the stamps of one clock in one column or interface."""

    def __init__(self, store: Store, how: Conversion, tally: Tally) -> None:
        self._store, self._how, self._tally = store, how, tally
        self._counts_time = store.is_phc() and not how.is_packed
        self._lane = lane = Lane(store)
        self._diagnosis = Diagnosis.over(store, lambda: lane.coverage)

    def prepare(self, column: Column, rows: "Integers | None") -> tuple[Part, bytearray]:
        """Return the stamps as the clock counts them, and the mask of cells that hold none."""
        column = column.for_clock(self._counts_time)
        self._tally.note(*column.reasons)
        mask = bytearray(column.mask or len(column.values))
        if self._how.is_packed:
            column = read_column(column.values, unpack, column.where)
            self._tally.note(*column.reasons)
            bulk.overlay(mask, column.mask)
        return Part(self._lane, memoryview(column.values), column.where, rows), mask

    def answer(self, part: Part, mask: bytearray, pieces: Sequence[Piece]) -> Times:
        stamps, to = part.stamps, self._how.to
        found, causes = [], bytearray()
        for begin, end, window, plain in pieces:
            its, times = stamps[begin:end], plain
            if to != "realtime":
                times = lookup.convert_in(self._store, its, window, to)
            bulk.overlay(times.status, memoryview(mask)[begin:end])
            question = Question(window, to, is_followed=self._lane.is_followed)
            causes += self._diagnosis.causes(its, Answers(times, plain), question)
            found.append(times)
        times = found[0] if len(found) == 1 else joined(found)
        self._tally.add(statuses := times.status.tobytes())
        if (row := statuses.find(Status.UNALIGNED)) >= 0:
            place = f"{part.where(row)}, on {self._store.name}"
            self._tally.add_unaligned(place, self._diagnosis.why_unaligned(stamps[row]))
        self._tally.add_causes(causes, stamps, part.where)
        return times


class Stamps(NamedTuple):
    """One converter's share of a batch."""

    converter: Converter
    column: Column
    #: The batch's row of each stamp, rising. None if every row has one.
    rows: "Integers | None" = None


def convert_batch(log: Log, shares: Sequence[Stamps]) -> list[Times]:
    """Convert all the stamps of a batch together, since each row's time bears on the next one's."""
    prepared = [share.converter.prepare(share.column, share.rows) for share in shares]
    pieces = log.convert([part for part, _ in prepared])
    return [
        share.converter.answer(part, mask, its)
        for share, (part, mask), its in zip(shares, prepared, pieces, strict=True)
    ]
