"""CSV, TSV and one stamp a line. Each row keeps its bytes, and gains cells at its end."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from phcsyncd.answers import Times
from phcsyncd.columns import Column
from phcsyncd.formats.codec import Batch, Reject, TableFormat, Wanted
from phcsyncd.formats.csv_layout import NUMBER, Layout, find_layout, split_rows, trimmed
from phcsyncd.formats.input_file import InputFile, split_lines
from phcsyncd.formats.table import (
    DEFAULT_HEADINGS,
    SUFFIXES,
    already_converted,
    extend_rows,
    parse_cells,
)

#: A quote that stays open for longer is taken for a stray one.
MAX_QUOTED_LENGTH = 1 << 20


class _Rows:
    def __init__(self, file: InputFile, layout: Layout, newline: str) -> None:
        self._file, self._layout, self._newline = file, layout, newline
        self._line_number = layout.head_lines + 1

    def batches(self, texts: Iterable[str]) -> Iterator[Batch]:
        rest = ""
        for text in texts:
            batch = None if rest else self._plain_batch(text)
            if batch is None:
                batch, rest = self._general_batch(rest + text, is_last=False)
            yield batch
        if rest:
            batch, _ = self._general_batch(rest, is_last=True)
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
        csv.writer(text, delimiter=delimiter, lineterminator="").writerow(["", *added])
        ending = _ending(lines[-1])
        return "".join(lines).removesuffix(ending) + text.getvalue() + ending

    def _plain_batch(self, text: str) -> Batch | None:
        """The quick way, for rows that are all one line long and as wide as the header."""
        delimiter, newline = self._layout.delimiter, self._newline
        *rows, unended = text.split(newline)
        marks = _only(text, delimiter + "\r\n")
        has_other_endings = len(marks) - marks.count(delimiter) != len(rows) * len(newline)
        if unended or not rows or has_other_endings or _has_comment(text):
            return None
        cells = self._quoted_cells(rows) if '"' in text else self._bare_cells(rows, marks)
        if cells is None or ("" in cells[0] and any(_is_empty(row, delimiter) for row in rows)):
            return None
        first = self._line_number
        self._line_number += len(rows)
        return self._batch(
            cells,
            lambda i: f"line {first + i}",
            lambda answers: newline.join(extend_rows(rows, answers, delimiter)) + newline,
        )

    def _bare_cells(self, rows: list[str], marks: str) -> list[list[str]] | None:
        """Each column's cells, or None unless the delimiters and endings make whole rows."""
        delimiter, width, columns, _, _ = self._layout
        if marks.replace(delimiter * (width - 1) + self._newline, ""):
            return None
        flat = delimiter.join(rows).split(delimiter)
        return [flat[i::width] for i in columns]

    def _quoted_cells(self, rows: list[str]) -> list[list[str]] | None:
        delimiter, width, columns, _, _ = self._layout
        try:
            parsed = list(csv.reader(rows, delimiter=delimiter, strict=True))
        except csv.Error:
            return None
        if len(parsed) != len(rows) or set(map(len, parsed)) != {width}:
            return None
        return [[row[i] for row in parsed] for i in columns]

    def _general_batch(self, text: str, is_last: bool) -> tuple[Batch, str]:
        """Return a batch, and the text of a quoted row that has not ended yet."""
        delimiter, width, columns, _, _ = self._layout
        lines, done = split_lines(text), 0
        cells: list[list[str]] = [[] for _ in columns]
        rows: list[str] = []
        tails: list[str] = []
        numbers: list[int] = []
        lead = ""
        for row, count in split_rows(lines, delimiter, is_last):
            raw = "".join(lines[done : done + count])
            body = raw.removesuffix(_ending(raw))
            is_comment = body.startswith("#") and not _has_stamps(row, width, columns)
            if is_comment or _is_empty(body, delimiter):
                if tails:
                    tails[-1] += raw
                else:
                    lead += raw
            else:
                if width == 1 and any(row[1:]):  # 1,7E+18 is one bad cell, and not the stamp 1
                    row = [body]
                # New cells go under their headings, however many cells this row has.
                cut = _end_of_cell(body, delimiter, width) if len(row) > width else len(body)
                rows.append(body[:cut] + delimiter * (width - len(row)))
                tails.append(raw[cut:])
                numbers.append(self._line_number + done)
                for column, i in zip(cells, columns, strict=True):
                    column.append(row[i] if i < len(row) else "")
            done += count
        self._line_number += done

        def render(answers: Sequence[Times]) -> str:
            return lead + "".join(map(str.__add__, extend_rows(rows, answers, delimiter), tails))

        return self._batch(cells, lambda i: f"line {numbers[i]}", render), "".join(lines[done:])

    def _batch(
        self,
        cells: list[list[str]],
        where: Callable[[int], str],
        render: Callable[[Sequence[Times]], str],
    ) -> Batch:
        file = self._file
        columns = [parse_cells(column, where, file.readable) for column in cells]
        return Batch(columns, lambda answers: file.encode(render(answers)))


def _only(text: str, kept: str) -> str:
    """Drop every character but those in `kept`."""
    others = bytes(range(256)).translate(None, kept.encode())
    return text.encode("ascii", "ignore").translate(None, others).decode()


def _ending(line: str) -> str:
    return "\r\n" if line.endswith("\r\n") else line[-1:] if line.endswith(("\n", "\r")) else ""


def _is_empty(body: str, delimiter: str) -> bool:
    return not body.strip(f' \t"{delimiter}')


def _has_comment(text: str) -> bool:
    return "#" in text and (text[0] == "#" or "\n#" in text or "\r#" in text)


def _has_stamps(row: list[str], width: int, columns: list[int]) -> bool:
    """A row may begin with # and be no comment."""
    return len(row) == width and any(NUMBER.fullmatch(row[i]) for i in columns)


def _end_of_cell(body: str, delimiter: str, count: int) -> int:
    mark = re.escape(delimiter)
    cells = re.finditer(f'(?:"(?:[^"]|"")*+"|[^{mark}]*+){mark}', body + delimiter)
    last = next(islice(cells, count - 1, None), None)
    return last.end() - 1 if last else len(body)


def _read(file: InputFile, wanted: Wanted, reject: Reject) -> Iterator[Batch]:
    csv.field_size_limit(MAX_QUOTED_LENGTH)
    texts = file.texts()
    lines = split_lines(next(texts, ""))
    layout = find_layout(lines, wanted.columns, file)
    rows = _Rows(file, layout, newline=_ending(next(iter(lines), "")) or "\n")
    head = rows.new_head(lines[: layout.head_lines]) if wanted.is_rendered else ""
    yield Batch([Column.empty() for _ in layout.columns], lambda _: file.encode(head))
    texts = chain(["".join(lines[layout.head_lines :])], texts)
    del lines  # or they would be kept for as long as the file lasts
    yield from rows.batches(texts)


CSV = TableFormat("csv", lambda file: True, _read, is_text=True)
