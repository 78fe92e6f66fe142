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
from phcsyncd.stamps import DottedTime, explain_time_is_not_count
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
_SHORT_MASKS = bytes(range(SHORT + 1, SHORT + 9))
#: How many invalid cells get a message of their own. The rest are only counted.
MAX_REASONS = 5

_SHORT_TIME = (
    "it is a float, and may have been rounded; take the whole number from the original log, "
    "or for a PHC's time give its .phc clock and all nine decimal places"
)

_Cell = TypeVar("_Cell")


class Column(NamedTuple):
    """A batch of stamps from one column of a file, with the means to report the bad cells."""

    #: The stamps, with 0 for each blank or invalid cell.
    values: Integers
    #: Maps an index into `values` to that row's place in its file, such as "line 7".
    where: Callable[[int], str]
    #: One byte for each row: 0 for a plain stamp, or BLANK, INVALID, DOTTED or SHORT plus a number
    #: of decimal places. The mask may be empty if every byte would be 0.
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

    def with_short_times(self) -> tuple["Column", dict[int, int]]:
        """Accept the times that have fewer than nine decimal places, by marking them DOTTED.

        Return the new column, and the number of decimal places in each such row.
        """
        if not any(map(self.mask.__contains__, _SHORT_MASKS)):
            return self, {}
        decimals = {row: byte - SHORT for row, byte in enumerate(self.mask) if byte in _SHORT_MASKS}
        as_dotted = bytes.maketrans(_SHORT_MASKS, bytes([DOTTED]) * len(_SHORT_MASKS))
        return self._replace(mask=self.mask.translate(as_dotted)), decimals

    def without_short_times(self) -> "Column":
        """Return the column with each time that has fewer than nine decimal places made invalid."""
        rows = list(self.with_short_times()[1])
        return self.with_invalid_rows(rows, lambda _: _SHORT_TIME) if rows else self

    def for_clock(self, counts_time: bool) -> "Column":
        """Return the column with each DOTTED or SHORT row either accepted or made invalid.

        DOTTED rows become plain stamps if the clock counts time. SHORT rows are always invalid.
        """
        if (column := self.without_short_times()) is not self:
            return column.for_clock(counts_time)
        if DOTTED not in self.mask:
            return self
        if counts_time:
            return self._replace(mask=self.mask.replace(bytes([DOTTED]), bytes(1)))
        return self.with_invalid_rows(list(rows_with(DOTTED, self.mask)), explain_time_is_not_count)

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
    cells: Sequence[_Cell], read: Callable[[_Cell], int | None], where: Callable[[int], str]
) -> Column:
    """Build a column by calling `read` on each cell.

    `read` must return None for a blank cell, and raise InvalidStamp for an invalid one.
    """
    values, mask = array("Q", bytes(8 * len(cells))), bytearray(len(cells))
    reasons: list[str] = []
    for row, cell in enumerate(cells):
        try:
            value = read(cell)
        except InvalidStamp as error:
            mask[row] = INVALID
            if len(reasons) < MAX_REASONS:
                reasons.append(f"{where(row)}: {error}")
        else:
            values[row] = value or 0
            if isinstance(value, DottedTime):
                mask[row] = DOTTED if value.places == 9 else SHORT + value.places
            elif value is None:
                mask[row] = BLANK
    return Column(values, where, bytes(mask), reasons)
