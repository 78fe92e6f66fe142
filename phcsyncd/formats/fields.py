"""Describes the columns of an output table: those that a command adds, and those of its input.

A writer receives both in an `OutputBatch`. Text formats declare no column types, so
`with_inferred_types` reads all their rows to choose the types before any row is written.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from phcsyncd.columns import DELAY_WORDS, WORDS
from phcsyncd.errors import Error
from phcsyncd.files import temporary_file
from phcsyncd.formats.cells import Cells, CellType
from phcsyncd.native import bulk
from phcsyncd.status import status_to_code_table

TIME_SUFFIX, BOUND_SUFFIX, AXIS_SUFFIX = "_time_ns", "_bound_ns", "_axis"


@dataclass(frozen=True, eq=False)
class AddedColumns:
    """The definition of a set of added columns, such as times or delays.

    Each column's name is a prefix and a suffix, as in `rx` and `_time_ns`.
    """

    #: The suffixes of the columns of numbers, followed by the suffix of the status column.
    suffixes: tuple[str, ...]
    #: The word that is written for each status code.
    words: Mapping[int, str]
    #: What to tell a user whose table already has these columns.
    hint: str
    #: A fixed prefix. If it is empty, each column of stamps gains a set, with its name as prefix.
    prefix: str = ""
    #: This many of the first columns are written to JSON as strings, because many JSON readers
    #: would round such long numbers.
    long_numbers: int = 0
    #: Whether a last column names the time axis that the numbers are on.
    has_axis: bool = False

    def names(self, stamps: Sequence[str]) -> list[str]:
        """Return the names of all the added columns, in order."""
        suffixes = self.suffixes + (AXIS_SUFFIX,) * self.has_axis
        prefixes = [self.prefix] if self.prefix else stamps
        return [prefix + suffix for prefix in prefixes for suffix in suffixes]

    def columns(self, stamps: Sequence[str], added: Iterable["AddedCells"]) -> dict[str, Cells]:
        """Return one batch's added columns by name. `added` has a set of cells for each prefix."""
        columns, words = [], Cells.of(list(self.words.values()))
        to_codes = status_to_code_table(self.words)
        for numbers, status, axes, axis_codes in added:
            length = len(status)
            validities = [bulk.validity_of_times(each, numbers[0]) for each in numbers]
            for i, (values, validity) in enumerate(zip(numbers, validities, strict=True)):
                kind = CellType.LONG if i < self.long_numbers else CellType.INT
                columns.append(Cells(length, kind, bytes(values), b"", validity, number_code="q"))
            columns.append(words._replace(length=length, codes=bytes(status).translate(to_codes)))
            if self.has_axis:
                axis = Cells.of(axes)._replace(length=length, codes=bytes(axis_codes))
                columns.append(axis._replace(validity=validities[0]))
        return dict(zip(self.names(stamps), columns, strict=False))

    def already_present_error(self, file_name: str, column: str) -> Error:
        """Return the error for a table that already has one of the added columns."""
        return Error(f"{file_name} already has a column {column!r}; {self.hint}")


TIME_COLUMNS = AddedColumns(
    (TIME_SUFFIX, BOUND_SUFFIX, "_status"),
    WORDS,
    "convert the original file",
    long_numbers=1,
    has_axis=True,
)
DELAY_COLUMNS = AddedColumns(
    ("_ns", "_least_ns", "_most_ns", "_status"),
    DELAY_WORDS,
    "--delays adds one of that name, so rename it, or align the original file",
    "delay",
)


class AddedCells(NamedTuple):
    """The values of one set of added columns, for the rows of one batch."""

    #: An int64 array for each column of numbers. A cell is written blank if its value, or the first
    #: number of its row, is NO_TIME.
    numbers: Sequence[memoryview]
    #: A byte for each row, which is a key of `AddedColumns.words`.
    status: memoryview
    #: The distinct axis names, in ASCII, and for each row a uint32 index into them. A row whose
    #: first number is NO_TIME gets a blank axis. All the sets in a batch have the same `axes`.
    axes: Sequence[str] = ()
    axis_codes: "bulk.Integers | bytes" = b""


#: The most columns that a table of text may have in another format. Every JSON key becomes a
#: column, with a null in each row that lacks it, so the output could grow quadratically.
MAX_FIELDS = 4096


def check_field_count(count: int) -> None:
    """Refuse a table of text that has too many columns to be written in another format."""
    if count > MAX_FIELDS:
        raise Error(f"the table has over {MAX_FIELDS} columns; keep it in its own format")


class OutputBatch(NamedTuple):
    """The rows that a writer takes. It gets at least one batch, which may have no rows."""

    #: The input's columns, and then the added ones, by name.
    fields: Mapping[str, Cells]
    added: Mapping[str, Cells]
    #: In place of `fields`, a pyarrow.RecordBatch, if the input is Arrow or Parquet.
    record_batch: Any = None

    @property
    def length(self) -> int:
        """The number of rows."""
        return next(iter(self.added.values())).length


class OutputTable(NamedTuple):
    """All that a writer is given."""

    batches: Iterator[OutputBatch]
    #: The names of the columns of stamps.
    stamps: Sequence[str]
    #: Whether the input declares its columns' names, and whether it declares their types.
    has_names: bool
    has_types: bool
    #: Shows the user a warning, once, however often it is called with the same text.
    warn: Callable[[str], None]


def unique_names(names: Iterable[str]) -> list[str]:
    """Return the column names made unique. An empty or repeated name gains its column's number."""
    found: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"column_{number}"
        while name in found:
            name = f"{name}_{number}"
        found[name] = None
    return list(found)


def with_inferred_types(table: OutputTable) -> Iterator[OutputBatch]:
    """Yield the batches, all with the same fields and with one type for each field.

    A column gets a type only if every cell would be printed again unchanged, so 007 and 1.10 stay
    text. A guess from the first rows would make a long job fail at its first unusual cell, and a
    JSON key may first appear in a late row, so the rows wait in a temporary file.
    """
    if table.has_types:
        yield from table.batches
        return
    import pickle  # slow to load, and most conversions keep their format

    possible: dict[str, int] = {}
    with temporary_file("the rows, until their columns' types are known") as spool:
        for batch in table.batches:
            for name, cells in batch.fields.items():
                types = CellType.UINT if name in table.stamps else cells.type
                types &= possible.get(name, CellType.ANY)
                possible[name] = bulk.fitting_types(
                    cells.values, cells.offsets, cells.validity, types
                )
            check_field_count(len(possible))
            pickle.dump(batch, spool, protocol=5)
        # Only a column of nulls fits every type. In any other, the lowest bit is the best type.
        kinds = {
            n: CellType(0 if fit == CellType.ANY else fit & -fit) for n, fit in possible.items()
        }
        size = spool.tell()
        spool.seek(0)
        while spool.tell() < size:
            batch = pickle.load(spool)
            nulls = Cells.of([""] * batch.length * (len(batch.fields) < len(kinds)))
            fields = {
                n: batch.fields.get(n, nulls)._replace(type=kind) for n, kind in kinds.items()
            }
            yield batch._replace(fields=fields)
