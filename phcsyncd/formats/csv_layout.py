"""Finds a delimited table's separator, its header and the columns asked for."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from phcsyncd.formats.csv_records import NUMBER, filled_width, split_records, trimmed
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    LONG_NUMBER_LENGTH,
    NoSuchColumn,
    find_column,
    position,
)

DELIMITERS = ",;\t|"
#: The header is sought among this many lines, below any title or comments.
HEADER_LINES = 100


class Layout(NamedTuple):
    delimiter: str
    width: int
    columns: list[int]
    #: How many lines come before the data, and the header's cells if there is one.
    head_lines: int
    names: list[str] | None


class Row(NamedTuple):
    """The row that begins at a line, if the cells are split by `delimiter`."""

    line: int
    delimiter: str
    cells: list[str]
    next_line: int


def find_layout(lines: list[str], wanted: Sequence[str], file: InputFile) -> Layout:
    """If the user gave the header's line, `lines` begin with it."""
    search = _Search(lines[:HEADER_LINES], wanted, file)
    if file.dialect.header_line is None:
        return search.by_name() or search.by_position(may_have_header=True)
    if file.dialect.header_line == 0:
        return search.by_position(may_have_header=False)
    return search.at_first_line()


def is_certain(lines: list[str], wanted: Sequence[str], file: InputFile) -> bool:
    """Whether a row with its stamps has come, so that a slow pipe need not wait for more."""
    try:
        layout = find_layout(lines, wanted, file)
    except NoSuchColumn:
        return False
    rows = sample_rows(lines[layout.head_lines :], layout.delimiter)
    is_stamp = NUMBER.fullmatch if layout.names else is_long_number
    return any(is_stamp(row[i]) for row in rows for i in layout.columns if i < len(row))


def is_long_number(cell: str, length: int = LONG_NUMBER_LENGTH) -> bool:
    return len(cell) >= length and len(trimmed(cell)) >= length and bool(NUMBER.fullmatch(cell))


def sample_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    """The cells of the first rows of data, which show what is usual."""
    records = split_records(lines[:HEADER_LINES], delimiter, is_last=True)
    rows = (record.cells for record in records if not record.is_misquoted)
    return [row for row in rows if _has_number(row) and not row[0].startswith("#")]


class _Search:
    def __init__(self, lines: list[str], wanted: Sequence[str], file: InputFile) -> None:
        self._lines, self._wanted, self._file = lines, wanted, file
        guesses = "\t" + DELIMITERS if file.suffix == ".tsv" else DELIMITERS
        delimiters = file.dialect.delimiter or guesses
        self._candidates = [_candidates(lines, line, delimiters) for line in range(len(lines))]
        #: Each line that is not empty, by the delimiter that gives it most cells.
        self._filled = [best for best, *_ in self._candidates if filled_width(best.cells)]
        self._rows = [row for row in self._filled if not lines[row.line].startswith("#")]

    def at_first_line(self) -> Layout:
        header = self._candidates[0]
        for row in header:
            if layout := self._under(row):
                return layout
        if not self._wanted and filled_width(header[0].cells) == 1:
            return _headed(header[0], [0])
        raise self._no_such_column(header[0])

    def by_name(self) -> Layout | None:
        wanted = self._wanted or [DEFAULT_COLUMN]
        for row in (row for rows in self._candidates for row in rows):
            is_named = any(self._heading(name, row) is not None for name in wanted)
            if is_named and not self._is_title(row) and (layout := self._under(row)):
                return layout
        return None

    def by_position(self, may_have_header: bool) -> Layout:
        """For columns given by number, or a table of one column."""
        rows, wanted = self._rows, self._wanted
        if not rows and not wanted:
            delimiter = self._file.dialect.delimiter or ","
            return Layout(delimiter, 1, [0], len(self._lines), None)
        start = next((i for i, row in enumerate(rows) if _has_number(row.cells)), None)
        if start is None:
            raise self._no_such_column(rows[0] if rows else None)
        first, above = rows[start], rows[start - 1] if start and may_have_header else None
        sample = sample_rows(self._lines[first.line :], first.delimiter) or [first.cells]
        positions = [i for i in map(position, wanted) if i is not None]
        columns = list(dict.fromkeys(positions)) or [0]
        header = above and _candidates(self._lines, above.line, first.delimiter)[0]
        header = header if header and _heads(header.cells, sample, columns) else None
        width = len(header.cells) if header else _usual_width(sample, max(columns) + 1)
        if width == 1 and (not wanted or (header is None and len(wanted) == 1)):
            columns = [0]
        elif not (len(positions) == len(wanted) > 0 and max(columns) < width):
            raise self._no_such_column(above or rows[0])
        if header:
            return _headed(header, columns)
        return Layout(first.delimiter, width, columns, first.line if may_have_header else 0, None)

    def _under(self, header: Row) -> Layout | None:
        found = [self._column(name, header) for name in self._wanted or [DEFAULT_COLUMN]]
        columns = [i for i in found if i is not None]
        return _headed(header, columns) if columns == found else None

    def _column(self, name: str, header: Row) -> int | None:
        i = self._heading(name, header)
        i = position(name) if i is None else i
        return i if i is not None and i < len(header.cells) else None

    def _heading(self, name: str, row: Row) -> int | None:
        if name.isdigit() and not self._may_be_heading(name, row):
            return None
        i = find_column(name, list(map(self._file.readable, row.cells)), self._file.name)
        if i is None or not name.isdigit():
            return i
        return i if any(map(is_long_number, self._below(row)[i : i + 1])) else None

    def _may_be_heading(self, number: str, row: Row) -> bool:
        """pandas writes the header 0,1, but mostly a row with a number in it is data."""
        if self._file.dialect.header_line:
            return True
        numbered = (other for other in self._rows if _has_number(other.cells))
        if next(numbered, row).line < row.line or any(map(is_long_number, row.cells)):
            return False
        numbers = [trimmed(cell) for cell in row.cells if NUMBER.fullmatch(cell)]
        start = int(numbers[:1] == ["1"] and len(numbers) < len(row.cells))
        is_counting = numbers == [str(start + i) for i in range(len(numbers))]
        return is_counting or position(number) not in range(len(row.cells))

    def _below(self, row: Row) -> list[str]:
        return next((other.cells for other in self._filled if other.line >= row.next_line), [])

    def _is_title(self, row: Row) -> bool:
        """A title may be the same word as a heading, but the next row then shows more cells."""
        below = self._below(row)
        return len(row.cells) == 1 and len(below) > 1 and not NUMBER.match(below[0])

    def _no_such_column(self, header: Row | None) -> NoSuchColumn:
        missing = [n for n in self._wanted if not header or self._column(n, header) is None]
        names = list(map(self._file.readable, header.cells if header else []))
        cure = (
            "; if that is not its header, give --delimiter or --header-line" if self._filled else ""
        )
        return NoSuchColumn(self._file.name, missing or self._wanted, names, cure)


def _candidates(lines: list[str], line: int, delimiters: str) -> list[Row]:
    """The row with most cells first."""
    rows = []
    for delimiter in delimiters:
        record = next(split_records(lines[line:], delimiter, is_last=True))
        rows.append(Row(line, delimiter, record.cells, line + record.line_count))
    return sorted(rows, key=lambda row: -len(row.cells))


def _headed(header: Row, columns: list[int]) -> Layout:
    distinct = list(dict.fromkeys(columns))
    return Layout(header.delimiter, len(header.cells), distinct, header.next_line, header.cells)


def _has_number(cells: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, cells))


def _heads(cells: list[str], sample: list[list[str]], columns: list[int]) -> bool:
    """Whether the line above the data is its header, and not a title."""
    is_named = all(i < len(cells) and trimmed(cells[i]) for i in columns)
    fits = any(filled_width(row) <= len(cells) <= len(row) for row in sample)
    is_prose = len(cells) == 1 or any(" " in cell for cell in cells)
    return is_named and (fits or not is_prose)


def _usual_width(sample: list[list[str]], least: int) -> int:
    """In a tie the narrower, as a stray delimiter is likelier than a lost one."""
    counts = Counter(map(len, sample))
    return max(counts, key=lambda width: (counts[width], width >= least, -width))
