"""What the kinds of table share: rows come in batches, and go out with three cells a stamp more."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from phcsyncd.answers import Times
from phcsyncd.errors import Error

SUFFIXES = ("_time_ns", "_bound_ns", "_status")
DEFAULT_COLUMN = "stamp"
#: For stamps that came with no header.
DEFAULT_HEADINGS = tuple(DEFAULT_COLUMN + suffix for suffix in ("", *SUFFIXES))


class Batch(NamedTuple):
    #: For each column asked for, its cell in each row that holds data.
    cells: list[list[str]]
    #: Says where a row is, for messages.
    where: Callable[[int], str]
    #: Takes each column's answers, and returns the batch's text with them added.
    render: Callable[[Sequence[Times]], str]


class Table(Protocol):
    def batches(self) -> Iterator[Batch]: ...


class NoSuchColumn(Error):
    def __init__(self, file_name: str, wanted: Sequence[str], found: Sequence[str]) -> None:
        names = ", ".join(name[:40] for name in found[:20]) or "none"
        what = f"has no column {' and '.join(map(repr, wanted))}" if wanted else "needs --column"
        super().__init__(f"{file_name} {what}; its columns are: {names}")


def find_column(wanted: str, names: Sequence[str], file_name: str) -> int | None:
    """An exact match, or else one that differs only in letter case or spacing."""
    found = [i for i, name in enumerate(names) if name == wanted]
    found = found or [i for i, name in enumerate(names) if _loosely(name) == _loosely(wanted)]
    if len(found) > 1:
        raise Error(f"{file_name} has {len(found)} columns named {wanted!r}; rename all but one")
    return found[0] if found else None


def already_converted(file_name: str, column: str) -> Error:
    return Error(f"{file_name} already has a column {column!r}; convert the original file")


def _loosely(name: str) -> str:
    return "_".join(name.casefold().split())
