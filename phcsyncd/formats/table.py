"""What the formats of table share: finding a column, and reading its cells."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from phcsyncd.columns import Column, read_column
from phcsyncd.errors import Error, InvalidStamp
from phcsyncd.formats.codec import Wanted
from phcsyncd.formats.fields import TIMES
from phcsyncd.formats.input_file import BOM
from phcsyncd.stamps import parse_stamp_or_time

DEFAULT_COLUMN = "stamp"
#: For stamps that came with no header.
DEFAULT_HEADINGS = (DEFAULT_COLUMN, *TIMES.names([DEFAULT_COLUMN]))
#: Stamps nearly always have this many characters, and a row's other numbers seldom do.
LONG_NUMBER_LENGTH = 9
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
        names += f" and {len(found) - 20} more" * (len(found) > 20)
        what = f"has no column {' and '.join(map(repr, wanted))}" if wanted else "needs --column"
        super().__init__(f"{file_name} {what}; its columns are: {names}{cure}")
        self.found = found


def find_column(wanted: str, names: Sequence[str], file_name: str) -> int | None:
    """An exact match, or else one that differs only in letter case or spacing."""
    found = [i for i, name in enumerate(names) if name.strip() == wanted.strip()]
    found = found or [i for i, name in enumerate(names) if loosely(name) == loosely(wanted)]
    if len(found) > 1:
        raise Error(f"{file_name} has {len(found)} columns named {wanted!r}; rename all but one")
    return found[0] if found else None


def position(name: str) -> int | None:
    """The index of a column that is given by its number."""
    is_number = name.isascii() and name.isdigit() and len(name) < LONG_NUMBER_LENGTH
    return int(name) - 1 if is_number and int(name) else None


def index_of(wanted: str, names: Sequence[str], file_name: str) -> int:
    """By name, or else by number."""
    i = find_column(wanted, names, file_name)
    i = position(wanted) if i is None else i
    if i is None or i >= len(names):
        raise NoSuchColumn(file_name, [wanted], names)
    return i


def as_named(wanted: Wanted, names: Sequence[str], file_name: str) -> Sequence[str]:
    """The wanted columns' names or their other ones, if the table has any of that set."""
    usual, other = (
        [name for name in each if find_column(name, names, file_name) is not None]
        for each in (wanted.columns, wanted.other_names)
    )
    if usual and other:
        raise Error(
            f"{file_name} has both {usual[0]!r} and {other[-1]!r}; rename columns so that it has "
            f"only {' and '.join(wanted.columns)}, or only {' and '.join(wanted.other_names)}"
        )
    return wanted.other_names if other else wanted.columns if usual else ()


def stamp_indices(wanted: Wanted, names: Sequence[str], file_name: str) -> list[int]:
    """For a format whose columns all have names."""
    asked = as_named(wanted, names, file_name) or wanted.columns
    asked = asked or (["1"] if len(names) == 1 else [DEFAULT_COLUMN])
    indices = list(dict.fromkeys(index_of(name, names, file_name) for name in asked))
    for added in wanted.addition.names([names[i] for i in indices]):
        if wanted.is_written and added in names:
            raise wanted.addition.refusal(file_name, added)
    return indices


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
        return parse_stamp_or_time(text) if text else None

    return read_column(cells, parse, where)


def loosely(name: str) -> str:
    return "_".join(name.casefold().split())
