"""Describes the columns of an output table, and infers types for columns that came as text.

The first part defines the columns that a command adds to a table. `AddedColumns` gives their names,
and `AddedCells` holds their values for one batch: some numbers, a status and perhaps an axis.

The second part serves output in another format than the input's. A codec presents each original
column as an `OutputField`, and a writer receives those with the added cells as an `OutputBatch`.
CSV and JSON Lines declare no column types, so `with_inferred_types` reads all their rows to choose
the types before any row is written.
"""

import enum
import marshal
import re
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.columns import DELAY_WORDS, WORDS
from phcsyncd.errors import Error
from phcsyncd.native import bulk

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

    def prefixes(self, stamps: Sequence[str]) -> Sequence[str]:
        """Return the prefix of each set of added columns, given the columns of stamps."""
        return [self.prefix] if self.prefix else stamps

    def names(self, stamps: Sequence[str]) -> list[str]:
        """Return the names of all the added columns, in order."""
        suffixes = self.suffixes + (AXIS_SUFFIX,) * self.has_axis
        return [prefix + suffix for prefix in self.prefixes(stamps) for suffix in suffixes]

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


def has_blanks(numbers: memoryview) -> bool:
    """Return whether any of the int64 numbers is NO_TIME."""
    return bulk.column_statistics(numbers, NO_TIME).present < len(numbers)


#: The most columns that type inference accepts. Every distinct JSON key becomes a column, with a
#: null in each row that lacks it, so the output could otherwise grow quadratically.
MAX_FIELDS = 4096

#: A column's cells as text, with None for a null.
Texts = Sequence[str | None]


class FieldType(enum.Enum):
    """The type of a column, as far as the writers need to know it."""

    #: Text whose type must be inferred from all its cells. A column of stamps can only become UINT
    #: or TEXT.
    UNKNOWN = enum.auto()
    UNKNOWN_STAMPS = enum.auto()
    TEXT = enum.auto()
    BOOL = enum.auto()
    INT = enum.auto()
    UINT = enum.auto()
    REAL = enum.auto()
    JSON = enum.auto()


class OutputField(NamedTuple):
    """One original column in a batch. `texts` is a function, so that unused text is not built."""

    name: str
    kind: FieldType
    texts: Callable[[], Texts]
    #: The values, if the input held them as binary numbers.
    numbers: "array[Any] | None" = None


class OutputBatch(NamedTuple):
    """The rows that a writer takes: the original columns and the added cells.

    A writer always receives at least one batch, which may have no rows, so it can write a header.
    """

    fields: Sequence[OutputField]
    addition: AddedColumns
    #: The added cells, by the prefix of their column names.
    added: Mapping[str, AddedCells]
    #: The names of the columns of stamps.
    stamps: Sequence[str] = ()
    #: The original columns as a pyarrow.RecordBatch, if the input is Arrow or Parquet.
    record_batch: Any = None

    @property
    def length(self) -> int:
        """The number of rows."""
        return len(next(iter(self.added.values())).status)


def unique_names(names: Iterable[str]) -> list[str]:
    """Return the column names made unique. An empty or repeated name gains its column's number."""
    found: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"column_{number}"
        while name in found:
            name = f"{name}_{number}"
        found[name] = None
    return list(found)


def _every_line_matcher(cell: str) -> Callable[[str], object]:
    """Return a function that tests whether every line of a text matches the pattern `cell`."""
    return re.compile(f"(?: *(?:{cell}) *\\n)*+").fullmatch


#: These match only text that survives conversion to a number and back. They exclude leading zeros,
#: as in 007, and more digits than a float holds.
_ARE_INTEGERS = _every_line_matcher("0|-?[1-9][0-9]{0,19}")
_ARE_REALS = _every_line_matcher(
    r"-?(?=0\.0*[0-9]{0,17}(?![0-9])|[0-9.]{1,18}(?![0-9.]))"
    r"(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?"
)
_ARE_BOOLS = _every_line_matcher("true|false")
#: An integer with fewer characters than the first length fits in 64 bits, signed or not. A cell
#: that is longer than the second is not taken as a number.
_LONG_INTEGER, _LONGEST_NUMBER = 19, 64
#: The types that each unknown type may become, in order of preference.
_CANDIDATES = {
    FieldType.UNKNOWN: (FieldType.INT, FieldType.UINT, FieldType.REAL, FieldType.BOOL),
    FieldType.UNKNOWN_STAMPS: (FieldType.UINT,),
}


def _are_plain_digits(lines: str) -> bool:
    """Return whether all the lines are unsigned integers without leading zeros.

    This is the usual case, and the test is much faster than `_ARE_INTEGERS`.
    """
    data = b"\n" + lines.encode()
    return not data.translate(None, b"\n0123456789") and not re.search(rb"\n0[0-9]", data)


def _fitting_types(kinds: Sequence[FieldType], texts: Texts) -> list[FieldType]:
    """Return the types among `kinds` that can represent every one of the cells exactly."""
    cells = list(filter(None, texts)) if kinds else []
    if not cells:
        return list(kinds)
    lines = "\n".join(cells) + "\n"
    if lines.count("\n") > len(cells):
        return []
    longest = max(map(len, cells))
    if longest > _LONGEST_NUMBER:
        return []
    fits = {FieldType.BOOL: _ARE_BOOLS(lines)}
    if _are_plain_digits(lines) or _ARE_INTEGERS(lines):
        numbers = list(map(int, cells)) if longest >= _LONG_INTEGER else [-("-" in lines)]
        fits[FieldType.INT] = min(numbers) >= -(2**63) and max(numbers) < 2**63
        fits[FieldType.UINT] = min(numbers) >= 0 and max(numbers) < 2**64
    if FieldType.REAL in kinds:
        fits[FieldType.REAL] = (fits.get(FieldType.INT) and longest <= 15) or _ARE_REALS(lines)
    return [kind for kind in kinds if fits.get(kind)]


def with_inferred_types(batches: Iterator[OutputBatch]) -> Iterator[OutputBatch]:
    """Yield the batches, all with the same fields and with a known type for each field.

    If any type is unknown, all the rows are first spooled to an anonymous temporary file. Guessing
    from the first rows would make a long job fail at its first unusual cell, and a JSON key may
    first appear in a late row.
    """
    first = next(batches)
    if first.fields and not any(field.kind in _CANDIDATES for field in first.fields):
        yield first
        yield from batches
        return
    with tempfile.TemporaryFile() as spool:
        kinds = _spool_batches(chain([first], batches), spool)
        spool.seek(0)
        while size := int.from_bytes(spool.read(8), "little"):
            texts, added = marshal.loads(spool.read(size))
            yield _restore_batch(texts, first.addition, added, kinds)


def _spool_batches(batches: Iterator[OutputBatch], spool: IO[bytes]) -> dict[str, FieldType]:
    """Write all the batches to the spool file, and return the inferred type of each column.

    A column is TEXT if no other type fits, or if it is entirely blank and is not a column of
    stamps.
    """
    kinds: dict[str, Sequence[FieldType]] = {}
    filled = set()
    for rows in batches:
        texts = {field.name: list(field.texts()) for field in rows.fields}
        for name, kind, *_ in rows.fields:
            kinds[name] = _fitting_types(kinds.get(name, _CANDIDATES[kind]), texts[name])
            if kind is FieldType.UNKNOWN_STAMPS or any(texts[name]):
                filled.add(name)
        if len(kinds) > MAX_FIELDS:
            raise Error(f"the table has over {MAX_FIELDS} columns; keep it in its own format")
        added = {
            prefix: (list(each.numbers), each.status, list(each.axes), each.axis_codes)
            for prefix, each in rows.added.items()
        }
        _write_spool_record(spool, marshal.dumps((texts, added)))
    return {
        name: fit[0] if fit and name in filled else FieldType.TEXT for name, fit in kinds.items()
    }


def _write_spool_record(spool: IO[bytes], data: bytes) -> None:
    """Append one length-prefixed record to the spool file."""
    try:
        spool.writelines([len(data).to_bytes(8, "little"), data])
        spool.flush()
    except OSError as error:
        raise Error(
            f"can't write the temporary file that holds rows until their types are known: "
            f"{error.strerror}; set TMPDIR to a folder with room"
        ) from None


def _restore_batch(
    texts: dict[str, Texts],
    addition: AddedColumns,
    columns: dict[str, tuple[list[bytes], bytes, list[str], bytes]],
    kinds: dict[str, FieldType],
) -> OutputBatch:
    """Rebuild a batch from its record in the spool file, with nulls for columns that it lacks."""
    added = {
        prefix: AddedCells(
            [bulk.view(each, "q") for each in numbers],
            memoryview(status),
            axes,
            bulk.view(codes, "I"),
        )
        for prefix, (numbers, status, axes, codes) in columns.items()
    }
    rows = OutputBatch([], addition, added)
    nulls = [None] * rows.length
    fields = [
        OutputField(n, kind, partial(_cells_for_type, kind, texts.get(n, nulls)))
        for n, kind in kinds.items()
    ]
    return rows._replace(fields=fields)


def _cells_for_type(kind: FieldType, texts: Texts) -> Texts:
    """Return the cells ready to be parsed as `kind`: unless it is TEXT, without padding spaces."""
    if kind is FieldType.TEXT or (all(texts) and " " not in "".join(filter(None, texts))):
        return texts
    return [text.strip() if text else None for text in texts]
