"""Delimited text by way of C: the cells of regular rows, and the answers added to any row."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from phcsyncd.answers import Times
from phcsyncd.columns import BLANK, INVALID, WORDS, Column, rows_with
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.table import parse_cells
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.status import Status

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


def with_answers(
    data: bytes, cuts: Integers, answers: Iterable[Times], delimiter: str, padding: str = ""
) -> bytearray:
    """Each cut is where a row's new cells go, after the padding."""
    columns: Sequence[Sequence[memoryview]] = [(t.time_ns, t.bound_ns, t.status) for t in answers]
    time_ns, bound_ns, status = map(b"".join, zip(*columns, strict=True))
    marks = padding.encode(), delimiter.encode(), _endings(delimiter)
    return bulk.insert_answers(data, cuts, *marks, time_ns, bound_ns, status)


@cache
def _endings(delimiter: str) -> bytes:
    """For each status, what follows a row's bound, or with no time its own cells."""
    blanks = blank_cell(delimiter) * 2
    texts = (f"{blanks * (n > Status.STEPPED)}{delimiter}{WORDS.get(n, '')}" for n in range(256))
    return b"".join(t.encode().ljust(bulk.PIECE_BYTES - 1) + bytes([len(t)]) for t in texts)
