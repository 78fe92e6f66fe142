"""What travels between a file's codec and a clock: uint64 columns with a mask."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from phcsyncd.errors import InvalidStamp
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.stamps import Dotted, not_a_count
from phcsyncd.status import STATUS_WORDS

#: Two more statuses, for cells that hold no stamp. They exist only in files.
BLANK, INVALID = 254, 255
#: And two for a message: its delay's interval is only assumed, or it arrived before it left.
ASSUMED, IMPOSSIBLE = 251, 252
WORDS = STATUS_WORDS | {BLANK: "blank", INVALID: "invalid"}
DELAY_WORDS = WORDS | {ASSUMED: "assumed", IMPOSSIBLE: "impossible"}
#: Masks a value that was written as a time, until it is known whether its clock counts time.
DOTTED = 253
#: The same with under nine decimal places, whose number is added to this. Such a value is invalid
#: unless its reader calls `with_short_times`, and widens its bound.
SHORT = 240
_SHORT_MASKS = bytes(range(SHORT + 1, SHORT + 9))
#: Only this many faults are explained. The rest are counted.
MAX_REASONS = 5

_SHORT_TIME = (
    "it is a float, and may have been rounded; take the whole number from the original log, "
    "or for a PHC's time give its .phc clock and all nine decimal places"
)

_Cell = TypeVar("_Cell")


class Column(NamedTuple):
    #: 0 where blank or invalid.
    values: Integers
    #: Takes an index into `values`, and says where that row is in its file: "line 7".
    where: Callable[[int], str]
    #: A byte a row: 0, BLANK, INVALID, DOTTED or SHORT. It may be empty if all would be 0.
    mask: bytes = b""
    #: What is wrong with the first few invalid cells.
    reasons: Sequence[str] = ()

    @classmethod
    def empty(cls) -> "Column":
        return cls(array("Q"), lambda row: "")

    def take(self, rows: Integers) -> "Column":
        mask = self.mask and bulk.take(self.mask, rows).tobytes()
        return Column(
            bulk.take(self.values, rows), lambda i: self.where(rows[i]), mask, self.reasons
        )

    def rejoined(self, parts: Sequence["Column"], places: Integers) -> "Column":
        """Undo a split by `take`. `places` says where each row lies among the parts' rows."""
        values = bulk.view(b"".join(part.values for part in parts), "Q")
        mask = b"".join(part.mask or bytes(len(part.values)) for part in parts)
        reasons = list(dict.fromkeys(reason for part in parts for reason in part.reasons))
        return Column(
            bulk.take(values, places), self.where, bulk.take(mask, places).tobytes(), reasons
        )

    def with_short_times(self) -> tuple["Column", dict[int, int]]:
        """Make the SHORT rows DOTTED. Also return the number of decimal places of each."""
        if not any(map(self.mask.__contains__, _SHORT_MASKS)):
            return self, {}
        places = {row: byte - SHORT for row, byte in enumerate(self.mask) if byte in _SHORT_MASKS}
        as_dotted = bytes.maketrans(_SHORT_MASKS, bytes([DOTTED]) * len(_SHORT_MASKS))
        return self._replace(mask=self.mask.translate(as_dotted)), places

    def without_short_times(self) -> "Column":
        rows = list(self.with_short_times()[1])
        return self.without(rows, lambda _: _SHORT_TIME) if rows else self

    def for_clock(self, counts_time: bool) -> "Column":
        """With no row left DOTTED or SHORT."""
        if (column := self.without_short_times()) is not self:
            return column.for_clock(counts_time)
        if DOTTED not in self.mask:
            return self
        if counts_time:
            return self._replace(mask=self.mask.replace(bytes([DOTTED]), bytes(1)))
        return self.without(list(rows_with(DOTTED, self.mask)), not_a_count)

    def without(self, rows: Sequence[int], why: Callable[[int], str]) -> "Column":
        """Make some rows invalid. `why` takes the value of one."""
        values, mask = array("Q", bytes(self.values)), bytearray(self.mask or len(self.values))
        reasons = [f"{self.where(row)}: {why(values[row])}" for row in islice(rows, MAX_REASONS)]
        for row in rows:
            values[row], mask[row] = 0, INVALID
        return Column(values, self.where, bytes(mask), [*self.reasons, *reasons])


def rows_with(byte: int, mask: bytes | bytearray) -> Iterator[int]:
    return (match.start() for match in re.finditer(re.escape(bytes([byte])), mask))


def unsigned(column: Column) -> Column:
    """For one whose values were stored as int64."""
    signed = bulk.view(memoryview(column.values).cast("B"), "q")
    column = column._replace(values=bulk.view(signed.cast("B"), "Q"))
    if bulk.outline(signed, 0).least >= 0:
        return column
    negative = [row for row, value in enumerate(signed) if value < 0]
    return column.without(negative, lambda v: f"{v - 2**64} is negative; store stamps as unsigned")


def read_column(
    cells: Sequence[_Cell], read: Callable[[_Cell], int | None], where: Callable[[int], str]
) -> Column:
    """`read` returns None for a blank cell, and raises InvalidStamp for an invalid one."""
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
            if isinstance(value, Dotted):
                mask[row] = DOTTED if value.places == 9 else SHORT + value.places
            elif value is None:
                mask[row] = BLANK
    return Column(values, where, bytes(mask), reasons)
