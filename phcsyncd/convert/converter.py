"""Converts a file's columns through a store."""

from functools import partial
from typing import NamedTuple

from phcsyncd.answers import Times
from phcsyncd.clock.lookup import Follower, convert_one
from phcsyncd.clock.store import Store
from phcsyncd.columns import Column, read_column
from phcsyncd.convert.tally import Tally
from phcsyncd.stamps import byte_order_hint, unpack
from phcsyncd.status import Status


class Conversion(NamedTuple):
    """How stamps are to be read, and their times given."""

    near_ns: int | None = None
    to: str = "realtime"
    is_packed: bool = False


class Converter:
    """One column's or interface's stamps, in the file's order: each is sought near the last."""

    def __init__(self, store: Store, how: Conversion, tally: Tally) -> None:
        self._store, self._how, self._tally = store, how, tally
        self._follower = Follower(store, how.near_ns, how.to)
        self._has_probed = False

    def convert(self, column: Column) -> Times:
        self._tally.note(*column.reasons)
        masked = column.masked()
        if self._how.is_packed:
            column = read_column(column.values, unpack, column.where)
            self._tally.note(*column.reasons)
            masked |= column.masked()
        times = self._follower.convert(memoryview(column.values))
        for row, status in masked.items():
            times.status[row] = status
        statuses = times.status.tobytes()
        self._tally.add(statuses)
        if not self._has_probed and (row := statuses.find(Status.OUT_OF_RANGE)) >= 0:
            self._has_probed = True
            probe = partial(convert_one, self._store, near_ns=self._how.near_ns)
            if hint := byte_order_hint(column.values[row], Status.OUT_OF_RANGE, probe):
                self._tally.note(f"{column.where(row)}: {hint}")
        return times
