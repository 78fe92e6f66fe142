"""Works out the structure of delimited text, for the codec in `delimited`.

The module has three parts, in this order:

1. Splitting lines into records of cells. An unmatched quote invalidates only its own line, and does
   not swallow the rest of the file.
2. Finding the layout: the delimiter, the header and the requested columns. The header may be
   missing, or may lie below a title or comments.
3. Checking rows. A lost or extra delimiter shifts a row's cells, so that another number may stand
   in the stamp's column. `RowChecker` marks such rows as suspect, so that they get no time instead
   of a wrong time.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from phcsyncd.errors import Error
from phcsyncd.formats.input_file import BOM, MAX_LINE_LENGTH, InputFile
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    LONG_NUMBER_LENGTH,
    NoSuchColumn,
    SuspectCell,
    ambiguous_number,
    find_column,
    normalise_column_name,
    parse_column_number,
)
from phcsyncd.stamps import ISO_TIME

#: When the delimiter is a space, consecutive spaces count as one, because such tables are padded to
#: align their columns.
SPACE = " "

#: Invisible characters that str.strip does not remove: the no-break space of Windows-1252, as
#: `InputFile.decode` gives it, and a BOM.
_INVISIBLE_CHARACTERS = "\udca0" + BOM
_SPACES = rf"[\s{_INVISIBLE_CHARACTERS}]*"
_LINE_END = re.compile(rb"\n|\r(?=[^\n])")
#: Matches a cell that looks like a number or a time, perhaps quoted as a spreadsheet would quote
#: it. It is used to tell data from headers, and not to parse stamps.
NUMBER = re.compile(rf"""{_SPACES}["'=]*(?:[-+]?[0-9][0-9a-fA-FxX.+-]*|{ISO_TIME})"?{_SPACES}""")
#: Matches a cell that begins with # but is a value: a number, a colour, or a spreadsheet's error.
_HASH_VALUE = re.compile(r"#(?: ?[0-9]+|[0-9a-fA-F]{6}|N/A|NAME\?|(?:VALUE|REF|NUM|NULL|DIV/0)!)")
#: Matches the comma in a time such as `date -Ins` prints, which is a decimal point.
_DECIMAL_COMMA = re.compile(r"(?<=[0-9]{2}),(?=[0-9]+ ?(?:Z|UTC|[-+][0-9]{2}))", re.IGNORECASE)


class CsvRecord(NamedTuple):
    """The cells of one row, which spans several lines if a quoted cell contains line breaks."""

    cells: list[str]
    line_count: int = 1
    #: Whether the row has an unmatched quote, and was therefore split at every delimiter.
    is_misquoted: bool = False


def trimmed(cell: str) -> str:
    """Return a cell without the white space and invisible characters around it."""
    return cell.strip().strip(_INVISIBLE_CHARACTERS).strip()


def filled_width(cells: list[str]) -> int:
    """Return the number of cells, not counting blank cells at the end."""
    width = len(cells)
    while width and not trimmed(cells[width - 1]):
        width -= 1
    return width


def is_comment(cells: list[str], delimiter: str, stamps: Sequence[str] = ()) -> bool:
    """Return whether a line that begins with # is a comment, and not a row.

    `stamps` has its cells in the columns of stamps, if it has the table's width. A line that begins
    as prose does is a row only if it has a stamp or a blank there.
    One that begins with a word needs less.
    """
    text = delimiter.join(cells)
    if (is_value := bool(_HASH_VALUE.fullmatch(cells[0]))) or filled_width(cells) == 1:
        return not is_value
    if stamps and not all(map(trimmed, stamps)):
        return False
    if text[1].isspace() or SPACE in cells[0]:
        return not any(map(is_long_number if text[1].isspace() else NUMBER.fullmatch, stamps))
    return SPACE in text and not (stamps or any(map(is_long_number, cells)))


def line_ending(line: str) -> str:
    """Return a line's ending: CRLF, LF, CR or the empty string."""
    return "\r\n" if line.endswith("\r\n") else line[-1:] if line.endswith(("\n", "\r")) else ""


def _csv_reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Return a strict csv.reader, which raises csv.Error on bad quoting."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    return csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter == SPACE)


def split_records(lines: list[str], delimiter: str, is_last: bool) -> Iterator[CsvRecord]:
    """Yield the records in `lines`. Lines with bad quoting are split one at a time.

    If the lines end inside a quoted cell and `is_last` is false, that record is not yielded, so
    that the caller can try again with more lines.
    """
    done = taken = 0

    def remaining_lines() -> Iterator[str]:
        nonlocal taken
        for taken in range(done + 1, len(lines) + 1):
            yield lines[taken - 1]

    while done < len(lines):
        try:
            for cells in _csv_reader(remaining_lines(), delimiter):
                if delimiter == SPACE and lines[taken - 1].rstrip("\r\n").endswith(SPACE):
                    cells.pop()
                yield CsvRecord(cells, taken - done)
                done = taken
        except csv.Error as error:
            if not is_last and "end of data" in str(error):
                return
            # The quote at which the parser failed may open a valid cell, so parsing restarts at
            # that line.
            end = max(taken - 1, done + 1)
            yield from (split_line(line, delimiter) for line in lines[done:end])
            done = end


def split_line(line: str, delimiter: str) -> CsvRecord:
    """Split one line as a complete record, even if it has an unmatched quote."""
    body = line.rstrip("\r\n" + SPACE * (delimiter == SPACE))
    bare = re.split(" +", body.lstrip(SPACE)) if delimiter == SPACE else body.split(delimiter)
    try:
        return CsvRecord(next(_csv_reader([body], delimiter)))
    except csv.Error:
        # Quotes that are paired within one cell, as in "a "b" c", hide no delimiter, so the cell
        # boundaries are still certain.
        return CsvRecord(bare, is_misquoted=any(cell.count('"') % 2 for cell in bare))


def end_of_cell(body: str, delimiter: str, count: int, is_misquoted: bool) -> int:
    """Return the index in a record's text at which its first `count` cells end."""
    escaped_delimiter = re.escape(delimiter)
    padding = " *+" if delimiter == SPACE else ""
    quoted = "" if is_misquoted else '"(?:[^"]|"")*+"|'
    cells = re.finditer(
        f"{padding}(?:{quoted}[^{escaped_delimiter}]*+){escaped_delimiter}", body + delimiter
    )
    last = next(islice(cells, count - 1, None), None)
    return last.end() - 1 if last else len(body)


class ChunkQueue:
    """Iterates over a file's chunks of lines, and can put a chunk back or look ahead."""

    def __init__(self, file: InputFile, chunks: Iterator[bytes], delimiter: str) -> None:
        self._file, self._chunks, self._delimiter = file, chunks, delimiter
        self._ahead: deque[bytes] = deque()

    def __iter__(self) -> Iterator[bytes]:
        while (
            chunk := self._ahead.popleft() if self._ahead else next(self._chunks, None)
        ) is not None:
            yield chunk

    def halve(self, chunk: bytes) -> bool:
        """Put a chunk back as two halves, and return True, if a line ends after its middle."""
        found = _LINE_END.search(chunk, len(chunk) // 2, len(chunk) - 1)
        end = found.end() if found else 0
        if end:
            self._ahead.extendleft([chunk[end:], chunk[:end]])
        return bool(end)

    def rest_of_cell(self, open_length: int) -> str:
        """Consume and return the chunks up to the one that closes an open quoted cell.

        `open_length` is the length of the record so far. Nothing is consumed, and the result is
        empty, if the opening quote seems to be a mistake: no quote follows within the limit on a
        line's length, or the next quote is not at the end of a cell.
        """
        count, length = 0, open_length
        while length <= MAX_LINE_LENGTH:
            self._ahead.extend(islice(self._chunks, int(count == len(self._ahead))))
            if count == len(self._ahead):
                break
            text = self._file.decode(self._ahead[count])
            count, length = count + 1, length + len(text)
            _, quote, after = text.replace('""', "").partition('"')
            if quote:
                taken = count if after[:1] in self._delimiter + "\r\n" else 0
                return self._file.decode(b"".join(self._ahead.popleft() for _ in range(taken)))
        return ""


#: The delimiters that are detected, in order of preference.
_DELIMITERS = ",;\t|"
#: The header is searched for in this many first lines. The same number of lines of data are sampled
#: to learn what a normal row looks like.
HEADER_LINES = 100


class CsvLayout(NamedTuple):
    """The structure of a delimited table. `width` is its number of columns."""

    delimiter: str
    width: int
    #: The indices of the requested columns of stamps.
    columns: list[int]
    #: The number of lines before the data.
    head_lines: int
    #: The header's cells, or None if there is no header.
    names: list[str] | None


class _CandidateRow(NamedTuple):
    """The row that begins at index `line` of the lines, if the delimiter is `delimiter`."""

    line: int
    delimiter: str
    cells: list[str]
    next_line: int

    def as_header(self, columns: list[int]) -> CsvLayout:
        """Return the layout of a table with this header, dropping repeats from `columns`."""
        distinct = list(dict.fromkeys(columns))
        return CsvLayout(self.delimiter, len(self.cells), distinct, self.next_line, self.cells)


def find_layout(lines: list[str], wanted: Sequence[str], file: InputFile) -> CsvLayout:
    """Return the layout of a table, from its first lines, or raise NoSuchColumn.

    `wanted` has the names or numbers of the columns of stamps. If the user gave --header-line,
    `lines` must begin at that line.
    """
    search = LayoutSearch(lines[:HEADER_LINES], wanted, file)
    if file.dialect.header_line is None:
        return (
            search.by_name() or search.under_comment() or search.by_position(may_have_header=True)
        )
    if file.dialect.header_line == 0:
        return search.by_position(may_have_header=False)
    return search.at_first_line()


def is_layout_certain(lines: list[str], wanted: Sequence[str], file: InputFile) -> bool:
    """Return whether `lines` already include a row of data with a stamp.

    If so, the layout is known, and the reader of a slow pipe need not wait for more lines.
    """
    try:
        layout = find_layout(lines, wanted, file)
    except NoSuchColumn:
        return False
    rows = sample_rows(lines[layout.head_lines :], layout.delimiter)
    is_stamp = NUMBER.fullmatch if layout.names else is_long_number
    return any(is_stamp(row[i]) for row in rows for i in layout.columns if i < len(row))


def is_long_number(cell: str, length: int = LONG_NUMBER_LENGTH) -> bool:
    """Return whether a cell is a number with at least `length` characters, as a stamp is."""
    return len(cell) >= length and len(trimmed(cell)) >= length and bool(NUMBER.fullmatch(cell))


def sample_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    """Return the cells of the first rows of data, skipping comments and rows with no number."""
    records = split_records(lines[:HEADER_LINES], delimiter, is_last=True)
    rows = (record.cells for record in records if not record.is_misquoted)
    return [row for row in rows if _has_number(row) and _is_surely_no_comment(row, delimiter)]


def _is_surely_no_comment(cells: list[str], delimiter: str) -> bool:
    """Return whether a line may be used to find the layout, which a comment would mislead."""
    return cells[0][:1] != "#" or (
        any(map(is_long_number, cells)) and not is_comment(cells, delimiter)
    )


class LayoutSearch:
    """Searches a table's first lines for the header, trying every possible delimiter on each."""

    def __init__(self, lines: list[str], wanted: Sequence[str], file: InputFile) -> None:
        self._lines, self._wanted, self._file = lines, wanted, file
        guesses = "\t" + _DELIMITERS if file.suffix == ".tsv" else _DELIMITERS
        if "," in (text := "".join(lines)) and "," not in _DECIMAL_COMMA.sub("", text):
            guesses = guesses.replace(",", "")
        self._delimiters = delimiters = file.dialect.delimiter or guesses
        self._candidates = [_candidates(lines, line, delimiters) for line in range(len(lines))]
        #: Each line that is not empty, split by the delimiter that gives it the most cells.
        self._filled = [best for best, *_ in self._candidates if filled_width(best.cells)]
        self._rows = [r for r in self._filled if _is_surely_no_comment(r.cells, r.delimiter)]

    def usual_delimiter(self) -> str:
        """Return the delimiter that best splits most of the rows."""
        used = [row.delimiter for row in self._rows if row.cells[1:]]
        return max(used, key=used.count, default=self._delimiters[0])

    def at_first_line(self) -> CsvLayout:
        """Return the layout when the user has said that the first line is the header."""
        header = self._candidates[0]
        if layout := next(filter(None, map(self._layout_under, header)), None):
            return layout
        if not self._wanted and filled_width(header[0].cells) == 1:
            return header[0].as_header([0])
        raise self._no_such_column(header[0])

    def by_name(self) -> CsvLayout | None:
        """Return the layout under the first row that has the requested headings, or None."""
        wanted = self._wanted or [DEFAULT_COLUMN]
        for row in (row for rows in self._candidates for row in rows):
            is_named = any(self._heading(name, row) is not None for name in wanted)
            if is_named and not self._is_title(row) and (layout := self._layout_under(row)):
                return layout
        return None

    def under_comment(self) -> CsvLayout | None:
        """Return the layout under a header that begins with `# `, as NumPy writes it."""
        lines = [line.removeprefix("# ") for line in self._lines]
        layout = lines != self._lines and LayoutSearch(lines, self._wanted, self._file).by_name()
        return layout if layout and layout.width > 1 else None

    def by_position(self, may_have_header: bool) -> CsvLayout:
        """Return the layout when columns are given by number, or the table has one column.

        The data starts at the first row that contains a number, or else that has the columns. The
        row above is the header, if it looks like one.
        """
        rows, wanted, delimiter = self._rows, self._wanted, self._delimiters[0]
        if not rows and not wanted:
            return CsvLayout(delimiter, 1, [0], head_lines=len(self._lines), names=None)
        positions = [i for i in map(parse_column_number, wanted) if i is not None]
        columns = list(dict.fromkeys(positions)) or [0]
        # A number that is alone on its line, such as a date, is a title to a wider table.
        data = (row for row in rows if len(row.cells) > any(columns) and _has_number(row.cells))
        wide_enough = (row for row in rows if positions and len(row.cells) > max(columns))
        if not (first := next(data, None) or next(wide_enough, None)):
            raise self._no_such_column(rows[0] if rows else None)
        if may_have_header and _is_counting(first.cells, start=0):
            first = next(data, first)
        above = next((row for row in reversed(rows) if row.line < first.line), None)
        sample = sample_rows(self._lines[first.line :], first.delimiter) or [first.cells]
        header = above and _candidates(self._lines, above.line, first.delimiter)[0]
        if not (header and may_have_header and _is_header_of(header.cells, sample, columns)):
            header = None
        width = len(header.cells) if header else _most_common(map(len, sample), max(columns) + 1)
        # A bare list of stamps answers to any one name, but to no number other than 1.
        has_any_name = not header and len(wanted) == 1 and any(map(str.isalpha, wanted[0]))
        is_list = width == 1 and (not wanted or has_any_name)
        if not (is_list or (len(positions) == len(wanted) > 0 and max(columns) < width)):
            raise self._no_such_column(above or rows[0])
        if header:
            return header.as_header(columns)
        for pair in (first.delimiter.join(first.cells[i : i + 2]) for i in columns):
            if first.delimiter == "," and _DECIMAL_COMMA.search(pair) and NUMBER.fullmatch(pair):
                raise Error(f"a comma parts the time {pair!r:.64} from its zone; quote such times")
        return CsvLayout(first.delimiter, width, columns, first.line * may_have_header, names=None)

    def _layout_under(self, header: _CandidateRow) -> CsvLayout | None:
        """Return the layout with this row as the header, or None if it lacks a requested column."""
        # NumPy writes `# a b`, in which the # stands over no column.
        if header.delimiter == SPACE and header.cells[:1] == ["#"]:
            widths = map(len, sample_rows(self._lines[header.next_line :], SPACE))
            header = header._replace(cells=header.cells[_most_common(widths) < len(header.cells) :])
        found = [self._column(name, header) for name in self._wanted or [DEFAULT_COLUMN]]
        columns = [i for i in found if i is not None]
        return header.as_header(columns) if columns == found else None

    def _column(self, name: str, header: _CandidateRow) -> int | None:
        """Return the index of a column in this header, by name or else by number, or None."""
        i = self._heading(name, header)
        i = parse_column_number(name) if i is None else i
        return i if i is not None and i < len(header.cells) else None

    def _heading(self, name: str, row: _CandidateRow) -> int | None:
        """Return the index of the row's cell that is the heading `name`, or None.

        A number counts as a heading only over stamps. It is refused if it is also the position of
        another column of stamps.
        """
        if name.isdigit() and not self._may_be_heading(name, row):
            return None
        i = find_column(name, self._file.redecode_all(row.cells), self._file.name)
        if i is None or not name.isdigit():
            return i
        sample = sample_rows(self._lines[row.next_line :], row.delimiter)
        stamps = {n for cells in sample for n, cell in enumerate(cells) if is_long_number(cell)}
        position = parse_column_number(name)
        is_name = "0" in self._wanted  # No position is 0, so the user is giving pandas' names.
        if position is not None and position != i and {position, i} <= stamps and not is_name:
            raise ambiguous_number(self._file.name, position, i)
        return i if i in stamps else None

    def _may_be_heading(self, number: str, row: _CandidateRow) -> bool:
        """Return whether a number that the user gave as a column could be a heading in this row.

        A row that contains numbers is usually data, but pandas writes headers such as 0,1. The row
        must be the first that has numbers, and have no long number. Its numbers must also count
        upwards, unless `number` cannot be a column's position.
        """
        if self._file.dialect.header_line:
            return True
        numbered = (other for other in self._rows if _has_number(other.cells))
        if next(numbered, row).line < row.line or any(map(is_long_number, row.cells)):
            return False
        has_text = not all(map(NUMBER.fullmatch, row.cells))
        is_counting = _is_counting(row.cells, 0) or (has_text and _is_counting(row.cells, 1))
        return is_counting or parse_column_number(number) not in range(len(row.cells))

    def _is_title(self, row: _CandidateRow) -> bool:
        """Return whether a row is a title: a single cell above a wider row that starts with text.

        This matters when the title is the same word as a requested heading.
        """
        below = next((other.cells for other in self._filled if other.line >= row.next_line), [])
        return len(row.cells) == 1 and len(below) > 1 and not NUMBER.match(below[0])

    def _no_such_column(self, header: _CandidateRow | None) -> NoSuchColumn:
        """Return the error that lists the missing columns and the cells of the likely header."""
        missing = [n for n in self._wanted if not header or self._column(n, header) is None]
        names = self._file.redecode_all(header.cells if header else [])
        hint = "; if that is not its header, give --delimiter or --header-line" * bool(self._filled)
        if len(names) == 1 and len(names[0].split()) > 1:
            hint += ", such as --delimiter space; for free text, give --pattern"
        return NoSuchColumn(self._file.name, missing or self._wanted, names, hint)


def _candidates(lines: list[str], line: int, delimiters: str) -> list[_CandidateRow]:
    """Split the row at index `line` by each delimiter, and return the results, widest first."""
    rows = []
    for delimiter in delimiters:
        record = next(split_records(lines[line:], delimiter, is_last=True))
        rows.append(_CandidateRow(line, delimiter, record.cells, line + record.line_count))
    return sorted(rows, key=lambda row: -len(row.cells))


def _is_counting(cells: list[str], start: int) -> bool:
    """Return whether a row has several numbers, and they count upwards, as pandas' headings do."""
    numbers = [trimmed(cell) for cell in cells if NUMBER.fullmatch(cell)]
    return len(numbers) > 1 and numbers == [str(start + i) for i in range(len(numbers))]


def _has_number(cells: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, cells))


def _is_header_of(cells: list[str], sample: list[list[str]], columns: list[int]) -> bool:
    """Return whether the row just above the data is a header, and not a title.

    A header names every requested column. If it could be prose, it must also be as wide as some row
    of the data.
    """
    is_named = all(i < len(cells) and trimmed(cells[i]) for i in columns)
    fits = any(filled_width(row) <= len(cells) <= len(row) for row in sample)
    is_prose = len(cells) == 1 or any(" " in cell for cell in cells)
    return is_named and (fits or not is_prose)


#: The longest quoted cell, in characters. A longer one is more likely to be many rows between two
#: unmatched quotes.
MAX_QUOTED_LENGTH = 1 << 20

_MISQUOTED = SuspectCell('a quote is not closed; close it, and write "" for one within a cell')
_QUOTE_CONTINUATION = SuspectCell(
    "it may be the rest of a quoted cell above, which is not closed; close that quote"
)
_OVERSIZED_CELL = SuspectCell(
    "a quoted cell has over 1 Mi characters; shorten it, or close its quote sooner"
)


class RowChecker:
    """Decides for each row whether the cell in a stamp's column can be trusted to be the stamp.

    It learns the usual width of a row, and which columns hold long numbers, from a sample of the
    first rows. It must see the rows in order, because an unclosed quote or a different header makes
    the following rows suspect too.
    """

    def __init__(self, layout: CsvLayout, labels: list[int], sample: list[list[str]]) -> None:
        self._width, self._columns = layout.width, layout.columns
        self._read_columns = [*layout.columns, *labels]
        self._names = [_normalise_heading(name) for name in layout.names or []]
        rows = [row for row in sample if filled_width(row) <= self._width]
        #: Cells from this index on are usually blank. It can be less than the header's width,
        #: because a spreadsheet pads the header to the widest row.
        self._filled_width = self._width
        if layout.names:
            min_filled_width = min(map(filled_width, rows), default=0)
            self._filled_width = max(
                filled_width(layout.names), min_filled_width, max(self._columns) + 1
            )
        #: The usual number of cells in a row. It can differ from the header's, because some
        #: programs end each row of data with a delimiter, or omit blank cells at the end.
        widths = [len(row) for row in rows if len(row) > max(self._columns)]
        self.usual_width = self._width if self._width in widths else _most_common(widths)
        self.usual_width = self.usual_width or self._width
        rows = [row for row in rows if self._is_regular(row)] or rows
        stamps = [trimmed(row[i]) for row in rows for i in self._columns if i < len(row)]
        #: The sampled stamps, as they were written.
        self.stamps = list(filter(NUMBER.fullmatch, stamps))
        usual_length = _most_common(map(len, self.stamps)) or LONG_NUMBER_LENGTH
        self._long_length = min(usual_length, LONG_NUMBER_LENGTH)
        shapes = Counter(map(self._long_number_columns, rows)).most_common(1)
        self._usual_number_columns = shapes[0][0] if shapes else frozenset(self._columns)
        #: Set while the rows are under a second header that has different columns.
        self._other_header: SuspectCell | None = None
        #: Describes the latest header if it differs at all, even in columns that are not read.
        self.changed_header = ""
        #: After an unclosed quote, the first flag stays set until a later quote closes it, and the
        #: second also clears at the next regular row.
        self._is_quote_open = self._may_be_in_quote = False

    def is_like_data(self, cells: list[str]) -> bool:
        """Return whether a line has the table's width, and a stamp in the form of those sampled."""
        own = [trimmed(cells[i]) for i in self._columns if len(cells) == self._width]
        forms = [{re.sub("[0-9a-fA-F]", "0", s) for s in each} for each in (own, self.stamps)]
        return any(map(is_long_number, forms[0] & (forms[1] or forms[0])))

    def has_no_pending_fault(self, has_quotes: bool) -> bool:
        """Return whether no earlier fault makes the next chunk suspect.

        `has_quotes` says whether that chunk contains a quote, which could close an open one.
        """
        return not (
            self._other_header or self._may_be_in_quote or (has_quotes and self._is_quote_open)
        )

    def accepts_columns(self, cells_of: Callable[[int], list[str]]) -> bool:
        """Return whether a chunk of rows of the usual width can skip `check_row`.

        The check works on whole columns, for speed. Cells that are usually blank must be blank. If
        the rows are narrower than the header, their long numbers must be in the usual columns.
        """
        width = self.usual_width
        if width >= self._width:
            return not any(any(cells_of(i)) for i in range(self._filled_width, width))
        usual, length = self._usual_number_columns, self._long_length

        def is_as_usual(i: int) -> bool:
            cells = cells_of(i)
            if i not in usual:
                return not any(is_long_number(c, length) for c in cells if len(c) >= length)
            is_plain = min(map(len, cells)) >= length and "".join(cells).isdigit()
            return is_plain or all(is_long_number(cell, length) for cell in cells)

        return usual.issuperset(self._columns) and all(map(is_as_usual, usual.union(range(width))))

    def repeats_header(self, cells: list[str], line: int) -> bool:
        """Return whether a row repeats the header, as happens in concatenated files.

        A row of distinct words with no numbers, and one of the header's names, is a header too. If
        it moves the requested columns or has another width, the result is False, and the rows are
        suspect until the original header appears again.
        """
        cells = cells[1:] if cells[:1] == ["#"] and len(cells) > self._width else cells
        if not self._names or any(map(NUMBER.fullmatch, cells[self._columns[0] :][:1])):
            return False
        names = [_normalise_heading(cell) for cell in cells]
        words = list(filter(None, names))
        if names != self._names and not (
            len(set(words)) == len(words) > 1
            and not set(words).isdisjoint(self._names)
            and not _has_number(words)
            and (self._names[0].startswith("#") or not cells[0].startswith("#"))
        ):
            return False
        is_alike = len(names) == self._width and all(
            names[i] == self._names[i] for i in self._read_columns
        )
        reason = (
            f"line {line} is a second header, with other columns; convert joined files one by "
            "one, or give --header-line"
        )
        self._other_header = None if is_alike else SuspectCell(reason)
        self.changed_header = reason * (names != self._names)
        return is_alike

    def check_row(self, record: CsvRecord, body: str) -> SuspectCell | None:
        """Return why a row's stamps cannot be trusted, or None if they can. `body` is its text."""
        cells = record.cells
        if record.is_misquoted:
            self._is_quote_open = self._may_be_in_quote = True
            return _MISQUOTED
        if self._is_quote_open and body.count('"') % 2:
            self._is_quote_open = self._may_be_in_quote = False
            return _QUOTE_CONTINUATION
        if (
            len(body) > MAX_QUOTED_LENGTH
            and '"' in body
            and max(map(len, cells)) > MAX_QUOTED_LENGTH
        ):
            return _OVERSIZED_CELL
        if self._other_header or self._is_regular(cells):
            self._may_be_in_quote = False
            return self._other_header
        return _QUOTE_CONTINUATION if self._may_be_in_quote else self._check_width(cells)

    def _check_width(self, cells: list[str]) -> SuspectCell | None:
        """Return why a row with too few or too many cells cannot be trusted, or None if it can.

        The row is accepted if it ends before any stamp and has no long number, or if it fits under
        the header and its long numbers are in the usual columns.
        """
        filled, number_columns = filled_width(cells), self._long_number_columns(cells)
        has_nothing = not number_columns and filled <= min(self._columns)
        if has_nothing or (filled <= self._width and number_columns == self._usual_number_columns):
            return None
        if len(cells) < self._width:
            count, usual, hint = len(cells), self._width, "keep the delimiters of blank cells"
        else:
            count = len(cells) if filled <= self._filled_width else filled
            usual = self._filled_width
            hint = "quote any cell that holds the delimiter, and write no separator in a number"
        return SuspectCell(f"it has {count} cells, not {usual}, so they may have shifted; {hint}")

    def _is_regular(self, cells: list[str]) -> bool:
        """Return whether a row has the expected width, and is blank where rows usually are."""
        return len(cells) in (self._width, max(self.usual_width, self._width)) and (
            len(cells) == self._filled_width or filled_width(cells) <= self._filled_width
        )

    def _long_number_columns(self, cells: list[str]) -> frozenset[int]:
        """Return the indices of the cells that hold numbers long enough to be stamps."""
        return frozenset(i for i, c in enumerate(cells) if is_long_number(c, self._long_length))


def _normalise_heading(name: str) -> str:
    """Return a heading without quotes, and normalised for comparison."""
    return normalise_column_name(trimmed(name).strip('"'))


def _most_common(numbers: Iterable[int], least: int = 0) -> int:
    """Return the most common number, or 0 if there are none.

    In a tie, the smallest that is at least `least` wins, because an extra delimiter is more likely
    than a lost one.
    """
    counts = Counter(numbers)
    return max(counts, key=lambda number: (counts[number], number >= least, -number), default=0)
