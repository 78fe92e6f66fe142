"""Delimited text by way of C: the cells of regular rows, and the answers added to any row."""

from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from itertools import accumulate

from phcsyncd.columns import BLANK, INVALID, Column, rows_with
from phcsyncd.formats.added import Added, Addition
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.table import parse_cells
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
