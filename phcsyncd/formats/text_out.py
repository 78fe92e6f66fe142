"""Writes a table that was read in another format as CSV, TSV or JSON Lines, in UTF-8."""

import re
from collections.abc import Callable, Iterator

from phcsyncd.errors import Error
from phcsyncd.formats import arrow
from phcsyncd.formats.cells import JSON_SYNTAX, Cells, CellType, RowSyntax, RowText
from phcsyncd.formats.codec import OutputChunk
from phcsyncd.formats.fields import OutputBatch, OutputTable, with_inferred_types
from phcsyncd.native import bulk

#: Matches the start of a cell that a spreadsheet would compute: = and a term, or any sign and then
#: a function or a command. ="123" only keeps a long number from being rounded.
_FORMULA = re.compile(rb'=(?!"[0-9.]+"\Z)(?:[^=\s>]| +\w+\()|[-+@]\S*[A-Za-z][(|]')
#: What is escaped in a record's text: control characters, and the first character of a formula.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f]|^[=@]|^[-+](?![0-9.]*\Z)")
_SAFE_BYTES = bytes(range(0x20, 0x7F)).translate(None, b"=@-+")


def write_delimited(table: OutputTable, delimiter: str) -> Iterator[OutputChunk]:
    """Yield a header line and then the rows of each batch, as delimited text."""
    syntax = RowSyntax(delimiter)
    for number, batch in enumerate(
        table.batches if table.has_names else with_inferred_types(table)
    ):
        fields = {n: _inert(n, cells) for n, cells in _fields(batch, table.warn).items()}
        columns = [*fields.items(), *batch.added.items()]
        if not number:
            header = ((name, _inert(name, Cells.of([name]))) for name, _ in columns)
            yield RowText.new(1, syntax).with_cells(header)
        yield RowText.new(batch.length, syntax).with_cells(columns)


def write_jsonl(table: OutputTable) -> Iterator[OutputChunk]:
    """Yield the rows of each batch as JSON objects, one on each line."""
    for batch in with_inferred_types(table):
        fields = _fields(batch, table.warn)
        for name, cells in fields.items():
            arrow.warn_of_nan(name, cells, table.warn)
        rows = RowText.new(batch.length, JSON_SYNTAX, "{", b"}\n")
        yield rows.with_cells([*fields.items(), *batch.added.items()])


def _fields(batch: OutputBatch, warn: Callable[[str], None]) -> dict[str, Cells]:
    """Return the input's columns as integers or text."""
    if batch.record_batch is not None:
        return arrow.printed_columns(batch.record_batch, warn)
    return {name: cells.printable() for name, cells in batch.fields.items()}


def _inert(name: str, cells: Cells) -> Cells:
    """Return a column that a spreadsheet will show as text, or refuse it.

    CSV can't mark a cell as text. The bytes of a record are escaped, as those that are not UTF-8
    always are. Any other text must come out unchanged, so a formula in it is an error.
    """
    if cells.type is CellType.BYTES and cells.values.translate(None, _SAFE_BYTES):
        escaped = [_UNSAFE.sub(lambda m: f"\\x{ord(m[0]):02x}", text) for text in cells.texts()]
        return Cells.of(escaped)._replace(validity=b"")
    if cells.number_code or not any(map(cells.values.__contains__, b"=(|")):
        return cells
    offsets = bulk.view(cells.offsets, "I")
    for sign in re.finditer(b"[-+=@]", bulk.take(cells.values + b" ", offsets[:-1])):
        if _FORMULA.match(cell := cells.values[offsets[sign.start()] : offsets[sign.end()]]):
            raise Error(
                f"the column {name!r:.64} has {cell.decode()!r:.64}, which a spreadsheet would run "
                "as a formula; give an output that is .jsonl or .parquet, where it stays text"
            )
    return cells
