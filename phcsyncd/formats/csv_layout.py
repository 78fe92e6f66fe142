"""Tells which rows of a delimited table may have another cell where their stamp should be.

Splits delimited text into records of cells, so that a stray quote spoils only its own line.

Finds a delimited table's separator, its header and the columns asked for.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from phcsyncd.formats.input_file import BOM, MAX_LINE_LENGTH, InputFile
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    LONG_NUMBER_LENGTH,
    Doubt,
    NoSuchColumn,
    find_column,
    loosely,
    position,
)

#: As a delimiter, a run of these counts as one, since such tables are padded into columns.
SPACE = " "

#: The first is a no-break space, as Windows saves it.
_STRAY_SPACES = "\udca0" + BOM
_SPACES = rf"[\s{_STRAY_SPACES}]*"
_LINE_END = re.compile(rb"\n|\r(?=[^\n])")
NUMBER = re.compile(rf"""{_SPACES}["'=]*[-+]?[0-9][0-9a-fA-FxX.+-]*"?{_SPACES}""")


class Record(NamedTuple):
    cells: list[str]
    line_count: int = 1
    #: Its quotes don't tell where its cells end, so it was split at every delimiter.
    is_misquoted: bool = False


def trimmed(cell: str) -> str:
    return cell.strip().strip(_STRAY_SPACES).strip()


def filled_width(cells: list[str]) -> int:
    """How many cells there are, less the blank ones at the end."""
    width = len(cells)
    while width and not trimmed(cells[width - 1]):
        width -= 1
    return width


def ending(line: str) -> str:
    return "\r\n" if line.endswith("\r\n") else line[-1:] if line.endswith(("\n", "\r")) else ""


def reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(MAX_LINE_LENGTH)
    return csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter == SPACE)


def split_records(lines: list[str], delimiter: str, is_last: bool) -> Iterator[Record]:
    """Unless these are the last lines, stop before a record whose quote is still open."""
    done = taken = 0

    def feed() -> Iterator[str]:
        nonlocal taken
        for taken in range(done + 1, len(lines) + 1):
            yield lines[taken - 1]

    while done < len(lines):
        try:
            for cells in reader(feed(), delimiter):
                if delimiter == SPACE and lines[taken - 1].rstrip("\r\n").endswith(SPACE):
                    cells.pop()
                yield Record(cells, taken - done)
                done = taken
        except csv.Error as error:
            if not is_last and "end of data" in str(error):
                return
            # The quote that showed the fault may open a sound cell, so its line is read anew.
            end = max(taken - 1, done + 1)
            yield from (split_line(line, delimiter) for line in lines[done:end])
            done = end


def split_line(line: str, delimiter: str) -> Record:
    """Read a line as a record of its own, whatever its quotes say."""
    body = line.rstrip("\r\n" + SPACE * (delimiter == SPACE))
    bare = re.split(" +", body.lstrip(SPACE)) if delimiter == SPACE else body.split(delimiter)
    try:
        return Record(next(reader([body], delimiter)))
    except csv.Error:
        # Quotes that pair up and hide no delimiter, as in "a "b" c", leave the cells plain.
        return Record(bare, is_misquoted=any(cell.count('"') % 2 for cell in bare))


def end_of_cell(body: str, delimiter: str, count: int, is_misquoted: bool) -> int:
    """Where a record's first `count` cells end."""
    mark = re.escape(delimiter)
    padding = " *+" if delimiter == SPACE else ""
    quoted = "" if is_misquoted else '"(?:[^"]|"")*+"|'
    cells = re.finditer(f"{padding}(?:{quoted}[^{mark}]*+){mark}", body + delimiter)
    last = next(islice(cells, count - 1, None), None)
    return last.end() - 1 if last else len(body)


class Pieces:
    """A file's lines, some at a time, with a look ahead for the end of a quoted cell."""

    def __init__(self, file: InputFile, pieces: Iterator[bytes], delimiter: str) -> None:
        self._file, self._pieces, self._delimiter = file, pieces, delimiter
        self._ahead: deque[bytes] = deque()

    def __iter__(self) -> Iterator[bytes]:
        while (
            piece := self._ahead.popleft() if self._ahead else next(self._pieces, None)
        ) is not None:
            yield piece

    def halve(self, piece: bytes) -> bool:
        """Put the last piece back, as two. Return False if it has no line's end past its middle."""
        found = _LINE_END.search(piece, len(piece) // 2, len(piece) - 1)
        end = found.end() if found else 0
        if end:
            self._ahead.extendleft([piece[end:], piece[:end]])
        return bool(end)

    def rest_of_cell(self, open_length: int) -> str:
        """Take the pieces up to the one that closes an open quote, or none if it is a stray one."""
        count, length = 0, open_length
        while length <= MAX_LINE_LENGTH:
            self._ahead.extend(islice(self._pieces, int(count == len(self._ahead))))
            if count == len(self._ahead):
                break
            text = self._file.decode(self._ahead[count])
            count, length = count + 1, length + len(text)
            _, quote, after = text.replace('""', "").partition('"')
            if quote:
                taken = count if after[:1] in self._delimiter + "\r\n" else 0
                return self._file.decode(b"".join(self._ahead.popleft() for _ in range(taken)))
        return ""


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


#: A longer quoted cell is more likely to be many rows between two stray quotes.
MAX_QUOTED_LENGTH = 1 << 20

_MISQUOTED = Doubt('a quote is not closed; close it, and write "" for one within a cell')
_TAIL = Doubt("it may be the rest of a quoted cell above, which is not closed; close that")
_HUGE = Doubt("a quoted cell has over 1 Mi characters; shorten it, or close its quote sooner")


class Judge:
    """Is shown a table's rows in order, as a fault in one casts doubt on those below."""

    def __init__(self, layout: Layout, labels: list[int], sample: list[list[str]]) -> None:
        self._width, self._columns = layout.width, layout.columns
        self._read_columns = [*layout.columns, *labels]
        self._names = [_plain(name) for name in layout.names or []]
        self._has_commented_header = "".join(layout.names or []).startswith("#")
        rows = [row for row in sample if filled_width(row) <= self._width]
        #: Cells from here on are usually blank. A spreadsheet pads a header to the widest row.
        self._filled_width = self._width
        if layout.names:
            always = min(map(filled_width, rows), default=0)
            self._filled_width = max(filled_width(layout.names), always, max(self._columns) + 1)
        #: Some programs end each row but the header with a delimiter, or leave out a blank end.
        widths = [len(row) for row in rows if len(row) > max(self._columns)]
        self.usual_width = (
            self._width if self._width in widths else _commonest(widths) or self._width
        )
        rows = [row for row in rows if self._is_regular(row)] or rows
        stamps = [trimmed(row[i]) for row in rows for i in self._columns if i < len(row)]
        lengths = [len(stamp) for stamp in stamps if NUMBER.fullmatch(stamp)]
        self._long_length = min(_commonest(lengths) or LONG_NUMBER_LENGTH, LONG_NUMBER_LENGTH)
        places = Counter(map(self._places, rows)).most_common(1)
        self._usual_places = places[0][0] if places else frozenset(self._columns)
        self._other_header: Doubt | None = None
        #: Since the last quote that was not closed: nothing has closed it; no row was regular.
        self._is_quote_open = self._may_be_tail = False

    def is_at_ease(self, has_quotes: bool) -> bool:
        """Whether no fault above casts doubt on the next rows."""
        return not (self._other_header or self._may_be_tail or (has_quotes and self._is_quote_open))

    def trusts_cells(self, cells_of: Callable[[int], list[str]]) -> bool:
        """A quick look at many rows of the usual width, by column. Others go to `doubt`."""
        width = self.usual_width
        if width >= self._width:
            return not any(any(cells_of(i)) for i in range(self._filled_width, width))
        places = self._usual_places
        if not places.issuperset(self._columns) or max(places) >= width:
            return False
        return all(
            min(map(len, cells)) >= self._long_length and "".join(cells).isdigit()
            for cells in map(cells_of, places)
        )

    def repeats_header(self, cells: list[str], line: int) -> bool:
        """Joined files have several headers. Rows under one that differs are doubtful."""
        if not self.is_header(cells):
            return False
        names = [_plain(cell) for cell in cells]
        is_alike = len(names) == self._width and all(
            names[i] == self._names[i] for i in self._read_columns
        )
        reason = (
            f"line {line} is a second header, with other columns; convert joined files one by "
            "one, or give --header-line"
        )
        self._other_header = None if is_alike else Doubt(reason)
        return is_alike

    def doubt(self, record: Record, body: str) -> Doubt | None:
        cells = record.cells
        if record.is_misquoted:
            self._is_quote_open = self._may_be_tail = True
            return _MISQUOTED
        if self._is_quote_open and body.count('"') % 2:
            self._is_quote_open = self._may_be_tail = False
            return _TAIL
        if (
            len(body) > MAX_QUOTED_LENGTH
            and '"' in body
            and max(map(len, cells)) > MAX_QUOTED_LENGTH
        ):
            return _HUGE
        if self._other_header or self._is_regular(cells):
            self._may_be_tail = False
            return self._other_header
        return _TAIL if self._may_be_tail else self._doubt_of_width(cells)

    def _doubt_of_width(self, cells: list[str]) -> Doubt | None:
        """A short or padded row is trusted only if its long numbers are where they usually are."""
        filled, places = filled_width(cells), self._places(cells)
        has_nothing = not places and filled <= min(self._columns)
        if has_nothing or (filled <= self._width and places == self._usual_places):
            return None
        if len(cells) < self._width:
            count, usual, cure = len(cells), self._width, "keep the delimiters of blank cells"
        else:
            count = len(cells) if filled <= self._filled_width else filled
            usual = self._filled_width
            cure = "quote any cell that holds the delimiter, and write no separator in a number"
        return Doubt(f"it has {count} cells, not {usual}, so they may have shifted; {cure}")

    def _is_regular(self, cells: list[str]) -> bool:
        return len(cells) in (self._width, max(self.usual_width, self._width)) and (
            len(cells) == self._filled_width or filled_width(cells) <= self._filled_width
        )

    def _places(self, cells: list[str]) -> frozenset[int]:
        return frozenset(i for i, c in enumerate(cells) if is_long_number(c, self._long_length))

    def is_header(self, cells: list[str]) -> bool:
        """Distinct words, of which the first header has some, and no stamp."""
        first = self._columns[0]
        if not self._names or (first < len(cells) and NUMBER.fullmatch(cells[first])):
            return False
        names = [_plain(cell) for cell in cells]
        if names == self._names:
            return True
        words = list(filter(None, names))
        return (
            len(set(words)) == len(words) > 1
            and not set(words).isdisjoint(self._names)
            and not any(map(NUMBER.fullmatch, words))
            and (self._has_commented_header or not cells[0].startswith("#"))
        )


def _plain(name: str) -> str:
    return loosely(trimmed(name).strip('"'))


def _commonest(numbers: list[int]) -> int:
    """In a tie the least, and of none 0."""
    counts = Counter(numbers)
    return max(counts, key=lambda number: (counts[number], -number), default=0)
