"""CSV, TSV and one stamp a line. Each row keeps its bytes, and gains cells at its end."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.formats.converter import WORDS
from phcsyncd.formats.source import Source, readable, split_lines
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    DEFAULT_HEADINGS,
    SUFFIXES,
    Batch,
    NoSuchColumn,
    already_converted,
    find_column,
)

DELIMITERS = ",;\t|"
#: The header is sought among this many lines, below any title or comments.
HEADER_LINES = 100
#: A quote that stays open for longer is taken for a stray one.
MAX_QUOTED_BYTES = 1 << 20

_NUMBER = re.compile(r"""\s*["'=]*[-+]?[0-9][0-9a-fA-FxX.+-]*"?\s*""")


class _Layout(NamedTuple):
    delimiter: str
    width: int
    columns: list[int]
    #: How many lines come before the data, and the header's cells if there is one.
    head_lines: int
    names: list[str] | None


class Delimited:
    def __init__(self, source: Source, wanted: Sequence[str], extend: bool) -> None:
        """With `extend`, the table is to be written out again with new columns."""
        csv.field_size_limit(MAX_QUOTED_BYTES)
        self._name, texts = source.name, source.texts()
        lines = split_lines(next(texts, ""))
        self._layout = layout = _find_layout(lines[:HEADER_LINES], wanted, source.name)
        self._newline = _ending(lines[0]) or "\n" if lines else "\n"
        self._line_number = layout.head_lines + 1
        self._head = self._new_head(lines[: layout.head_lines]) if extend else ""
        self._texts = chain(["".join(lines[layout.head_lines :])], texts)

    def batches(self) -> Iterator[Batch]:
        head = self._head
        yield Batch([[] for _ in self._layout.columns], str, lambda _: head)
        rest = ""
        for text in self._texts:
            batch = None if rest else self._plain_batch(text)
            if batch is None:
                batch, rest = self._general_batch(rest + text, is_last=False)
            yield batch
        if rest:
            yield self._general_batch(rest, is_last=True)[0]

    def _new_head(self, lines: list[str]) -> str:
        delimiter, width, columns, _, names = self._layout
        if names is None:
            header = delimiter.join(DEFAULT_HEADINGS) + self._newline
            return "".join(lines) + (header if width == 1 else "")
        added = [names[i].strip() + suffix for i in columns for suffix in SUFFIXES]
        for name in set(added) & set(names):
            raise already_converted(self._name, readable(name))
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, lineterminator="").writerow(["", *added])
        ending = _ending(lines[-1])
        return "".join(lines).removesuffix(ending) + text.getvalue() + ending

    def _plain_batch(self, text: str) -> Batch | None:
        """The quick way, for rows that are all one line long and as wide as the header."""
        delimiter, width, columns, _, _ = self._layout
        newline, rows = self._newline, text.split(self._newline)
        marks = _only(text, delimiter + "\r\n")
        if (
            rows.pop()
            or not rows
            or len(marks) - marks.count(delimiter) != len(rows) * len(newline)
        ):
            return None
        if '"' in text:
            try:
                parsed = list(csv.reader(rows, delimiter=delimiter, strict=True))
            except csv.Error:
                return None
            if len(parsed) != len(rows) or set(map(len, parsed)) != {width}:
                return None
            cells = [[row[i] for row in parsed] for i in columns]
        elif not marks.replace(delimiter * (width - 1) + newline, ""):
            flat = delimiter.join(rows).split(delimiter)
            cells = [flat[i::width] for i in columns]
        else:
            return None
        if ("" in cells[0] and any(_is_empty(row, delimiter) for row in rows)) or _has_comment(
            text
        ):
            return None
        first = self._line_number
        self._line_number += len(rows)
        return Batch(
            cells,
            lambda i: f"line {first + i}",
            lambda answers: newline.join(extend_rows(rows, answers, delimiter)) + newline,
        )

    def _general_batch(self, text: str, is_last: bool) -> tuple[Batch, str]:
        """Return a batch, and the text of a quoted row that has not ended yet."""
        delimiter, width, columns, _, _ = self._layout
        lines, done = split_lines(text), 0
        cells: list[list[str]] = [[] for _ in columns]
        rows: list[str] = []
        tails: list[str] = []
        numbers: list[int] = []
        lead = ""
        for row, count in _records(lines, delimiter, is_last):
            raw = "".join(lines[done : done + count])
            body = raw.removesuffix(_ending(raw))
            if _is_empty(body, delimiter) or (
                body[0] == "#" and not _has_stamps(row, width, columns)
            ):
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

        return Batch(cells, lambda i: f"line {numbers[i]}", render), "".join(lines[done:])


def extend_rows(rows: list[str], answers: Sequence[Times], delimiter: str) -> list[str]:
    for times in answers:
        rows = _extended(rows, times, delimiter)
    return rows


def _extended(rows: list[str], times: Times, delimiter: str) -> list[str]:
    # Neighbours mostly share a bound and a status, so each pair is spelt once.
    bounds_ns, statuses = times.bound_ns.tolist(), times.status.tobytes()
    answers = zip(rows, times.time_ns.tolist(), bounds_ns, statuses, strict=True)
    ends = {
        status: {b: f"{delimiter}{b}{delimiter}{WORDS[status]}" for b in set(bounds_ns)}
        for status in set(statuses)
    }
    return [
        f"{row}{delimiter}{time_ns}{ends[status][bound_ns]}"
        if time_ns != NO_TIME
        else f"{row}{delimiter * 3}{WORDS[status]}"
        for row, time_ns, bound_ns, status in answers
    ]


def _only(text: str, kept: str) -> str:
    """Drop every character but those in `kept`."""
    others = bytes(range(256)).translate(None, kept.encode())
    return text.encode("latin-1").translate(None, others).decode()


def _ending(line: str) -> str:
    return "\r\n" if line.endswith("\r\n") else line[-1:] if line.endswith(("\n", "\r")) else ""


def _is_empty(body: str, delimiter: str) -> bool:
    return not body.strip(f' \t"{delimiter}')


def _has_comment(text: str) -> bool:
    return "#" in text and (text[0] == "#" or "\n#" in text or "\r#" in text)


def _has_stamps(row: list[str], width: int, columns: list[int]) -> bool:
    """A row may begin with # and be no comment."""
    return len(row) == width and any(_NUMBER.fullmatch(row[i]) for i in columns)


def _end_of_cell(body: str, delimiter: str, count: int) -> int:
    mark = re.escape(delimiter)
    cells = re.finditer(f'(?:"(?:[^"]|"")*+"|[^{mark}]*+){mark}', body + delimiter)
    last = next(islice(cells, count - 1, None), None)
    return last.end() - 1 if last else len(body)


def _records(lines: list[str], delimiter: str, is_last: bool) -> Iterator[tuple[list[str], int]]:
    """Yield each row's cells and how many lines it has. A stray quote spoils only its own line."""
    done = 0
    while done < len(lines):
        start = done
        reader = csv.reader(
            map(lines.__getitem__, range(start, len(lines))), delimiter=delimiter, strict=True
        )
        try:
            for row in reader:
                yield row, start + reader.line_num - done
                done = start + reader.line_num
        except csv.Error as error:
            if not is_last and "end of data" in str(error):
                return
            yield lines[done].rstrip("\r\n").split(delimiter), 1
            done += 1


def _find_layout(lines: list[str], wanted: Sequence[str], name: str) -> _Layout:
    # For each line, its cells by each delimiter: the reading with most cells first.
    readings = [_readings(lines, number, name) for number in range(len(lines))]
    for number, by_delimiter in enumerate(readings):
        for delimiter, row, count in by_delimiter:
            names = list(map(readable, row))
            found = [find_column(column, names, name) for column in wanted or [DEFAULT_COLUMN]]
            # A title may be the same word as a heading, but the next row then shows more cells.
            below = next((r for r in readings[number + count :] if any(r[0][1])), None)
            is_title = (
                len(row) == 1
                and below
                and len(below[0][1]) > 1
                and not _NUMBER.match(below[0][1][0])
            )
            if None not in found and not is_title:
                columns = list(dict.fromkeys(i for i in found if i is not None))
                return _Layout(delimiter, len(row), columns, number + count, row)

    data = [
        (n, r[0]) for n, r in enumerate(readings) if any(r[0][1]) and not lines[n].startswith("#")
    ]
    if not data and not wanted:
        return _Layout(",", 1, [0], len(lines), None)
    start = next((i for i, (_, r) in enumerate(data) if any(map(_NUMBER.fullmatch, r[1]))), None)
    if start is not None:
        number, (delimiter, row, _) = data[start]
        above = data[start - 1] if start else None
        head = (
            (above[0] + above[1][2], above[1][1])
            if above and len(above[1][1]) == len(row)
            else None
        )
        places = (
            [int(c) - 1 for c in wanted if c.isascii() and c.isdigit() and len(c) < 9]
            if wanted
            else [0]
        )
        is_lone = len(row) == 1 and (not wanted or (head is None and len(wanted) == 1))
        if is_lone or (len(places) == len(wanted) > 0 and all(0 <= i < len(row) for i in places)):
            return _Layout(
                delimiter, len(row), [0] if is_lone else places, *(head or (number, None))
            )
    shown = data[start - 1 if start else 0][1][1] if data else []
    raise NoSuchColumn(name, wanted, list(map(readable, shown)))


def _readings(lines: list[str], number: int, name: str) -> list[tuple[str, list[str], int]]:
    delimiters = "\t" + DELIMITERS if name.lower().endswith(".tsv") else DELIMITERS
    found = [(d, *next(_records(lines[number:], d, is_last=True))) for d in delimiters]
    return sorted(found, key=lambda reading: -len(reading[1]))
