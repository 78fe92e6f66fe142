"""Tells which rows of a delimited table may have another cell where their stamp should be."""

from collections import Counter
from collections.abc import Callable

from phcsyncd.formats.csv_layout import Layout, is_long_number
from phcsyncd.formats.csv_records import NUMBER, Record, filled_width, trimmed
from phcsyncd.formats.table import LONG_NUMBER_LENGTH, Doubt, loosely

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
