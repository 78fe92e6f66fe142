"""What the formats of table share: finding a column, reading its cells, and the cells added."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.columns import WORDS, Column, read_column
from phcsyncd.errors import Error, InvalidStamp
from phcsyncd.formats.input_file import BOM
from phcsyncd.stamps import parse_stamp

TIME_SUFFIX, BOUND_SUFFIX = "_time_ns", "_bound_ns"
SUFFIXES = (TIME_SUFFIX, BOUND_SUFFIX, "_status")
DEFAULT_COLUMN = "stamp"
#: For stamps that came with no header.
DEFAULT_HEADINGS = tuple(DEFAULT_COLUMN + suffix for suffix in ("", *SUFFIXES))
#: A number that has lost a digit is ten times too small. This leaves room for it to have grown.
_CUT_SHORT_RATIO = 5


class Doubt(NamedTuple):
    """Stands for a cell that may not be the one asked for, and is therefore invalid."""

    reason: str


class NoSuchColumn(Error):
    def __init__(
        self, file_name: str, wanted: Sequence[str], found: Sequence[str], cure: str = ""
    ) -> None:
        names = ", ".join(name[:40] for name in found[:20]) or "none"
        what = f"has no column {' and '.join(map(repr, wanted))}" if wanted else "needs --column"
        super().__init__(f"{file_name} {what}; its columns are: {names}{cure}")


def find_column(wanted: str, names: Sequence[str], file_name: str) -> int | None:
    """An exact match, or else one that differs only in letter case or spacing."""
    found = [i for i, name in enumerate(names) if name.strip() == wanted.strip()]
    found = found or [i for i, name in enumerate(names) if loosely(name) == loosely(wanted)]
    if len(found) > 1:
        raise Error(f"{file_name} has {len(found)} columns named {wanted!r}; rename all but one")
    return found[0] if found else None


def already_converted(file_name: str, column: str) -> Error:
    return Error(f"{file_name} already has a column {column!r}; convert the original file")


def is_cut_short(number: int, expected: int) -> bool:
    """For the number in which a file ends, with no newline after it."""
    return 0 < number * _CUT_SHORT_RATIO < expected


def parse_cells(
    cells: Sequence[str | Doubt], where: Callable[[int], str], readable: Callable[[str], str] = str
) -> Column:
    with suppress(TypeError, ValueError, OverflowError):
        texts = cast(Sequence[str], cells)  # a Doubt raises TypeError
        joined = "".join(texts)
        if joined.isascii() and joined.encode().isdigit():
            return Column(array("Q", map(int, texts)), where)

    def parse(cell: str | Doubt) -> int | None:
        if isinstance(cell, Doubt):
            raise InvalidStamp(cell.reason)
        text = (cell if cell.isascii() else readable(cell).removeprefix(BOM)).strip()
        # Spreadsheets keep a long number whole as ="123" or '123.
        text = text.removeprefix("=").strip("\"'") if text[:1] in "=\"'" else text
        return parse_stamp(text) if text else None

    return read_column(cells, parse, where)


def blank_cell(delimiter: str) -> str:
    """With its delimiter before it. Between spaces it must be quoted to be seen."""
    return ' ""' if delimiter == " " else delimiter


def extend_rows(rows: list[str], answers: Sequence[Times], delimiter: str) -> list[str]:
    for times in answers:
        rows = _extended(rows, times, delimiter)
    return rows


def _extended(rows: list[str], times: Times, delimiter: str) -> list[str]:
    # Neighbours mostly share a bound and a status, so each pair is spelt once.
    bounds_ns, statuses = times.bound_ns.tolist(), times.status.tobytes()
    answers = zip(rows, times.time_ns.tolist(), bounds_ns, statuses, strict=True)
    ends = {
        status: {b: f"{delimiter}{b}{delimiter}{WORDS[status]}" for b in set(bounds_ns)}
        for status in set(statuses)
    }
    no_time = blank_cell(delimiter) * 2 + delimiter
    return [
        f"{row}{delimiter}{time_ns}{ends[status][bound_ns]}"
        if time_ns != NO_TIME
        else f"{row}{no_time}{WORDS[status]}"
        for row, time_ns, bound_ns, status in answers
    ]


def loosely(name: str) -> str:
    return "_".join(name.casefold().split())
