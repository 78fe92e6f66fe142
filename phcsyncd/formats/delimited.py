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
5. Either path yields a `TableBatch`, with the original bytes and the offset in each row at which
   the new cells belong, and if the format changes, with every column's `Cells`.
"""

import csv
import io
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, compress

from phcsyncd.columns import BLANK, Column
from phcsyncd.errors import Error
from phcsyncd.formats.cells import Cells, RowSyntax, RowText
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
    SPACE,
    ChunkQueue,
    CsvLayout,
    CsvRecord,
    LayoutSearch,
    RowChecker,
    end_of_cell,
    filled_width,
    find_layout,
    is_comment,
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
    parse_spans,
    seems_truncated,
)
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.stamps import has_lost_zone

#: A table for `bytes.translate`, which maps a mask to 1 if its cell holds no stamp.
_LACKS_STAMP = bytes(mask >= BLANK for mask in range(256))
#: A line with nothing but these bytes and delimiters may be empty.
_MAY_BE_BLANK = bytes(b for b in range(256) if b != 10 and (b <= 32 or b == 34 or b > 127))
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
        yield TableBatch([], RowText(file.to_utf8("".join(lines))), is_head=True)
        lines, to_skip = split_lines(text), to_skip - len(lines)
    title, lines = "".join(lines[:to_skip]), _first_lines(file, request, lines[to_skip:], texts)
    reader = _DelimitedReader(file, request, lines, reject)
    del lines  # This generator would otherwise keep them in memory until the file ends.
    if title:
        yield TableBatch([], RowText(file.to_utf8(title)), is_head=True)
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

    def __init__(
        self, file: InputFile, request: TableRequest, lines: list[str], reject: RejectCallback
    ) -> None:
        """Find the layout in the file's first `lines`, which start at any --header-line."""
        self._file, self._request, self._reject = file, request, reject
        self._layout = layout = _find_layout(lines, request, file)
        self._head_lines = lines[: layout.head_lines]
        self._rest = file.to_utf8("".join(lines[layout.head_lines :]))
        unnamed = [DEFAULT_COLUMN] if layout.width == 1 else [""] * layout.width
        self._names = list(map(trimmed, file.redecode_all(layout.names or unnamed)))
        self._labels = [column_index(name, self._names, file.name) for name in request.labels]
        self._names = unique_names(self._names)
        self._newline = line_ending(next(iter(lines), "")) or "\n"
        self._line_number = (file.dialect.header_line or 1) + layout.head_lines
        sample = sample_rows(lines[layout.head_lines :], layout.delimiter)
        self._checker = RowChecker(layout, self._labels, sample)
        self._new_headings = ""
        #: The most recent stamp of each column, against which a truncated last stamp is detected.
        self._last_stamps = [0] * len(layout.columns)
        self._headings = set(self._words("\n".join(layout.names or ())))
        # Between spaces, an empty cell needs quotes.
        self._syntax = RowSyntax(layout.delimiter, null='""' * (layout.delimiter == SPACE))
        self._blank = layout.delimiter + self._syntax.null
        self._changes_format = request.needs_fields
        #: How many lines were not read as rows and must be reported, and the first of them.
        self._passed = ((file.dialect.header_line or 1) - 1) * self._changes_format
        self._first_passed = min(self._passed, 1)

    def header_batch(self) -> TableBatch:
        """Return the batch for the lines above the data, which also carries the table's schema."""
        file, (delimiter, _, columns, _, names) = self._file, self._layout
        number = self._line_number - len(self._head_lines)
        records = list(split_records(self._head_lines, delimiter, is_last=True))
        for cells, count, _ in records[:-1] if names else records:
            self._pass_over(cells, number)
            if self._checker.is_like_data(cells) and not cells[0].startswith("# "):
                why = "is above the header, but seems to be a row; move it, or give --header-line"
                self._reject(f"line {number} {why}", len(columns))
            number += count
        text = self._extend_header(self._head_lines) if self._request.is_written else ""
        dialect = f" in {file.encoding.name}, delimited by {delimiter!r}"
        description = "delimited text" + dialect * self._request.is_rendered
        schema = TableSchema(
            tuple(self._names), tuple(self._names[i] for i in columns), description
        )
        batch = self._batch(
            [Column.empty()] * len(columns), RowText(file.to_utf8(text)), lambda _: []
        )
        return batch._replace(is_head=True, table_schema=schema)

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
        if self._passed:
            which = (
                "left out of the new format"
                if self._changes_format
                else "passed through, though they are as wide as a row"
            )
            where = f"{self._passed} in all, first at line {self._first_passed}"
            self._reject(f"titles, comments or empty rows were {which}: {where}", 0)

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
        if len(data) > MAX_QUOTED_LENGTH or not checker.has_no_pending_fault(b'"' in data):
            return None
        width, first = checker.usual_width, self._line_number
        rows = _RegularRows(self._file, data, delimiter + self._newline, width)
        rows.split(range(width) if self._request.needs_fields else [*indices, *self._labels])
        if not rows.ends or not checker.accepts_columns(rows.texts):
            return None
        columns = [rows.stamps(i, lambda row: f"line {first + row}") for i in indices]
        if not self._are_data(data, columns[0].mask.translate(_LACKS_STAMP)):
            return None
        self._line_number += len(rows.ends)

        cuts = rows.cell_ends(min(width, named_width) - 1)
        row_text = RowText(
            data, cuts, self._syntax, [self._blank * (named_width - width) + delimiter]
        )
        return self._batch(columns, row_text, rows.texts, rows.cells)

    def _are_data(self, data: bytes, is_chosen: bytes) -> bool:
        """Return whether the chosen lines are surely not comments, empty rows or headers."""
        if 1 not in is_chosen:
            return True
        lines = b"\n".join([b"", *compress(data.splitlines(), is_chosen), b""])
        filled = lines.translate(None, _MAY_BE_BLANK + self._layout.delimiter.encode())
        words = self._words(self._file.decode(lines))
        return b"\n#" not in lines and b"\n\n" not in filled and self._headings.isdisjoint(words)

    def _words(self, text: str) -> list[bytes]:
        """Return the cells without their case, digits, quotes and spacing, to seek headings in."""
        cells = self._file.to_utf8(text.replace(self._layout.delimiter, "\n").casefold())
        return cells.translate(None, b' \t_".0123456789\xc2\xa0\xef\xbb\xbf').split()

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
            is_header = self._checker.repeats_header(row, number)
            if self._changes_format and (why := self._checker.changed_header):
                raise Error(f"{self._file.name}: {why}")
            if is_header:
                copied_texts[-1].append(self._with_new_headings(raw))
            elif not self._is_row(body, row):
                self._pass_over(row, number)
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
                    row[width - 1] += body[offset:] * (filled_width(row) > width)
                rows.append(body[:offset] + self._blank * (width - len(row)))
                copied_texts.append([raw[offset:]])
                line_numbers.append(number)
                records.append(row)
        self._line_number += done

        texts = map(str.__add__, map("".join, copied_texts), [*rows, ""])
        parts = list(map(self._file.to_utf8, texts))
        cuts = array("I", accumulate(map(len, parts[:-1])))
        row_text = RowText(b"".join(parts), cuts, self._syntax, [delimiter])

        def cells_of(i: int) -> list[str]:
            """Return a column's text. The last column includes any surplus cells of its row."""
            return [row[i] if i < len(row) else "" for row in records]

        def where(row: int) -> str:
            return f"line {line_numbers[row]}"

        parsed = [parse_cells(column, where, self._file.redecode) for column in cells]
        return self._batch(parsed, row_text, cells_of), "".join(lines[done:])

    def _is_row(self, body: str, cells: list[str]) -> bool:
        """Return whether a line is a row of the table, and not empty or a comment."""
        delimiter, width, columns, _, _ = self._layout
        if body.startswith("#"):
            return not is_comment(
                cells, delimiter, [cells[i] for i in columns if len(cells) == width]
            )
        return body[:1].isalnum() or bool(trimmed(body.replace(delimiter, "").replace('"', "")))

    def _pass_over(self, cells: list[str], number: int) -> None:
        """Count a line that is not read as a row, if the output will lack it or it may be one."""
        is_filled, is_as_wide = filled_width(cells) > 0, max(len(cells), 1) == self._layout.width
        may_be_row = is_filled and is_as_wide and len(cells) > 1
        if may_be_row or (self._changes_format and (is_filled or is_as_wide)):
            self._passed, self._first_passed = self._passed + 1, self._first_passed or number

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
        expected = next(filter(None, reversed(above)), self._last_stamps[which])
        first = "".join(self._checker.stamps[which : which + 1])
        if seems_truncated(stamp, expected) or has_lost_zone(str(cells[which][-1]), first):
            cells[which][-1] = TRUNCATED_STAMP

    def _batch(
        self,
        columns: list[Column],
        row_text: RowText,
        texts_of: Callable[[int], list[str]],
        gather: Callable[[int], Cells] | None = None,
    ) -> TableBatch:
        """Build a batch. `texts_of` returns a column by its index, as `gather` does faster."""
        self._last_stamps = [
            next(filter(None, reversed(column.values)), last)
            for column, last in zip(columns, self._last_stamps, strict=True)
        ]
        file, fields = self._file, {}
        if self._changes_format:
            gather = gather if file.is_utf8(row_text.text) else None
            for i, name in enumerate(self._names):
                fields[name] = gather(i) if gather else Cells.of(file.redecode_all(texts_of(i)))
        return TableBatch(
            columns, row_text, [file.redecode_all(texts_of(i)) for i in self._labels], fields
        )


class _RegularRows:
    """A chunk of rows that were split in C, each one line long and with `width` cells.

    `ends` holds the byte offset at which each row ends, before its newline. It is empty if any row
    is irregular, and the chunk must then be read by the general path.
    """

    def __init__(self, file: InputFile, data: bytes, separators: str, width: int) -> None:
        """`separators` are the delimiter and then the newline. Call `split` next."""
        self._file, self.data, self._width = file, data, width
        self._delimiter, self._newline = separators[:1].encode(), separators[1:].encode()

    def texts(self, column: int) -> list[str]:
        """Return the text of a column's cells."""
        return bulk.read_texts(self.data, self._spans_of(column), self._file.encoding.errors)

    def cells(self, column: int) -> Cells:
        return Cells.gather(self.data, self._spans_of(column), bulk.CSV_QUOTING)

    def stamps(self, column: int, where: Callable[[int], str]) -> Column:
        spans, redecode = self._spans_of(column), self._file.redecode
        return parse_spans(self.data, spans, lambda: self.texts(column), where, redecode)

    def cell_ends(self, column: int) -> Integers:
        """Return the byte offset at which the column's cell ends in each row."""
        if column == self._width - 1:
            return self.ends
        return array("I", bulk.view(self._spans_of(column), "I")[1::2].tobytes())

    def split(self, columns: Iterable[int]) -> None:
        """Find every row's end, and its cells in these columns. Others cost a second pass."""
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
            self.split(range(self._width))
        return self._spans[column]


def _find_layout(lines: list[str], request: TableRequest, file: InputFile) -> CsvLayout:
    """Find the layout, using the request's alternative column names if the header has those."""
    if not request.other_names:
        return find_layout(lines, request.columns, file)
    for columns in (request.columns, request.other_names):
        try:
            header = file.redecode_all(find_layout(lines, columns, file).names or [])
            break
        except NoSuchColumn as error:
            header = list(error.found)
    return find_layout(lines, names_in_use(request, header, file.name) or request.columns, file)


def _renders_as(file: InputFile, suffix: str) -> bool:
    """Return whether the file's own delimiter is the one that an output's suffix implies."""
    delimiter = {".csv": ",", ".tsv": "\t"}.get(suffix)
    if delimiter is None:
        return False
    lines = split_lines(file.opening.decode("latin-1"))[:HEADER_LINES]
    return LayoutSearch(lines, (), file).usual_delimiter() == delimiter


CSV = TableFormat("csv", lambda file: True, _read, is_text=True, renders_as=_renders_as)
