"""Splits delimited text into records of cells, so that a stray quote spoils only its own line."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from phcsyncd.formats.input_file import BOM, MAX_LINE_LENGTH, InputFile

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
