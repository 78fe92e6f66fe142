"""CSV, TSV and one stamp a line. Each row keeps its bytes, and gains cells after its columns.

Delimited text by way of C: the cells of regular rows, and the answers added to any row.
"""

import csv
import io
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, chain

from phcsyncd.columns import BLANK, INVALID, Column, rows_with
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Piece, Reject, Shape, TableFormat, Wanted
from phcsyncd.formats.csv_layout import (
    HEADER_LINES,
    MAX_QUOTED_LENGTH,
    NUMBER,
    SPACE,
    Judge,
    Layout,
    Pieces,
    Record,
    end_of_cell,
    ending,
    find_layout,
    is_certain,
    sample_rows,
    split_line,
    split_records,
    trimmed,
)
from phcsyncd.formats.fields import Added, Addition, Field, Kind, Texts, distinct
from phcsyncd.formats.input_file import CHUNK_BYTES, InputFile, split_lines
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    DEFAULT_HEADINGS,
    Doubt,
    NoSuchColumn,
    as_named,
    index_of,
    is_cut_short,
    parse_cells,
)
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers

#: So many columns are searched for a number, which shows a row with no stamp to be data.
_TELLING_COLUMNS = 16


class PlainRows:
    """Rows that are all one line long and of one width. If any is not, `ends` is empty."""

    def __init__(
        self,
        file: InputFile,
        data: bytes,
        marks: tuple[str, str],
        width: int,
        columns: Iterable[int],
    ) -> None:
        """`marks` are the delimiter and the newline. Other `columns` cost another pass."""
        self._file, self.data, self._width = file, data, width
        self._delimiter, self._newline = map(str.encode, marks)
        self._split(columns)

    def texts(self, column: int) -> list[str]:
        return bulk.read_texts(self.data, self._spans_of(column), self._file.encoding.errors)

    def stamps(self, column: int, where: Callable[[int], str]) -> Column:
        values, mask = bulk.read_stamps(self.data, self._spans_of(column))
        if INVALID in mask:
            return parse_cells(self.texts(column), where, self._file.readable)
        return Column(bulk.view(values, "Q"), where, bytes(mask))

    def cell_ends(self, column: int) -> Integers:
        if column == self._width - 1:
            return self.ends
        return array("I", bulk.view(self._spans_of(column), "I")[1::2].tobytes())

    def may_not_be_data(self, mask: bytes) -> Iterator[str]:
        """The lines with no stamp that may be empty, or a header."""
        if not mask:
            return
        blank = set(rows_with(BLANK, mask))
        for column in range(min(self._width, _TELLING_COLUMNS)):
            if blank:
                _, other = bulk.read_stamps(self.data, self._spans_of(column))
                blank = {row for row in blank if other[row] >= BLANK} if other else set()
        for row in blank.union(rows_with(INVALID, mask)):
            begin = self.ends[row - 1] + len(self._newline) if row else 0
            yield self._file.decode(self.data[begin : self.ends[row]])

    def _split(self, columns: Iterable[int]) -> None:
        wanted = array("I", {column for column in columns if column < self._width})
        found = bulk.split_rows(self.data, self._delimiter, self._newline, self._width, wanted)
        ends, self._spans = found or (bytearray(), {})
        self.ends = bulk.view(ends, "I")

    def _spans_of(self, column: int) -> bytes | bytearray:
        if column >= self._width:
            return bytes(8 * len(self.ends))
        if column not in self._spans:
            self._split(range(self._width))
        return self._spans[column]


def blank_cell(delimiter: str) -> str:
    """With its delimiter before it. Between spaces it must be quoted to be seen."""
    return ' ""' if delimiter == " " else delimiter


def with_added(
    data: bytes,
    cuts: Integers,
    addition: Addition,
    added: Collection[Added],
    delimiter: str,
    padding: str = "",
) -> bytearray:
    """Each cut is where a row's new cells go, after the padding."""
    numbers = b"".join(column for each in added for column in each.numbers)
    status = b"".join(each.status for each in added)
    marks = padding.encode(), delimiter.encode(), _piece(blank_cell(delimiter))
    cells = []
    if addition.has_axis:
        axes = next((each.axes for each in added), ())
        texts = (f'"{axis}"' if delimiter in axis else axis for axis in axes)
        cells = [blank_cell(delimiter), *(delimiter + text for text in texts)]
    axis_cells = "".join(cells).encode(), array("I", accumulate(map(len, cells)))
    codes, endings = b"".join(each.axis_codes for each in added), _endings(addition, delimiter)
    return bulk.insert_answers(data, cuts, *marks, endings, numbers, status, *axis_cells, codes)


@cache
def _endings(addition: Addition, delimiter: str) -> bytes:
    """Each status's cell."""
    return b"".join(_piece(delimiter + addition.words.get(n, "")) for n in range(256))


def _piece(text: str) -> bytes:
    return text.encode().ljust(bulk.PIECE_BYTES - 1) + bytes([len(text)])


#: So much is read at once. Where some row is not regular, it is halved down to the second.
_PLAIN_BYTES, _GENERAL_BYTES = 3 << 18, 1 << 15
_CUT_SHORT = Doubt("the file seems cut short within this stamp; if it is whole, end the line")


class _Rows:
    def __init__(self, file: InputFile, wanted: Wanted, lines: list[str]) -> None:
        """`lines` begin at the header, if the user said where that is."""
        self._file, self._wanted = file, wanted
        self._layout = layout = _find_layout(lines, wanted, file)
        self._head_lines = lines[: layout.head_lines]
        self._rest = file.narrow("".join(lines[layout.head_lines :]))
        unnamed = [DEFAULT_COLUMN] if layout.width == 1 else [""] * layout.width
        self._names = [trimmed(file.readable(name)) for name in layout.names or unnamed]
        self._labels = [index_of(name, self._names, file.name) for name in wanted.labels]
        self._names = distinct(self._names)
        self._newline = ending(next(iter(lines), "")) or "\n"
        self._line_number = (file.dialect.header_line or 1) + layout.head_lines
        sample = sample_rows(lines[layout.head_lines :], layout.delimiter)
        self._judge = Judge(layout, self._labels, sample)
        self._new_headings = ""
        #: Each column's last stamp in the batches so far.
        self._last_stamps = [0] * len(layout.columns)

    def head(self) -> Batch:
        file, (delimiter, _, columns, _, _) = self._file, self._layout
        text = self._new_head(self._head_lines) if self._wanted.is_written else ""
        dialect = f" in {file.encoding.name}, parted by {delimiter!r}"
        spelling = "delimited text" + dialect * self._wanted.is_rendered
        shape = Shape(tuple(self._names), tuple(self._names[i] for i in columns), spelling)
        fields = partial(self._fields, lambda _: [])
        return _head(file, text, len(columns))._replace(fields=fields, shape=shape)

    def batches(self, more: Iterator[bytes]) -> Iterator[Batch]:
        pieces = Pieces(self._file, chain([self._rest], more), self._layout.delimiter)
        for piece in pieces:
            if batch := self._plain_batch(piece):
                yield batch
                continue
            if len(piece) > _GENERAL_BYTES and pieces.halve(piece):
                continue
            batch, rest = self._general_batch(self._file.decode(piece), is_last=False)
            yield batch
            while rest:
                cell = pieces.rest_of_cell(len(rest))
                batch, rest = self._general_batch(rest + cell, is_last=not cell)
                yield batch

    def _new_head(self, lines: list[str]) -> str:
        delimiter, width, columns, _, names = self._layout
        if names is None:
            header = delimiter.join(DEFAULT_HEADINGS) + self._newline
            return "".join(lines) + (header if width == 1 else "")
        addition = self._wanted.addition
        added = addition.names([trimmed(names[i]) for i in columns])
        for name in filter(set(map(trimmed, names)).__contains__, added):
            raise addition.refusal(self._file.name, self._file.readable(name))
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, lineterminator="").writerow(added)
        self._new_headings = delimiter + text.getvalue()
        return self._with_new_headings("".join(lines))

    def _with_new_headings(self, header: str) -> str:
        return header.removesuffix(ending(header)) + self._new_headings + ending(header)

    def _plain_batch(self, data: bytes) -> Batch | None:
        """The quick way, for rows that are all one line long and of the usual width."""
        (delimiter, named_width, indices, _, _), judge = self._layout, self._judge
        if (
            delimiter == SPACE
            or len(data) > MAX_QUOTED_LENGTH
            or not judge.is_at_ease(b'"' in data)
        ):
            return None
        width, first = judge.usual_width, self._line_number
        wanted = [*indices, *self._labels]
        rows = PlainRows(self._file, data, (delimiter, self._newline), width, wanted)
        if not rows.ends or not judge.trusts_cells(rows.texts):
            return None
        columns = [rows.stamps(i, lambda row: f"line {first + row}") for i in indices]
        for line in rows.may_not_be_data(columns[0].mask):
            if _is_empty(line, delimiter) or judge.is_header(split_line(line, delimiter).cells):
                return None
        self._line_number += len(rows.ends)

        def render(added: Sequence[Added]) -> Piece:
            cuts = rows.cell_ends(min(width, named_width) - 1)
            return self._render(rows.data, cuts, added, delimiter * (named_width - width))

        return self._batch(columns, render, rows.texts)

    def _general_batch(self, text: str, is_last: bool) -> tuple[Batch, str]:
        """Return a batch, and the text of a quoted row that has not ended yet."""
        delimiter, width, columns, _, _ = self._layout
        lines, done = split_lines(text), 0
        cells: list[list[str | Doubt]] = [[] for _ in columns]
        rows: list[str] = []
        numbers: list[int] = []
        records: list[list[str]] = []
        #: What comes before the first row, and after each one's new cells.
        gaps: list[list[str]] = [[]]
        for record in self._records(lines, is_last):
            row, number = record.cells, self._line_number + done
            raw = "".join(lines[done : done + record.line_count])
            body = raw.removesuffix(ending(raw))
            done += record.line_count
            if self._judge.repeats_header(row, number):
                gaps[-1].append(self._with_new_headings(raw))
            elif _is_empty(body, delimiter) or _is_comment(body, row, self._layout):
                gaps[-1].append(raw)
            else:
                doubt = self._judge.doubt(record, body)
                for column, i in zip(cells, columns, strict=True):
                    column.append(doubt or (row[i] if i < len(row) else ""))
                if body == raw and not doubt and len(row) - 1 in columns:
                    self._doubt_if_cut_short(cells, columns.index(len(row) - 1))
                # New cells go under their headings, or a surplus stamp would pass for a time.
                cut = len(body)
                if len(row) > width:
                    cut = end_of_cell(body, delimiter, width, record.is_misquoted)
                rows.append(body[:cut] + blank_cell(delimiter) * (width - len(row)))
                gaps.append([raw[cut:]])
                numbers.append(number)
                records.append(row)
        self._line_number += done

        def render(added: Sequence[Added]) -> Piece:
            texts = map(str.__add__, map("".join, gaps), [*rows, ""])
            pieces = list(map(self._file.narrow, texts))
            cuts = array("I", accumulate(map(len, pieces[:-1])))
            return self._render(b"".join(pieces), cuts, added)

        def cells_of(i: int) -> list[str]:
            end = None if i == width - 1 else i + 1  # the last column takes any surplus
            return [delimiter.join(filter(None, row[i:end])) for row in records]

        def where(row: int) -> str:
            return f"line {numbers[row]}"

        parsed = [parse_cells(column, where, self._file.readable) for column in cells]
        return self._batch(parsed, render, cells_of), "".join(lines[done:])

    def _records(self, lines: list[str], is_last: bool) -> Iterator[Record]:
        """Two stray quotes make one record of the rows between them, mostly of another width."""
        delimiter, width, _, _, _ = self._layout
        done = 0
        for record in split_records(lines, delimiter, is_last):
            start, done = done, done + record.line_count
            is_odd = record.line_count > 1 and len(record.cells) != width
            if is_odd and all(line.count(delimiter) == width - 1 for line in lines[start:done]):
                yield from (split_line(line, delimiter) for line in lines[start:done])
            else:
                yield record

    def _doubt_if_cut_short(self, cells: list[list[str | Doubt]], which: int) -> None:
        """For the column in whose cell the file ends."""
        *above, stamp = parse_cells(cells[which], str, self._file.readable).values
        if is_cut_short(stamp, next(filter(None, reversed(above)), self._last_stamps[which])):
            cells[which][-1] = _CUT_SHORT

    def _batch(
        self,
        columns: list[Column],
        render: Callable[[Sequence[Added]], Piece],
        cells_of: Callable[[int], list[str]],
    ) -> Batch:
        self._last_stamps = [
            next(filter(None, reversed(column.values)), last)
            for column, last in zip(columns, self._last_stamps, strict=True)
        ]
        labels = [self._file.all_readable(cells_of(i)) for i in self._labels]
        return Batch(columns, render, labels, partial(self._fields, cells_of))

    def _fields(self, cells_of: Callable[[int], list[str]]) -> list[Field]:
        def texts(i: int) -> Texts:
            cells = self._file.all_readable(cells_of(i))
            return cells if all(cells) else [cell or None for cell in cells]

        kinds = dict.fromkeys(self._layout.columns, Kind.UNKNOWN_STAMPS)
        names = enumerate(self._names)
        return [Field(name, kinds.get(i, Kind.UNKNOWN), partial(texts, i)) for i, name in names]

    def _render(
        self, data: bytes, cuts: Integers, added: Sequence[Added], padding: str = ""
    ) -> Piece:
        file = self._file
        rows = with_added(data, cuts, self._wanted.addition, added, self._layout.delimiter, padding)
        return file.encode(file.decode(rows)) if file.encoding.is_wide else rows


def _find_layout(lines: list[str], wanted: Wanted, file: InputFile) -> Layout:
    """Under whichever names the columns have."""
    if not wanted.other_names:
        return find_layout(lines, wanted.columns, file)
    for columns in (wanted.columns, wanted.other_names):
        try:
            header = list(map(file.readable, find_layout(lines, columns, file).names or ()))
            break
        except NoSuchColumn as error:
            header = list(error.found)
    return find_layout(lines, as_named(wanted, header, file.name) or wanted.columns, file)


def _is_empty(body: str, delimiter: str) -> bool:
    return not body[:1].isalnum() and not trimmed(body.replace(delimiter, "").replace('"', ""))


def _is_comment(body: str, row: list[str], layout: Layout) -> bool:
    """A row may begin with # and be no comment."""
    return body.startswith("#") and not (
        len(row) == layout.width and any(NUMBER.fullmatch(row[i]) for i in layout.columns)
    )


def _head(file: InputFile, text: str, column_count: int) -> Batch:
    return Batch([Column.empty()] * column_count, lambda _: file.encode(text), is_head=True)


def _first_lines(
    file: InputFile, wanted: Wanted, lines: list[str], texts: Iterator[str]
) -> list[str]:
    """Add enough to find the layout in, unless the lines are very long or slow to come."""
    while len(lines) < HEADER_LINES and sum(map(len, lines)) < CHUNK_BYTES:
        if file.is_idle() and is_certain(lines, wanted.columns, file):
            break
        if (text := next(texts, None)) is None:
            break
        lines += split_lines(text)
    return lines


def _read(file: InputFile, wanted: Wanted, reject: Reject) -> Iterator[Batch]:
    pieces, first_line = file.lines(_PLAIN_BYTES), file.dialect.header_line or 1
    texts = map(file.decode, pieces)
    lines, to_skip = split_lines(next(texts, "")), first_line - 1
    while file.dialect.header_line and len(lines) <= to_skip:
        if (text := next(texts, None)) is None:
            count = first_line - 1 - to_skip + len(lines)
            raise Error(f"{file.name} has {count} lines, so --header-line can't be {first_line}")
        yield _head(file, "".join(lines), 0)
        lines, to_skip = split_lines(text), to_skip - len(lines)
    rows = _Rows(file, wanted, _first_lines(file, wanted, lines[to_skip:], texts))
    if to_skip:
        yield _head(file, "".join(lines[:to_skip]), 0)
    del lines  # or they would be kept for as long as the file lasts
    yield rows.head()
    yield from rows.batches(pieces)


def _renders_as(file: InputFile, suffix: str) -> bool:
    """CSV has many delimiters, but TSV has one."""
    if suffix != ".tsv":
        return suffix == ".csv" and file.suffix != ".tsv"
    has_tabs = 2 * file.head.count(b"\t") >= file.head.count(b"\n")
    return file.dialect.delimiter == "\t" if file.dialect.delimiter else has_tabs


CSV = TableFormat("csv", lambda file: True, _read, is_text=True, renders_as=_renders_as)
