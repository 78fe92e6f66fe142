"""CSV, TSV and one stamp a line. Each row keeps its bytes, and gains cells after its columns."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from phcsyncd.answers import Times
from phcsyncd.columns import Column
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Reject, TableFormat, Wanted
from phcsyncd.formats.csv_doubts import MAX_QUOTED_LENGTH, Judge
from phcsyncd.formats.csv_layout import HEADER_LINES, Layout, find_layout, sample_rows
from phcsyncd.formats.csv_records import (
    NUMBER,
    SPACE,
    Record,
    Texts,
    end_of_cell,
    ending,
    reader,
    split_line,
    split_records,
    trimmed,
)
from phcsyncd.formats.input_file import CHUNK_BYTES, InputFile, split_lines
from phcsyncd.formats.table import (
    DEFAULT_HEADINGS,
    SUFFIXES,
    Doubt,
    already_converted,
    blank_cell,
    extend_rows,
    is_cut_short,
    parse_cells,
)

_CUT_SHORT = Doubt("the file seems cut short within this stamp; if it is whole, end the line")


class _Rows:
    def __init__(self, file: InputFile, layout: Layout, lines: list[str], first_line: int) -> None:
        """`lines` are those that the layout was found in, and begin at the file's `first_line`."""
        self._file, self._layout = file, layout
        self._newline = ending(next(iter(lines), "")) or "\n"
        self._line_number = first_line + layout.head_lines
        self._judge = Judge(layout, sample_rows(lines[layout.head_lines :], layout.delimiter))
        self._new_headings = ""
        #: Each column's last stamp in the batches so far.
        self._last_stamps = [0] * len(layout.columns)

    def batches(self, texts: Texts) -> Iterator[Batch]:
        for text in texts:
            if batch := self._plain_batch(text):
                yield batch
                continue
            batch, rest = self._general_batch(text, is_last=False)
            yield batch
            while rest:
                more = texts.rest_of_cell(len(rest))
                batch, rest = self._general_batch(rest + more, is_last=not more)
                yield batch

    def new_head(self, lines: list[str]) -> str:
        delimiter, width, columns, _, names = self._layout
        if names is None:
            header = delimiter.join(DEFAULT_HEADINGS) + self._newline
            return "".join(lines) + (header if width == 1 else "")
        added = [trimmed(names[i]) + suffix for i in columns for suffix in SUFFIXES]
        for name in set(added) & set(names):
            raise already_converted(self._file.name, self._file.readable(name))
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, lineterminator="").writerow(added)
        self._new_headings = delimiter + text.getvalue()
        return self._with_new_headings("".join(lines))

    def _with_new_headings(self, header: str) -> str:
        return header.removesuffix(ending(header)) + self._new_headings + ending(header)

    def _plain_batch(self, text: str) -> Batch | None:
        """The quick way, for rows that are all one line long and of the usual width."""
        delimiter, newline, has_quotes = self._layout.delimiter, self._newline, '"' in text
        is_plain = delimiter != SPACE and len(text) <= MAX_QUOTED_LENGTH
        if not (is_plain and self._judge.is_at_ease(has_quotes)):
            return None
        *rows, unended = text.split(newline)
        marks = _only(text, delimiter + "\r\n")
        has_other_endings = len(marks) - marks.count(delimiter) != len(rows) * len(newline)
        if unended or not rows or has_other_endings or _has_comment(text):
            return None
        width, first = self._judge.usual_width, self._line_number
        flat = (
            self._quoted_cells(rows, width) if has_quotes else self._bare_cells(rows, marks, width)
        )
        if flat is None or not self._judge.trusts_cells(flat):
            return None
        cells = [flat[i::width] for i in self._layout.columns]
        columns = self._parse(cells, lambda i: f"line {first + i}")
        for i in columns[0].masked():
            if _is_empty(rows[i], delimiter) or self._judge.is_header(
                flat[i * width : (i + 1) * width]
            ):
                return None
        surplus = delimiter * (width - self._layout.width)
        if surplus and text.count(surplus + newline) < len(rows):
            return None
        if width != self._layout.width:
            padding = delimiter * (self._layout.width - width)
            rows = [row.removesuffix(surplus) + padding for row in rows]
        self._line_number += len(rows)
        end = surplus + newline
        return self._batch(
            columns, lambda answers: end.join(extend_rows(rows, answers, delimiter)) + end
        )

    def _bare_cells(self, rows: list[str], marks: str, width: int) -> list[str] | None:
        """All the cells, or None unless the delimiters and endings make whole rows."""
        delimiter = self._layout.delimiter
        if marks != (delimiter * (width - 1) + self._newline) * len(rows):
            return None
        return delimiter.join(rows).split(delimiter)

    def _quoted_cells(self, rows: list[str], width: int) -> list[str] | None:
        try:
            parsed = list(reader(rows, self._layout.delimiter))
        except csv.Error:
            return None
        if len(parsed) != len(rows) or set(map(len, parsed)) != {width}:
            return None
        return list(chain.from_iterable(parsed))

    def _general_batch(self, text: str, is_last: bool) -> tuple[Batch, str]:
        """Return a batch, and the text of a quoted row that has not ended yet."""
        delimiter, width, columns, _, _ = self._layout
        lines, done = split_lines(text), 0
        cells: list[list[str | Doubt]] = [[] for _ in columns]
        rows: list[str] = []
        numbers: list[int] = []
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
        self._line_number += done

        def render(answers: Sequence[Times]) -> str:
            extended = ["", *extend_rows(rows, answers, delimiter)]
            return "".join(map(str.__add__, extended, map("".join, gaps)))

        parsed = self._parse(cells, lambda i: f"line {numbers[i]}")
        return self._batch(parsed, render), "".join(lines[done:])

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

    def _parse(
        self, cells: Sequence[Sequence[str | Doubt]], where: Callable[[int], str]
    ) -> list[Column]:
        return [parse_cells(column, where, self._file.readable) for column in cells]

    def _batch(self, columns: list[Column], render: Callable[[Sequence[Times]], str]) -> Batch:
        self._last_stamps = [
            next(filter(None, reversed(column.values)), last)
            for column, last in zip(columns, self._last_stamps, strict=True)
        ]
        return Batch(columns, lambda answers: self._file.encode(render(answers)))


def _only(text: str, kept: str) -> str:
    """Drop every character but those in `kept`."""
    others = bytes(range(256)).translate(None, kept.encode())
    return text.encode("ascii", "ignore").translate(None, others).decode()


def _is_empty(body: str, delimiter: str) -> bool:
    return not body[:1].isalnum() and not trimmed(body.replace(delimiter, "").replace('"', ""))


def _has_comment(text: str) -> bool:
    return "#" in text and (text[0] == "#" or "\n#" in text or "\r#" in text)


def _is_comment(body: str, row: list[str], layout: Layout) -> bool:
    """A row may begin with # and be no comment."""
    return body.startswith("#") and not (
        len(row) == layout.width and any(NUMBER.fullmatch(row[i]) for i in layout.columns)
    )


def _unchanged(file: InputFile, text: str, column_count: int) -> Batch:
    return Batch([Column.empty()] * column_count, lambda _: file.encode(text))


def _first_lines(lines: list[str], texts: Iterator[str]) -> list[str]:
    """Add enough to find the layout in, unless the lines are very long."""
    while len(lines) < HEADER_LINES and sum(map(len, lines)) < CHUNK_BYTES:
        if (text := next(texts, None)) is None:
            break
        lines += split_lines(text)
    return lines


def _read(file: InputFile, wanted: Wanted, reject: Reject) -> Iterator[Batch]:
    texts, first_line = file.texts(), file.dialect.header_line or 1
    lines, to_skip = split_lines(next(texts, "")), first_line - 1
    while file.dialect.header_line and len(lines) <= to_skip:
        if (text := next(texts, None)) is None:
            count = first_line - 1 - to_skip + len(lines)
            raise Error(f"{file.name} has {count} lines, so --header-line can't be {first_line}")
        yield _unchanged(file, "".join(lines), len(wanted.columns) or 1)
        lines, to_skip = split_lines(text), to_skip - len(lines)
    title, lines = "".join(lines[:to_skip]), _first_lines(lines[to_skip:], texts)

    layout = find_layout(lines, wanted.columns, file)
    rows = _Rows(file, layout, lines, first_line)
    head = rows.new_head(lines[: layout.head_lines]) if wanted.is_rendered else ""
    yield _unchanged(file, title + head, len(layout.columns))
    texts = chain(["".join(lines[layout.head_lines :])], texts)
    del lines  # or they would be kept for as long as the file lasts
    yield from rows.batches(Texts(texts, layout.delimiter))


CSV = TableFormat("csv", lambda file: True, _read, is_text=True)
