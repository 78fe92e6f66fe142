"""The codec for delimited text: CSV, TSV, space-aligned columns, and one stamp on each line.

Every row keeps its original bytes, and the answers are inserted as new cells after the header's
last column. A stamp passes through this module as follows:

1. `_read` collects the first lines, in which `csv_layout.find_layout` finds the delimiter, the
   header and the index of the stamp's column. `_DelimitedReader.header_batch` gives the header,
   with the new column names appended.
2. `_DelimitedReader.batches` takes the rest of the file in chunks of whole lines.
3. `_fast_batch` handles a chunk in which every row is one line with the usual number of cells.
   Through `_RegularRows`, C code locates the stamp's cell and parses it into a uint64.
4. Any other chunk goes to `_general_batch`, which splits it with the csv module. It passes
   comments, blank lines and repeated headers through, and asks `csv_layout.RowChecker` whether each
   row's cells may have shifted. `table.parse_cells` then parses the stamp.
5. Either path yields a `TableBatch`. Its `RowText` has the original bytes and the offset in each row
   at which the new cells belong. For output in another format, it has every column's `Cells`.
"""

import csv
import io
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain

from phcsyncd.columns import BLANK, INVALID, Column, rows_with
from phcsyncd.errors import Error
from phcsyncd.formats.cells import Cells, CellType, RowSyntax, RowText
from phcsyncd.formats.codec import (
    RejectCallback,
    TableBatch,
    TableFormat,
    TableRequest,
    TableSchema,
)
from phcsyncd.formats.csv_layout import (
    HEADER_LINES,
    MAX_QUOTED_LENGTH,
    NUMBER,
    SPACE,
    ChunkQueue,
    CsvLayout,
    CsvRecord,
    RowChecker,
    end_of_cell,
    find_layout,
    is_layout_certain,
    line_ending,
    sample_rows,
    split_line,
    split_records,
    trimmed,
)
from phcsyncd.formats.fields import unique_names
from phcsyncd.formats.input_file import CHUNK_BYTES, InputFile, split_lines
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    DEFAULT_HEADINGS,
    TRUNCATED_STAMP,
    NoSuchColumn,
    SuspectCell,
    column_index,
    names_in_use,
    parse_cells,
    seems_truncated,
)
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers

#: A row without a stamp is known to be data if it has a number in one of this many first columns.
_NUMBER_SEARCH_COLUMNS = 16
#: Chunks of the first size are tried on the fast path. A chunk with an irregular row is halved
#: until it is within the second size, so that few regular rows take the slow general path.
_FAST_CHUNK_BYTES, _GENERAL_CHUNK_BYTES = 3 << 18, 1 << 15


def _read(file: InputFile, request: TableRequest, reject: RejectCallback) -> Iterator[TableBatch]:
    """Yield the batches of a delimited file: the lines above the data, and then the rows.

    The lines above a --header-line are passed through without being parsed.
    """
    chunks, first_line = file.lines(_FAST_CHUNK_BYTES), file.dialect.header_line or 1
    texts = map(file.decode, chunks)
    lines, to_skip = split_lines(next(texts, "")), first_line - 1
    while file.dialect.header_line and len(lines) <= to_skip:
        if (text := next(texts, None)) is None:
            count = first_line - 1 - to_skip + len(lines)
            raise Error(f"{file.name} has {count} lines, so --header-line can't be {first_line}")
        yield _batch_without_rows(file, "".join(lines), column_count=0)
        lines, to_skip = split_lines(text), to_skip - len(lines)
    reader = _DelimitedReader(file, request, _first_lines(file, request, lines[to_skip:], texts))
    if to_skip:
        yield _batch_without_rows(file, "".join(lines[:to_skip]), column_count=0)
    del lines  # This generator would otherwise keep them in memory until the file ends.
    yield reader.header_batch()
    yield from reader.batches(chunks)


def _first_lines(
    file: InputFile, request: TableRequest, lines: list[str], texts: Iterator[str]
) -> list[str]:
    """Extend `lines` until there are enough to find the layout in, and return them.

    Reading stops early if the lines are very long, or if a pipe is idle and the layout is already
    certain.
    """
    while len(lines) < HEADER_LINES and sum(map(len, lines)) < CHUNK_BYTES:
        if file.is_idle() and is_layout_certain(lines, request.columns, file):
            break
        if (text := next(texts, None)) is None:
            break
        lines += split_lines(text)
    return lines


class _DelimitedReader:
    """Reads one delimited file in batches, and tracks line numbers and faults across them."""

    def __init__(self, file: InputFile, request: TableRequest, lines: list[str]) -> None:
        """Find the layout in the file's first `lines`, which start at any --header-line."""
        self._file, self._request = file, request
        self._layout = layout = _find_layout(lines, request, file)
        self._head_lines = lines[: layout.head_lines]
        self._rest = file.to_utf8("".join(lines[layout.head_lines :]))
        unnamed = [DEFAULT_COLUMN] if layout.width == 1 else [""] * layout.width
        self._names = [trimmed(file.redecode(name)) for name in layout.names or unnamed]
        self._labels = [column_index(name, self._names, file.name) for name in request.labels]
        self._names = unique_names(self._names)
        self._newline = line_ending(next(iter(lines), "")) or "\n"
        self._line_number = (file.dialect.header_line or 1) + layout.head_lines
        sample = sample_rows(lines[layout.head_lines :], layout.delimiter)
        self._checker = RowChecker(layout, self._labels, sample)
        self._new_headings = ""
        #: The most recent stamp of each column, against which a truncated last stamp is detected.
        self._last_stamps = [0] * len(layout.columns)

    def header_batch(self) -> TableBatch:
        """Return the batch for the lines above the data, which also carries the table's schema."""
        file, (delimiter, _, columns, _, _) = self._file, self._layout
        text = self._extend_header(self._head_lines) if self._request.is_written else ""
        dialect = f" in {file.encoding.name}, delimited by {delimiter!r}"
        description = "delimited text" + dialect * self._request.is_rendered
        schema = TableSchema(
            tuple(self._names), tuple(self._names[i] for i in columns), description
        )
        fields = self._fields(lambda _, kind: Cells.of([], kind))
        return _batch_without_rows(file, text, len(columns))._replace(
            fields=fields, table_schema=schema
        )

    def batches(self, more: Iterator[bytes]) -> Iterator[TableBatch]:
        """Yield batches for the data among the first lines, and then for the chunks in `more`."""
        chunks = ChunkQueue(self._file, chain([self._rest], more), self._layout.delimiter)
        for chunk in chunks:
            if batch := self._fast_batch(chunk):
                yield batch
                continue
            if len(chunk) > _GENERAL_CHUNK_BYTES and chunks.halve(chunk):
                continue
            batch, rest = self._general_batch(self._file.decode(chunk), is_last=False)
            yield batch
            while rest:
                cell = chunks.rest_of_cell(len(rest))
                batch, rest = self._general_batch(rest + cell, is_last=not cell)
                yield batch

    def _extend_header(self, lines: list[str]) -> str:
        """Return the lines above the data, with the added column names appended to the header.

        A bare list of stamps gains a header, and a wider table without a header does not. It is an
        error if the header already has one of the added names.
        """
        delimiter, width, columns, _, names = self._layout
        if names is None:
            header = delimiter.join(DEFAULT_HEADINGS) + self._newline
            return "".join(lines) + (header if width == 1 else "")
        addition = self._request.addition
        added = addition.names([trimmed(names[i]) for i in columns])
        for name in filter(set(map(trimmed, names)).__contains__, added):
            raise addition.already_present_error(self._file.name, self._file.redecode(name))
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, lineterminator="").writerow(added)
        self._new_headings = delimiter + text.getvalue()
        return self._with_new_headings("".join(lines))

    def _with_new_headings(self, header: str) -> str:
        """Return the header with the added column names before its line ending."""
        return header.removesuffix(line_ending(header)) + self._new_headings + line_ending(header)

    def _fast_batch(self, data: bytes) -> TableBatch | None:
        """Read a chunk in C, or return None if it needs the general path.

        Every row must be one line long, have the usual number of cells, and be data, and no fault
        in an earlier row may make these rows suspect.
        """
        (delimiter, named_width, indices, _, _), checker = self._layout, self._checker
        if (
            delimiter == SPACE
            or len(data) > MAX_QUOTED_LENGTH
            or not checker.has_no_pending_fault(b'"' in data)
        ):
            return None
        width, first = checker.usual_width, self._line_number
        wanted = range(width) if self._request.needs_fields else [*indices, *self._labels]
        rows = _RegularRows(self._file, data, (delimiter, self._newline), width, wanted)
        if not rows.ends or not checker.accepts_columns(rows.texts):
            return None
        columns = [rows.stamps(i, lambda row: f"line {first + row}") for i in indices]
        for line in rows.possible_non_data_lines(columns[0].mask):
            if _is_empty(line, delimiter) or checker.is_header(split_line(line, delimiter).cells):
                return None
        self._line_number += len(rows.ends)

        cuts = rows.cell_ends(min(width, named_width) - 1)
        row_text = self._row_text(data, cuts, missing_cells=max(named_width - width, 0))
        return self._batch(columns, row_text, rows.texts, self._fields(rows.cells))

    def _general_batch(self, text: str, is_last: bool) -> tuple[TableBatch, str]:
        """Read any chunk with the csv module, row by row.

        Return the batch, and the text of a final row whose quoted cell is not closed within the
        chunk. If `is_last` is true, no more text follows, so that quote is treated as a fault.
        """
        delimiter, width, columns, _, _ = self._layout
        lines, done = split_lines(text), 0
        cells: list[list[str | SuspectCell]] = [[] for _ in columns]
        rows: list[str] = []
        line_numbers: list[int] = []
        records: list[list[str]] = []
        #: The text to copy unchanged before the first row, and after each row's new cells.
        copied_texts: list[list[str]] = [[]]
        for record in self._records(lines, is_last):
            row, number = record.cells, self._line_number + done
            raw = "".join(lines[done : done + record.line_count])
            body = raw.removesuffix(line_ending(raw))
            done += record.line_count
            if self._checker.repeats_header(row, number):
                copied_texts[-1].append(self._with_new_headings(raw))
            elif _is_empty(body, delimiter) or _is_comment(body, row, self._layout):
                copied_texts[-1].append(raw)
            else:
                suspect = self._checker.check_row(record, body)
                for column, i in zip(cells, columns, strict=True):
                    column.append(suspect or (row[i] if i < len(row) else ""))
                if body == raw and not suspect and len(row) - 1 in columns:
                    self._mark_if_truncated(cells, columns.index(len(row) - 1))
                # The new cells go under their own headings, before any surplus cells. Otherwise a
                # surplus stamp would appear in the column of times.
                offset = len(body)
                if len(row) > width:
                    offset = end_of_cell(body, delimiter, width, record.is_misquoted)
                rows.append(
                    body[:offset] + (delimiter + _syntax(delimiter).null) * (width - len(row))
                )
                copied_texts.append([raw[offset:]])
                line_numbers.append(number)
                records.append(row)
        self._line_number += done

        texts = map(str.__add__, map("".join, copied_texts), [*rows, ""])
        parts = list(map(self._file.to_utf8, texts))
        row_text = self._row_text(b"".join(parts), array("I", accumulate(map(len, parts[:-1]))))

        def cells_of(i: int) -> list[str]:
            """Return a column's text. The last column includes any surplus cells of its row."""
            end = None if i == width - 1 else i + 1
            return [delimiter.join(filter(None, row[i:end])) for row in records]

        def where(row: int) -> str:
            return f"line {line_numbers[row]}"

        parsed = [parse_cells(column, where, self._file.redecode) for column in cells]
        fields = self._fields(lambda i, kind: Cells.of(self._file.redecode_all(cells_of(i)), kind))
        return self._batch(parsed, row_text, cells_of, fields), "".join(lines[done:])

    def _records(self, lines: list[str], is_last: bool) -> Iterator[CsvRecord]:
        """Split lines into records, and undo the merging of rows by two unmatched quotes.

        Two such quotes make one multi-line record of all the rows between them. If that record has
        the wrong number of cells and each of its lines has the right number, the lines are taken as
        separate rows.
        """
        delimiter, width, _, _, _ = self._layout
        done = 0
        for record in split_records(lines, delimiter, is_last):
            start, done = done, done + record.line_count
            has_wrong_width = record.line_count > 1 and len(record.cells) != width
            if has_wrong_width and all(
                line.count(delimiter) == width - 1 for line in lines[start:done]
            ):
                yield from (split_line(line, delimiter) for line in lines[start:done])
            else:
                yield record

    def _mark_if_truncated(self, cells: list[list[str | SuspectCell]], which: int) -> None:
        """Mark the last cell of column `which` as suspect if it seems to have lost digits.

        This is called when the file ends in that cell, with no newline after it.
        """
        *above, stamp = parse_cells(cells[which], str, self._file.redecode).values
        if seems_truncated(stamp, next(filter(None, reversed(above)), self._last_stamps[which])):
            cells[which][-1] = SuspectCell(TRUNCATED_STAMP)

    def _batch(
        self,
        columns: list[Column],
        row_text: RowText,
        cells_of: Callable[[int], list[str]],
        fields: dict[str, Cells],
    ) -> TableBatch:
        """Build the batch for either path. `cells_of` returns the text of a column by its index."""
        self._last_stamps = [
            next(filter(None, reversed(column.values)), last)
            for column, last in zip(columns, self._last_stamps, strict=True)
        ]
        labels = [self._file.redecode_all(cells_of(i)) for i in self._labels]
        return TableBatch(columns, row_text, labels, fields)

    def _fields(self, cells_of: Callable[[int, CellType], Cells]) -> dict[str, Cells]:
        """Return all the columns, if the output has another format. Stamps are never signed."""
        kinds = dict.fromkeys(self._layout.columns, CellType.UINT)
        names = enumerate(self._names if self._request.needs_fields else ())
        return {name: cells_of(i, kinds.get(i, CellType.ANY)) for i, name in names}

    def _row_text(self, data: bytes, cuts: Integers, missing_cells: int = 0) -> RowText:
        """Return rows in which the new cells go at `cuts`, after some blank cells."""
        syntax = _syntax(self._layout.delimiter)
        lead = (syntax.delimiter + syntax.null) * missing_cells + syntax.delimiter
        return RowText(data, cuts, syntax, [lead])


class _RegularRows:
    """A chunk of rows that were split in C, each one line long and with `width` cells.

    `ends` holds the byte offset at which each row ends, before its newline. It is empty if any row
    is irregular, and the chunk must then be read by the general path.
    """

    def __init__(
        self,
        file: InputFile,
        data: bytes,
        separators: tuple[str, str],
        width: int,
        columns: Iterable[int],
    ) -> None:
        """Split the chunk. `separators` are the delimiter and the newline.

        Only the cells of `columns` are located. Asking for another column later costs a second
        pass.
        """
        self._file, self.data, self._width = file, data, width
        self._delimiter, self._newline = map(str.encode, separators)
        self._split(columns)

    def texts(self, column: int) -> list[str]:
        """Return the text of a column's cells."""
        return bulk.read_texts(self.data, self._spans_of(column), self._file.encoding.errors)

    def cells(self, column: int, kind: CellType) -> Cells:
        """Return a column for output in another format."""
        if self._is_utf8:
            return Cells.gather(self.data, self._spans_of(column), bulk.CSV_QUOTING, kind)
        return Cells.of(self._file.redecode_all(self.texts(column)), kind)

    @cached_property
    def _is_utf8(self) -> bool:
        return self._file.is_utf8(self.data)

    def stamps(self, column: int, where: Callable[[int], str]) -> Column:
        """Parse a column's cells as stamps. `where` describes a row's location, for messages.

        If C cannot parse some cell, the column is parsed again in Python, which accepts more
        spellings and explains what is wrong with an invalid cell.
        """
        values, mask = bulk.read_stamps(self.data, self._spans_of(column))
        if INVALID in mask:
            return parse_cells(self.texts(column), where, self._file.redecode)
        return Column(bulk.view(values, "Q"), where, bytes(mask))

    def cell_ends(self, column: int) -> Integers:
        """Return the byte offset at which the column's cell ends in each row."""
        if column == self._width - 1:
            return self.ends
        return array("I", bulk.view(self._spans_of(column), "I")[1::2].tobytes())

    def possible_non_data_lines(self, mask: bytes) -> Iterator[str]:
        """Yield the lines that have no valid stamp and might be empty lines or repeated headers.

        `mask` is the mask of the first column of stamps. A row with a blank stamp is not yielded if
        another of its cells is a number.
        """
        if not mask:
            return
        blank = set(rows_with(BLANK, mask))
        for column in range(min(self._width, _NUMBER_SEARCH_COLUMNS)):
            if blank:
                _, other = bulk.read_stamps(self.data, self._spans_of(column))
                blank = {row for row in blank if other[row] >= BLANK} if other else set()
        for row in blank.union(rows_with(INVALID, mask)):
            begin = self.ends[row - 1] + len(self._newline) if row else 0
            yield self._file.decode(self.data[begin : self.ends[row]])

    def _split(self, columns: Iterable[int]) -> None:
        """Find the end of every row, and the start and end of its cells in the given columns."""
        wanted = array("I", {column for column in columns if column < self._width})
        found = bulk.split_rows(self.data, self._delimiter, self._newline, self._width, wanted)
        ends, self._spans = found or (bytearray(), {})
        self.ends = bulk.view(ends, "I")

    def _spans_of(self, column: int) -> bytes | bytearray:
        """Return a column's start and end offsets, as two uint32 for each row.

        A column beyond the width of the rows has empty cells.
        """
        if column >= self._width:
            return bytes(8 * len(self.ends))
        if column not in self._spans:
            self._split(range(self._width))
        return self._spans[column]


def _find_layout(lines: list[str], request: TableRequest, file: InputFile) -> CsvLayout:
    """Find the layout, using the request's alternative column names if the header has those."""
    if not request.other_names:
        return find_layout(lines, request.columns, file)
    for columns in (request.columns, request.other_names):
        try:
            header = list(map(file.redecode, find_layout(lines, columns, file).names or ()))
            break
        except NoSuchColumn as error:
            header = list(error.found)
    return find_layout(lines, names_in_use(request, header, file.name) or request.columns, file)


def _is_empty(body: str, delimiter: str) -> bool:
    """Return whether a line holds nothing but delimiters, quotes and white space."""
    return not body[:1].isalnum() and not trimmed(body.replace(delimiter, "").replace('"', ""))


def _is_comment(body: str, row: list[str], layout: CsvLayout) -> bool:
    """Return whether a line is a comment.

    A line that begins with # is still data if it has the table's width and a number in a column of
    stamps.
    """
    return body.startswith("#") and not (
        len(row) == layout.width and any(NUMBER.fullmatch(row[i]) for i in layout.columns)
    )


def _batch_without_rows(file: InputFile, text: str, column_count: int) -> TableBatch:
    """Return a batch with no rows, which renders as `text`."""
    return TableBatch([Column.empty()] * column_count, RowText(file.to_utf8(text)), is_head=True)


def _syntax(delimiter: str) -> RowSyntax:
    """Return how cells are added to a row. Between spaces, an empty cell needs quotes."""
    return RowSyntax(delimiter, null='""' * (delimiter == SPACE))


def _renders_as(file: InputFile, suffix: str) -> bool:
    """Return whether the file's own delimiter suits an output with this suffix.

    A .csv output may have any delimiter, unless the input is named .tsv. A .tsv output needs tabs.
    """
    if suffix == file.suffix or suffix != ".tsv":
        return suffix == file.suffix or (suffix == ".csv" and file.suffix != ".tsv")
    has_tabs = 2 * file.head.count(b"\t") >= file.head.count(b"\n")
    return file.dialect.delimiter == "\t" if file.dialect.delimiter else has_tabs


CSV = TableFormat("csv", lambda file: True, _read, is_text=True, renders_as=_renders_as)
