"""Writes tables again with columns added, as they came or in another format.

Checks that tables can follow each other in one output.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Piece, Shape, TableFormat
from phcsyncd.formats.fields import Added, Addition, Rows
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.registry import WRITERS


class OneShape:
    def __init__(self, cure: str) -> None:
        self._cure = cure
        self._first: tuple[str, Shape] | None = None

    def check(self, name: str, shape: Shape | None) -> None:
        if shape is None:
            return
        first_name, first = self._first = self._first or (name, shape)
        if shape != first:
            facts = zip(_facts(shape), _facts(first), strict=False)
            ours, theirs = next((a, b) for a, b in facts if a != b)
            raise Error(
                f"{name} {ours:.100}, but {first_name} {theirs:.100}; only tables of one shape can "
                f"follow each other, so {self._cure}"
            )


def _facts(shape: Shape) -> Iterator[str]:
    yield f"is {shape.spelling}"
    yield f"has {len(shape.columns)} columns"
    yield from (f"has {name!r} as column {n}" for n, name in enumerate(shape.columns, 1))
    yield from (
        f"has {name!r} as {kind}" for name, kind in zip(shape.columns, shape.types, strict=False)
    )
    yield f"has stamps in {', '.join(shape.stamps)}"


class Extended(NamedTuple):
    """A batch, and what it gains under each stem."""

    file: InputFile
    codec: TableFormat
    batch: Batch
    added: Sequence[Added]


def writer_for(file: InputFile, codec: TableFormat, suffix: str) -> str:
    """The one of WRITERS that an output with this suffix needs, or "" for the table's own way."""
    if suffix not in WRITERS:
        return codec.written_as
    is_own = not codec.written_as and (suffix == file.suffix or codec.renders_as(file, suffix))
    return "" if is_own else suffix


def rewrite(batches: Iterator[Extended], addition: Addition, writer: str) -> Iterator[Piece]:
    """Tables of one shape, one after another, under the first one's head."""
    batches = _with_one_head(batches)
    return WRITERS[writer](_as_rows(batches, addition)) if writer else _as_they_came(batches)


def _with_one_head(batches: Iterator[Extended]) -> Iterator[Extended]:
    first = None
    for each in batches:
        first = first or each.file
        if each.file is first or not each.batch.is_head:
            yield each


def _as_they_came(batches: Iterator[Extended]) -> Iterator[Piece]:
    last, is_ended = None, True
    for file, codec, batch, added in batches:
        assert batch.render, "only a format that renders has the shape of one"
        piece = batch.render(added)
        if last is None and codec.is_text:
            yield file.encoding.bom
        elif last is not file and not is_ended:
            is_ended = True
            yield file.encode("\n")
        last = file
        if piece:
            is_ended = piece.endswith(tuple(map(file.encode, "\r\n")))
            yield piece


def _as_rows(batches: Iterator[Extended], addition: Addition) -> Iterator[Rows]:
    head = next((each for each in batches if each.batch.shape), None)
    if not (head and head.batch.shape):
        raise Error("this format can't be written as another; give --output no other's extension")
    stamps = head.batch.shape.stamps
    for _, _, batch, added in chain([head], batches):
        fields = batch.fields() if batch.fields else []
        by_stem = dict(zip(addition.stems(stamps), added, strict=True))
        yield Rows(fields, addition, by_stem, stamps, batch.record_batch)
