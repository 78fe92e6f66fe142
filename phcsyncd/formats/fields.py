"""A table's columns on their way to another format, and the types of those that came as text.

The columns that a table gains when it is written again: some numbers, a status, and any axis.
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
class Addition:
    """A kind of them."""

    #: The last is the status's.
    suffixes: tuple[str, ...]
    words: Mapping[int, str]
    #: For a table that has them already.
    cure: str
    #: What their names begin with. With none, each column of stamps gains its own.
    stem: str = ""
    #: So many of its numbers, from the first, are too long for many readers of JSON.
    long_numbers: int = 0
    #: The status is followed by the axis that the numbers are on.
    has_axis: bool = False

    def stems(self, stamps: Sequence[str]) -> Sequence[str]:
        return [self.stem] if self.stem else stamps

    def names(self, stamps: Sequence[str]) -> list[str]:
        suffixes = self.suffixes + (AXIS_SUFFIX,) * self.has_axis
        return [stem + suffix for stem in self.stems(stamps) for suffix in suffixes]

    def refusal(self, file_name: str, column: str) -> Error:
        return Error(f"{file_name} already has a column {column!r}; {self.cure}")


TIMES = Addition(
    (TIME_SUFFIX, BOUND_SUFFIX, "_status"),
    WORDS,
    "convert the original file",
    long_numbers=1,
    has_axis=True,
)
DELAYS = Addition(
    ("_ns", "_least_ns", "_most_ns", "_status"),
    DELAY_WORDS,
    "--delays adds one of that name, so rename it, or align the original file",
    "delay",
)


class Added(NamedTuple):
    """One stem's cells in some rows."""

    #: Of int64. A cell is blank if it, or its row's first, is NO_TIME.
    numbers: Sequence[memoryview]
    #: Keys of Addition.words.
    status: memoryview
    #: Different ASCII texts, and for each row a uint32 index into them. A row whose first number is
    #: NO_TIME has a blank axis. All stems of a batch have the same texts.
    axes: Sequence[str] = ()
    axis_codes: "bulk.Integers | bytes" = b""


def has_blanks(numbers: memoryview) -> bool:
    return bulk.column_statistics(numbers, NO_TIME).present < len(numbers)


#: Each key of JSON becomes a column, and a null in every row that lacks it.
MAX_FIELDS = 4096

#: None is a null.
Texts = Sequence[str | None]


class Kind(enum.Enum):
    #: Text whose type shows only once all of it has been seen; and the same, of stamps.
    UNKNOWN = enum.auto()
    UNKNOWN_STAMPS = enum.auto()
    TEXT = enum.auto()
    BOOL = enum.auto()
    INT = enum.auto()
    UINT = enum.auto()
    REAL = enum.auto()
    JSON = enum.auto()


class Field(NamedTuple):
    name: str
    kind: Kind
    texts: Callable[[], Texts]
    #: Its values, if they came as binary numbers.
    numbers: "array[Any] | None" = None


class Rows(NamedTuple):
    """What a writer takes. The first may have no rows, and is never left out."""

    fields: Sequence[Field]
    addition: Addition
    #: By their stems.
    added: Mapping[str, Added]
    #: The names of the columns of stamps.
    stamps: Sequence[str] = ()
    #: The fields again, if they came as a pyarrow.RecordBatch.
    record_batch: Any = None

    @property
    def length(self) -> int:
        return len(next(iter(self.added.values())).status)


def distinct(names: Iterable[str]) -> list[str]:
    """Names that any reader can tell apart."""
    found: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"column_{number}"
        while name in found:
            name = f"{name}_{number}"
        found[name] = None
    return list(found)


def _each(cell: str) -> Callable[[str], object]:
    return re.compile(f"(?: *(?:{cell}) *\\n)*+").fullmatch


#: Only what comes back as the same number: not 007, nor more digits than a float holds.
_ARE_INTEGERS = _each("0|-?[1-9][0-9]{0,19}")
_ARE_REALS = _each(
    r"-?(?=0\.0*[0-9]{0,17}(?![0-9])|[0-9.]{1,18}(?![0-9.]))"
    r"(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?"
)
_ARE_BOOLS = _each("true|false")
#: A number with fewer characters than this fits 64 bits, signed or not. None has the second.
_LONG_INTEGER, _LONGEST_NUMBER = 19, 64
#: In the order that they are preferred.
_CANDIDATES = {
    Kind.UNKNOWN: (Kind.INT, Kind.UINT, Kind.REAL, Kind.BOOL),
    Kind.UNKNOWN_STAMPS: (Kind.UINT,),
}


def _are_plain_digits(lines: str) -> bool:
    """The usual case, which the pattern would take longer over than all else."""
    data = b"\n" + lines.encode()
    return not data.translate(None, b"\n0123456789") and not re.search(rb"\n0[0-9]", data)


def _still_fit(kinds: Sequence[Kind], texts: Texts) -> list[Kind]:
    cells = list(filter(None, texts)) if kinds else []
    if not cells:
        return list(kinds)
    lines = "\n".join(cells) + "\n"
    if lines.count("\n") > len(cells):
        return []
    longest = max(map(len, cells))
    if longest > _LONGEST_NUMBER:
        return []
    fits = {Kind.BOOL: _ARE_BOOLS(lines)}
    if _are_plain_digits(lines) or _ARE_INTEGERS(lines):
        numbers = list(map(int, cells)) if longest >= _LONG_INTEGER else [-("-" in lines)]
        fits[Kind.INT] = min(numbers) >= -(2**63) and max(numbers) < 2**63
        fits[Kind.UINT] = min(numbers) >= 0 and max(numbers) < 2**64
    if Kind.REAL in kinds:
        fits[Kind.REAL] = (fits.get(Kind.INT) and longest <= 15) or _ARE_REALS(lines)
    return [kind for kind in kinds if fits.get(kind)]


def settled(batches: Iterator[Rows]) -> Iterator[Rows]:
    """Give every batch the same fields, each of a known kind.

    A guess from the first rows would fail a long job at its first odd cell, and a JSON key may
    come late. So unless the kinds are known, all the rows wait in a file that has no name.
    """
    first = next(batches)
    if first.fields and not any(field.kind in _CANDIDATES for field in first.fields):
        yield first
        yield from batches
        return
    with tempfile.TemporaryFile() as spool:
        kinds = _set_aside(chain([first], batches), spool)
        spool.seek(0)
        while size := int.from_bytes(spool.read(8), "little"):
            texts, added = marshal.loads(spool.read(size))
            yield _taken_back(texts, first.addition, added, kinds)


def _set_aside(batches: Iterator[Rows], spool: IO[bytes]) -> dict[str, Kind]:
    kinds: dict[str, Sequence[Kind]] = {}
    filled = set()
    for rows in batches:
        texts = {field.name: list(field.texts()) for field in rows.fields}
        for name, kind, *_ in rows.fields:
            kinds[name] = _still_fit(kinds.get(name, _CANDIDATES[kind]), texts[name])
            if kind is Kind.UNKNOWN_STAMPS or any(texts[name]):
                filled.add(name)
        if len(kinds) > MAX_FIELDS:
            raise Error(f"the table has over {MAX_FIELDS} columns; keep it in its own format")
        added = {
            stem: (list(each.numbers), each.status, list(each.axes), each.axis_codes)
            for stem, each in rows.added.items()
        }
        _write(spool, marshal.dumps((texts, added)))
    return {name: fit[0] if fit and name in filled else Kind.TEXT for name, fit in kinds.items()}


def _write(spool: IO[bytes], data: bytes) -> None:
    try:
        spool.writelines([len(data).to_bytes(8, "little"), data])
        spool.flush()
    except OSError as error:
        raise Error(
            f"can't set the rows aside until their types are known: {error.strerror}; "
            "set TMPDIR to a folder with room"
        ) from None


def _taken_back(
    texts: dict[str, Texts],
    addition: Addition,
    columns: dict[str, tuple[list[bytes], bytes, list[str], bytes]],
    kinds: dict[str, Kind],
) -> Rows:
    added = {
        stem: Added(
            [bulk.view(each, "q") for each in numbers],
            memoryview(status),
            axes,
            bulk.view(codes, "I"),
        )
        for stem, (numbers, status, axes, codes) in columns.items()
    }
    rows = Rows([], addition, added)
    nulls = [None] * rows.length
    fields = [Field(n, kind, partial(_as, kind, texts.get(n, nulls))) for n, kind in kinds.items()]
    return rows._replace(fields=fields)


def _as(kind: Kind, texts: Texts) -> Texts:
    if kind is Kind.TEXT or (all(texts) and " " not in "".join(filter(None, texts))):
        return texts
    return [text.strip() if text else None for text in texts]
