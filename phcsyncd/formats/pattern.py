"""The codec for lines of free text, whose columns are the named groups of --pattern.

Each line keeps its original bytes, and a line that matches gains the answers as NAME=VALUE pairs.
"""

import re
import warnings
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress, count, repeat
from operator import add, itemgetter

from phcsyncd.errors import Error
from phcsyncd.formats.cells import Cells, RowSyntax, RowText
from phcsyncd.formats.codec import (
    RejectCallback,
    TableBatch,
    TableFormat,
    TableRequest,
    TableSchema,
)
from phcsyncd.formats.input_file import BOM, InputFile
from phcsyncd.formats.table import (
    TRUNCATED_STAMP,
    SuspectCell,
    column_index,
    parse_cells,
    seems_truncated,
    stamp_indices,
)
from phcsyncd.stamps import has_lost_zone

_SYNTAX = RowSyntax(" ", "{}=")


def _compile(text: str) -> re.Pattern[str]:
    """Compile --pattern. Most other tools spell a named group without Python's P, so allow that."""
    text = re.sub(r"(\\.|\[(?:\\.|[^]])*)|\(\?<(?=\w)", lambda found: found[1] or "(?P<", text)
    try:
        with warnings.catch_warnings(action="error"):  # as for [[:digit:]], which Python misreads
            pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError, Warning) as error:
        raise Error(f"--pattern is not a regular expression of Python's: {error}") from None
    if not pattern.groupindex:
        raise Error(r"--pattern needs a named group for each column, as in 'tsc=(?P<stamp>\d+)'")
    return pattern


class _LogReader:
    """Reads one log in batches."""

    def __init__(self, file: InputFile, request: TableRequest, reject: RejectCallback) -> None:
        self._file, self._request, self._reject = file, request, reject
        self._pattern = _compile(file.dialect.pattern or "")
        names = list(self._pattern.groupindex)
        self._stamps = [names[i] for i in stamp_indices(request, names, "--pattern")]
        self._labels = [names[column_index(name, names, "--pattern")] for name in request.labels]
        self._line_count = self._unmatched_count = self._first_unmatched = 0
        self._last_stamps = dict.fromkeys(self._stamps, "")

    def batches(self) -> Iterator[TableBatch]:
        """Yield an empty batch with the schema, and then a batch for each chunk of lines."""
        file, is_rendered = self._file, self._request.is_rendered
        description = "a log" + f" in {file.encoding.name}" * is_rendered
        schema = TableSchema(tuple(self._pattern.groupindex), tuple(self._stamps), description)
        yield self._batch(b"")._replace(is_head=True, table_schema=schema)
        yield from map(self._batch, file.lines())
        if total := self._unmatched_count:
            what = "lines that --pattern does not match were left "
            what += f"{'as they are' if is_rendered else 'out'}: {total} in all"
            # If no line matches, the pattern is probably wrong, so the exit status shows it.
            self._reject(
                f"{what}, first at line {self._first_unmatched}", total == self._line_count
            )

    def _batch(self, text: bytes) -> TableBatch:
        """Return the batch of a chunk, which has a row for each line that matches."""
        file, request, bodies = self._file, self._request, text.splitlines()
        for name in request.addition.names(self._stamps) * request.is_rendered:
            if f" {name}=".encode() in text:
                raise request.addition.already_present_error(file.name, name)
        lines = file.decode(b"\n".join([b"", *bodies])).replace(f"\n{BOM}", "\n").split("\n")[1:]
        matches = list(map(self._pattern.search, file.redecode_all(lines)))
        numbers = list(compress(count(self._line_count + 1), matches))
        if len(numbers) < len(lines) and not self._unmatched_count:
            self._first_unmatched = self._line_count + 1 + matches.index(None)
        self._line_count += len(lines)
        self._unmatched_count += len(lines) - len(numbers)
        groups = list(map(re.Match.groups, filter(None, matches), repeat("")))
        cells = {
            n: list(map(itemgetter(i - 1), groups)) for n, i in self._pattern.groupindex.items()
        }
        last = matches[-1] if matches and not text.endswith((b"\r", b"\n")) else None
        columns = [
            parse_cells(self._checked(name, cells[name], last), lambda row: f"line {numbers[row]}")
            for name in self._stamps
        ]
        starts = accumulate(map(len, text.splitlines(keepends=True)), initial=0)
        cuts = array("I", compress(map(add, starts, map(len, bodies)), matches))
        fields = {name: Cells.of(texts) for name, texts in cells.items() if request.needs_fields}
        labels = [cells[name] for name in self._labels]
        return TableBatch(columns, RowText(text, cuts, _SYNTAX, [" "]), labels, fields)

    def _checked(
        self, name: str, cells: list[str], last: re.Match[str] | None
    ) -> Sequence[str | SuspectCell]:
        """Mark a stamp that is cut short. `last` is the match in a line that has no newline."""
        above = next(filter(None, reversed(cells[:-1] if last else cells)), self._last_stamps[name])
        self._last_stamps[name] = above
        if not (last and re.fullmatch(r"[-+:.,0-9]*", last.string[last.end(name) :])):
            return cells
        stamp, expected = parse_cells([cells[-1], above], str).values
        is_cut = seems_truncated(stamp, expected) or has_lost_zone(cells[-1], above)
        return [*cells[:-1], TRUNCATED_STAMP] if is_cut else cells


#: It is never detected, but chosen by --pattern.
LOG = TableFormat("log", lambda file: False, lambda *given: _LogReader(*given).batches(), True)
