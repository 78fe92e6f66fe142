"""Columns of stamps, as they pass from a file's codec to the clock that converts them.

A codec reads each batch of cells into a `Column`: a buffer of uint64 values, with a mask that marks
the cells that are not plain stamps. A bad cell does not raise an error. It is masked, so that the
rest of the file is still converted and the cell's row gets the status `invalid`.

A codec knows nothing about clocks, so it cannot tell whether `12.000000345` is a valid stamp. It
marks such a value in the mask, and `Column.for_clock` later accepts or rejects it.
"""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from phcsyncd.errors import InvalidStamp
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.stamps import DottedTime, IsoTime, explain_time_is_not_count
from phcsyncd.status import STATUS_WORDS

#: Two extra statuses, used only in files, for a cell that is empty or does not hold a stamp.
BLANK, INVALID = 254, 255
#: Two extra statuses for a message between hosts. Its delay's interval rests on an assumption, or
#: the message would have arrived before it was sent.
ASSUMED, IMPOSSIBLE = 251, 252
#: The word that output files use for each status of a stamp, and for each status of a delay.
WORDS = STATUS_WORDS | {BLANK: "blank", INVALID: "invalid"}
DELAY_WORDS = WORDS | {ASSUMED: "assumed", IMPOSSIBLE: "impossible"}
#: The mask of a value that was written as seconds with nine decimal places. It lasts until
#: `for_clock` learns whether the clock counts time.
DOTTED = 253
#: A value with 1 to 8 decimal places has the mask SHORT plus that number. It may have been rounded,
#: so it is invalid unless the caller accepts it through `with_short_times` and widens its bound.
SHORT = 240
#: A value that was written as a date has the mask DATED plus its 0 to 9 decimal places.
DATED = 224
#: The number of decimal places that each mask of a time stands for.
_PLACES = {DOTTED: 9} | {SHORT + n: n for n in range(1, 9)} | {DATED + n: n for n in range(10)}
_DATES = bytes(range(DATED, DATED + 10))
#: How many invalid cells get a message of their own. The rest are only counted.
MAX_REASONS = 5

_SHORT_TIME = (
    "it is a float, and may have been rounded; take the whole number from the original log, "
    "or for a PHC's time give its .phc clock and all nine decimal places"
)

_SHORT_DATE = "it has under nine decimal places, and all nine are needed here"

_Cell = TypeVar("_Cell")


class Column(NamedTuple):
    """A batch of stamps from one column of a file, with the means to report the bad cells."""

    #: The stamps, with 0 for each blank or invalid cell.
    values: Integers
    #: Maps an index into `values` to that row's place in its file, such as "line 7".
    where: Callable[[int], str]
    #: One byte for each row: 0 for a plain stamp, or BLANK, INVALID, DOTTED, or SHORT or DATED plus
    #: a number of decimal places. The mask may be empty if every byte would be 0.
    mask: bytes = b""
    #: Messages that say what is wrong with the first few invalid cells.
    reasons: Sequence[str] = ()

    @classmethod
    def empty(cls) -> "Column":
        return cls(array("Q"), lambda row: "")

    def take(self, rows: Integers) -> "Column":
        """Return the given rows as a new column, which still reports their original places."""
        mask = self.mask and bulk.take(self.mask, rows).tobytes()
        return Column(
            bulk.take(self.values, rows), lambda i: self.where(rows[i]), mask, self.reasons
        )

    def rejoined(self, parts: Sequence["Column"], inverse_order: Integers) -> "Column":
        """Reassemble this column from the parts that `take` split it into.

        `inverse_order` gives each row's index in the concatenation of the parts.
        """
        values = bulk.view(b"".join(part.values for part in parts), "Q")
        mask = b"".join(part.mask or bytes(len(part.values)) for part in parts)
        reasons = list(dict.fromkeys(reason for part in parts for reason in part.reasons))
        return Column(
            bulk.take(values, inverse_order),
            self.where,
            bulk.take(mask, inverse_order).tobytes(),
            reasons,
        )

    def places(self) -> dict[int, int]:
        """Return the masks of the times that the column has, each with its decimal places."""
        return {byte: count for byte, count in _PLACES.items() if byte in self.mask}

    def with_short_times(self) -> "Column":
        """Accept every time, however few decimal places it has, by marking it DOTTED."""
        times = bytes(self.places())
        as_dotted = bytes.maketrans(times, bytes([DOTTED]) * len(times))
        return self._replace(mask=self.mask.translate(as_dotted)) if times else self

    def without_short_times(self) -> "Column":
        """Make invalid each time that has under nine decimal places, and mark the rest DOTTED."""
        short = bytes(byte for byte, count in self.places().items() if count < 9)
        column = self.without_masks(short.translate(None, _DATES), lambda _: _SHORT_TIME)
        return column.without_masks(short, lambda _: _SHORT_DATE).with_short_times()

    def without_seconds(self, why: str) -> "Column":
        """Make invalid each time that was written as seconds with a dot, and not as a date."""
        return self.without_masks(bytes(self.places()).translate(None, _DATES), lambda _: why)

    def for_clock(self, counts_time: bool) -> "Column":
        """Return the column with each time either accepted or made invalid.

        A time becomes a plain stamp if it has nine decimal places and the clock counts time.
        """
        if not self.places():
            return self
        if counts_time:
            column = self.without_short_times()
            return column._replace(mask=column.mask.replace(bytes([DOTTED]), bytes(1)))
        column = self.without_masks(_DATES, lambda ns: explain_time_is_not_count(IsoTime(ns)))
        return column.without_short_times().without_masks(
            bytes([DOTTED]), explain_time_is_not_count
        )

    def in_ns(self, unit_ns: int, is_packed: bool, why: Callable[[int], str]) -> "Column":
        """Multiply the plain stamps by their unit, or unpack them.

        A value that overflows, or is not packed, becomes invalid. `why` turns it into its message.
        """
        values, faults = bulk.stamps_as_ns(self.values, self.mask, unit_ns, is_packed)
        rows = list(rows_with(INVALID, faults))
        column = self.with_invalid_rows(rows, why) if rows else self
        return column._replace(values=bulk.view(values, "Q"))

    def without_masks(self, masks: bytes, why: Callable[[int], str]) -> "Column":
        """Return the column with the rows that have any of these masks made invalid."""
        rows = sorted(row for byte in masks for row in rows_with(byte, self.mask))
        return self.with_invalid_rows(rows, why) if rows else self

    def with_invalid_rows(self, rows: Sequence[int], why: Callable[[int], str]) -> "Column":
        """Return a copy with `rows` made invalid. `why` turns a row's value into its message."""
        values, mask = array("Q", bytes(self.values)), bytearray(self.mask or len(self.values))
        reasons = [f"{self.where(row)}: {why(values[row])}" for row in islice(rows, MAX_REASONS)]
        for row in rows:
            values[row], mask[row] = 0, INVALID
        return Column(values, self.where, bytes(mask), [*self.reasons, *reasons])


def rows_with(byte: int, mask: bytes | bytearray) -> Iterator[int]:
    """Yield the index of each row whose mask equals `byte`."""
    return (match.start() for match in re.finditer(re.escape(bytes([byte])), mask))


def unsigned(column: Column) -> Column:
    """Reinterpret a column of int64 values as uint64, and make the negative values invalid."""
    signed = bulk.view(memoryview(column.values).cast("B"), "q")
    column = column._replace(values=bulk.view(signed.cast("B"), "Q"))
    if bulk.column_statistics(signed, 0).least >= 0:
        return column
    negative = [row for row, value in enumerate(signed) if value < 0]
    return column.with_invalid_rows(
        negative, lambda v: f"{v - 2**64} is negative; store stamps as unsigned"
    )


def read_column(
    cells: Sequence[_Cell],
    read: Callable[[_Cell], int | None],
    where: Callable[[int], str],
    parsed: tuple[bytearray, bytearray] | None = None,
) -> Column:
    """Build a column by calling `read` on each cell.

    `read` must return None for a blank cell, and raise InvalidStamp for an invalid one. If `parsed`
    is what `bulk.read_stamps` made of the cells, only those that it marked INVALID are read.
    """
    data, mask = parsed or (bytearray(8 * len(cells)), bytearray([INVALID]) * len(cells))
    values, reasons, invalid = bulk.view(data, "Q"), list[str](), set[_Cell]()
    for row in rows_with(INVALID, bytes(mask)):
        # A mark such as NA may fill much of a column, so it is examined only until it is explained.
        if len(reasons) == MAX_REASONS and cells[row] in invalid:
            continue
        try:
            value = read(cells[row])
        except InvalidStamp as error:
            invalid.add(cells[row])
            if len(reasons) < MAX_REASONS:
                reasons.append(f"{where(row)}: {error}")
        else:
            values[row], mask[row] = value or 0, _mask_of(value)
    return Column(values, where, bytes(mask), reasons)


def _mask_of(value: int | None) -> int:
    """Return the mask that records how a value was written, or that its cell was blank."""
    if isinstance(value, IsoTime):
        return DATED + value.places
    if isinstance(value, DottedTime):
        return DOTTED if value.places == 9 else SHORT + value.places
    return BLANK if value is None else 0
