"""Finds a delimited table's separator, its header and the columns asked for."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.table import DEFAULT_COLUMN, NoSuchColumn, find_column

DELIMITERS = ",;\t|"
#: The header is sought among this many lines, below any title or comments.
HEADER_LINES = 100

#: A no-break space, as Windows saves it.
_STRAY_SPACE = "\udca0"
_SPACES = rf"[\s{_STRAY_SPACE}]*"
NUMBER = re.compile(rf"""{_SPACES}["'=]*[-+]?[0-9][0-9a-fA-FxX.+-]*"?{_SPACES}""")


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


def trimmed(cell: str) -> str:
    return cell.strip().strip(_STRAY_SPACE).strip()


def split_rows(lines: list[str], delimiter: str, is_last: bool) -> Iterator[tuple[list[str], int]]:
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


def find_layout(lines: list[str], wanted: Sequence[str], file: InputFile) -> Layout:
    lines = lines[:HEADER_LINES]
    delimiters = "\t" + DELIMITERS if file.name.lower().endswith(".tsv") else DELIMITERS
    candidates = [_candidates(lines, line, delimiters) for line in range(len(lines))]
    # Each line that is not empty, by the delimiter that gives it most cells.
    filled = [best for best, *_ in candidates if any(best.cells)]
    for row in (row for rows in candidates for row in rows):
        names = list(map(file.readable, row.cells))
        found = [find_column(name, names, file.name) for name in wanted or [DEFAULT_COLUMN]]
        if None not in found and not _is_title(row, filled):
            columns = list(dict.fromkeys(i for i in found if i is not None))
            return Layout(row.delimiter, len(row.cells), columns, row.next_line, row.cells)

    rows = [row for row in filled if not lines[row.line].startswith("#")]
    if not rows and not wanted:
        return Layout(",", 1, [0], len(lines), None)
    start = next((i for i, row in enumerate(rows) if any(map(NUMBER.fullmatch, row.cells))), None)
    above = rows[start - 1] if start else None
    if start is not None and (layout := _by_position(rows[start], above, wanted)):
        return layout
    shown = (above or rows[0]).cells if rows else []
    raise NoSuchColumn(file.name, wanted, list(map(file.readable, shown)))


def _candidates(lines: list[str], line: int, delimiters: str) -> list[Row]:
    """The row with most cells first."""
    rows = []
    for delimiter in delimiters:
        cells, line_count = next(split_rows(lines[line:], delimiter, is_last=True))
        rows.append(Row(line, delimiter, cells, line + line_count))
    return sorted(rows, key=lambda row: -len(row.cells))


def _is_title(row: Row, filled: list[Row]) -> bool:
    """A title may be the same word as a heading, but the next row then shows more cells."""
    below = next((other.cells for other in filled if other.line >= row.next_line), [])
    return len(row.cells) == 1 and len(below) > 1 and not NUMBER.match(below[0])


def _by_position(first: Row, above: Row | None, wanted: Sequence[str]) -> Layout | None:
    """For columns given by number, or a table of one column. `first` is the first row of data."""
    width = len(first.cells)
    header = above if above and len(above.cells) == width else None
    columns = [int(c) - 1 for c in wanted if c.isascii() and c.isdigit() and len(c) < 9]
    if width == 1 and (not wanted or (header is None and len(wanted) == 1)):
        columns = [0]
    elif not (len(columns) == len(wanted) > 0 and all(0 <= i < width for i in columns)):
        return None
    if header is None:
        return Layout(first.delimiter, width, columns, first.line, None)
    return Layout(first.delimiter, width, columns, header.next_line, header.cells)
