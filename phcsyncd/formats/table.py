"""What the formats of table share: finding a column, reading its cells, and the cells added."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.columns import WORDS, Column, read_column
from phcsyncd.errors import Error
from phcsyncd.stamps import parse_stamp

TIME_SUFFIX, BOUND_SUFFIX = "_time_ns", "_bound_ns"
SUFFIXES = (TIME_SUFFIX, BOUND_SUFFIX, "_status")
DEFAULT_COLUMN = "stamp"
#: For stamps that came with no header.
DEFAULT_HEADINGS = tuple(DEFAULT_COLUMN + suffix for suffix in ("", *SUFFIXES))


class NoSuchColumn(Error):
    def __init__(self, file_name: str, wanted: Sequence[str], found: Sequence[str]) -> None:
        names = ", ".join(name[:40] for name in found[:20]) or "none"
        what = f"has no column {' and '.join(map(repr, wanted))}" if wanted else "needs --column"
        super().__init__(f"{file_name} {what}; its columns are: {names}")


def find_column(wanted: str, names: Sequence[str], file_name: str) -> int | None:
    """An exact match, or else one that differs only in letter case or spacing."""
    found = [i for i, name in enumerate(names) if name == wanted]
    found = found or [i for i, name in enumerate(names) if _loosely(name) == _loosely(wanted)]
    if len(found) > 1:
        raise Error(f"{file_name} has {len(found)} columns named {wanted!r}; rename all but one")
    return found[0] if found else None


def already_converted(file_name: str, column: str) -> Error:
    return Error(f"{file_name} already has a column {column!r}; convert the original file")


def parse_cells(
    cells: Sequence[str], where: Callable[[int], str], readable: Callable[[str], str] = str
) -> Column:
    with suppress(ValueError, OverflowError):
        joined = "".join(cells)
        if joined.isascii() and joined.encode().isdigit():
            return Column(array("Q", map(int, cells)), where)

    def parse(cell: str) -> int | None:
        text = (cell if cell.isascii() else readable(cell)).strip()
        # Spreadsheets keep a long number whole as ="123" or '123.
        text = text.removeprefix("=").strip("\"'") if text[:1] in "=\"'" else text
        return parse_stamp(text) if text else None

    return read_column(cells, parse, where)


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
    return [
        f"{row}{delimiter}{time_ns}{ends[status][bound_ns]}"
        if time_ns != NO_TIME
        else f"{row}{delimiter * 3}{WORDS[status]}"
        for row, time_ns, bound_ns, status in answers
    ]


def _loosely(name: str) -> str:
    return "_".join(name.casefold().split())
