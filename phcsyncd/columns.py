"""What travels between a file's codec and a clock: uint64 columns with a mask."""

import re
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from phcsyncd.errors import InvalidStamp
from phcsyncd.status import STATUS_WORDS

#: Two more statuses, for cells that hold no stamp. They exist only in files.
BLANK, INVALID = 254, 255
WORDS = STATUS_WORDS | {BLANK: "blank", INVALID: "invalid"}
#: Only this many faults are explained. The rest are counted.
MAX_REASONS = 5

_Cell = TypeVar("_Cell")


class Column(NamedTuple):
    #: 0 where masked.
    values: "array[int]"
    #: Takes an index into `values`, and says where that row is in its file: "line 7".
    where: Callable[[int], str]
    #: A byte a row: 0, BLANK or INVALID. It may be empty if all would be 0.
    mask: bytes = b""
    #: What is wrong with the first few invalid cells.
    reasons: Sequence[str] = ()

    @classmethod
    def empty(cls) -> "Column":
        return cls(array("Q"), lambda row: "")

    def masked(self) -> dict[int, int]:
        """The status of each row that holds no value."""
        return {row.start(): ord(row.group()) for row in re.finditer(rb"[^\0]", self.mask)}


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
            values[row], mask[row] = (0, BLANK) if value is None else (value, 0)
    return Column(values, where, bytes(mask), reasons)
