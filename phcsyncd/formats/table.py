"""Finds columns by name and parses cells as stamps, for all the table formats.

A user names a column by its heading, in any letter case, or by its number counted from 1.
`parse_cells` turns a column of text into a `Column` of integers, in which blank and invalid cells
are masked, so that one bad cell does not stop the conversion of a file.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from phcsyncd.columns import INVALID, Column, read_column
from phcsyncd.errors import Error, InvalidStamp
from phcsyncd.formats.cells import spans_of
from phcsyncd.formats.codec import TableRequest
from phcsyncd.formats.fields import TIME_COLUMNS
from phcsyncd.formats.input_file import BOM
from phcsyncd.native import bulk
from phcsyncd.stamps import parse_stamp_or_time

DEFAULT_COLUMN = "stamp"
#: The header that is written above a bare list of stamps.
DEFAULT_HEADINGS = (DEFAULT_COLUMN, *TIME_COLUMNS.names([DEFAULT_COLUMN]))
#: Stamps nearly always have at least this many characters, and a row's other numbers seldom do.
LONG_NUMBER_LENGTH = 9
#: A number that has lost its last digit is ten times too small. A ratio of 5 still detects that if
#: the true value is up to twice the expected one.
_TRUNCATION_RATIO = 5


class SuspectCell(NamedTuple):
    """Replaces a cell that may not be the requested one. It is parsed as invalid, for `reason`."""

    reason: str


TRUNCATED_STAMP = SuspectCell(
    "the file seems cut short within this stamp; if it is whole, end the line"
)


class NoSuchColumn(Error):
    """A table lacks a requested column. `found` has the names of the columns that it has."""

    def __init__(
        self, file_name: str, wanted: Sequence[str], found: Sequence[str], hint: str = ""
    ) -> None:
        names = ", ".join(name[:40] for name in found[:20]) or "none"
        names += f" and {len(found) - 20} more" * (len(found) > 20)
        what = f"has no column {' and '.join(map(repr, wanted))}" if wanted else "needs --column"
        super().__init__(f"{file_name} {what}; its columns are: {names}{hint}")
        self.found = found


def find_column(wanted: str, names: Sequence[str], file_name: str) -> int | None:
    """Return the index of the column with this name, or None.

    An exact match is preferred to one that differs in letter case or spacing. Several equally good
    matches are an error.
    """
    exact, loose = wanted.strip(), normalise_column_name(wanted)
    found = [i for i, name in enumerate(names) if name.strip() == exact]
    found = found or [i for i, name in enumerate(names) if normalise_column_name(name) == loose]
    if len(found) > 1:
        raise Error(f"{file_name} has {len(found)} columns named {wanted!r}; rename all but one")
    return found[0] if found else None


def parse_column_number(name: str) -> int | None:
    """Return the index for a column number that counts from 1, or None if `name` is not one."""
    is_number = name.isascii() and name.isdigit() and len(name) < LONG_NUMBER_LENGTH
    return int(name) - 1 if is_number and int(name) else None


def ambiguous_number(file_name: str, position: int, heading: int) -> Error:
    """Return the error for a number that is the position of one column and the name of another."""
    return Error(
        f"{file_name} has a column {position + 1}, and its column {heading + 1} is also named "
        f"'{position + 1}'; write 0{position + 1} for the one or 0{heading + 1} for the other"
    )


def column_index(wanted: str, names: Sequence[str], file_name: str, is_name: bool = False) -> int:
    """Return the index of a column by name or number. Unless `is_name`, the two must not differ."""
    heading, position = find_column(wanted, names, file_name), parse_column_number(wanted)
    is_ambiguous = position in range(len(names)) and heading != position and not is_name
    if is_ambiguous and position is not None and heading is not None:
        raise ambiguous_number(file_name, position, heading)
    i = position if heading is None else heading
    if i is None or i >= len(names):
        raise NoSuchColumn(file_name, [wanted], names)
    return i


def names_in_use(request: TableRequest, names: Sequence[str], file_name: str) -> Sequence[str]:
    """Return the set of requested names that the table uses: the usual or the alternative.

    The result is empty if the table has no name of either set. Names from both sets are an error.
    """
    usual, other = (
        [name for name in each if find_column(name, names, file_name) is not None]
        for each in (request.columns, request.other_names)
    )
    if usual and other:
        raise Error(
            f"{file_name} has both {usual[0]!r} and {other[-1]!r}; rename columns so that it has "
            f"only {' and '.join(request.columns)}, or only {' and '.join(request.other_names)}"
        )
    return request.other_names if other else request.columns if usual else ()


def stamp_indices(request: TableRequest, names: Sequence[str], file_name: str) -> list[int]:
    """Return the indices of the columns of stamps, in a format whose columns all have names.

    The default is the only column, or else the column named `stamp`. A table that is to be written
    must not already have the added columns.
    """
    asked = names_in_use(request, names, file_name) or request.columns
    asked = asked or (["1"] if len(names) == 1 else [DEFAULT_COLUMN])
    indices = list(dict.fromkeys(column_index(n, names, file_name, "0" in asked) for n in asked))
    for added in request.addition.names([names[i] for i in indices]):
        if request.is_written and added in names:
            raise request.addition.already_present_error(file_name, added)
    return indices


def seems_truncated(number: int, expected: int) -> bool:
    """Return whether a number is so much smaller than `expected` that it has lost digits.

    Use it for a number at the very end of a file, with no newline after it.
    """
    return 0 < number * _TRUNCATION_RATIO < expected


def parse_cells(
    cells: Sequence[str | SuspectCell],
    where: Callable[[int], str],
    redecode: Callable[[str], str] = str,
) -> Column:
    """Parse text cells as stamps, as `parse_spans` does."""
    texts = [cell if isinstance(cell, str) else "?" for cell in cells]
    text = "".join(texts).encode("ascii", "replace")
    return parse_spans(text, spans_of(map(len, texts)), lambda: cells, where, redecode)


def parse_spans(
    text: bytes,
    spans: Any,
    get_cells: Callable[[], Sequence[str | SuspectCell]],
    where: Callable[[int], str],
    redecode: Callable[[str], str] = str,
) -> Column:
    """Parse the cells at some spans of a text as stamps, masking those that are blank or invalid.

    C parses the usual forms. Python parses any others, from `get_cells`, and explains what is wrong
    with them. `where` locates a row in those messages, and `redecode` is for non-ASCII cells.
    """
    parsed = bulk.read_stamps(text, spans)

    def parse(cell: str | SuspectCell) -> int | None:
        if isinstance(cell, SuspectCell):
            raise InvalidStamp(cell.reason)
        text = (cell if cell.isascii() else redecode(cell).removeprefix(BOM)).strip()
        # Spreadsheets write ="123" or '123 to keep a long number from being rounded.
        text = text.removeprefix("=").strip("\"'") if text[:1] in "=\"'" else text
        return parse_stamp_or_time(text) if text else None

    return read_column(get_cells() if INVALID in parsed[1] else (), parse, where, parsed)


def normalise_column_name(name: str) -> str:
    """Return a column's name in lower case, with underscores for spaces, for comparison."""
    return "_".join(name.casefold().split())
