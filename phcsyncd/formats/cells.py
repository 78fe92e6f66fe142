"""Holds a column of a table in Arrow's memory layout, and writes such columns into rows of text.

`Cells` is the one form in which columns pass from any codec to any writer. It needs no pyarrow, so
text formats work without that, and pyarrow takes and gives its buffers without a copy.
"""

import enum
import json
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from phcsyncd.native import bulk
from phcsyncd.native.bulk import CellStyle, Integers


class CellType(enum.IntFlag):
    """The type of a column. Until it is inferred, this is the set of the types that it may have."""

    TEXT = 0
    #: These five are in order of preference, and cells.c has the same bits. A whole number is
    #: spelled 3.0 among REAL cells, and 3 among BARE_REAL cells.
    INT, UINT, REAL, BARE_REAL, BOOL = 1, 2, 4, 8, 16
    ANY = 31
    #: Nested values, as JSON.
    JSON = 32
    #: The text in binary records, which may be any bytes.
    BYTES = 64
    #: Integers that are strings in JSON, because many readers of JSON would round them.
    LONG = 128


_JSON_STRINGS = (CellType.TEXT, CellType.ANY, CellType.BYTES, CellType.LONG)


def spans_of(lengths: Iterable[int]) -> "array[int]":
    """Return the start and the end of each of some texts that lie end to end."""
    offsets = array("I", accumulate(lengths, initial=0))
    spans = offsets[1:] * 2
    spans[::2], spans[1::2] = offsets[:-1], offsets[1:]
    return spans


class Cells(NamedTuple):
    """One column of a batch of rows."""

    length: int
    type: CellType
    #: Binary numbers, or all the cells' UTF-8 end to end.
    values: Any
    #: For text, the offset in `values` of each cell and of their end, as uint32.
    offsets: Any = b""
    #: A bit for each row, which is 0 for a null. It is empty if there are no nulls.
    validity: Any = b""
    #: If the text is a dictionary, each row's index into it, as bytes or as uint32.
    codes: bytes = b""
    #: For binary numbers, their type code in the `array` module.
    number_code: str = ""

    @classmethod
    def gather(cls, text: bytes, spans: Any, quoting: int) -> "Cells":
        """Copy the cells at some spans of a text. A JSON string makes the column TEXT."""
        values, offsets, validity, has_strings = bulk.gather_cells(text, spans, quoting)
        kind = CellType.TEXT if has_strings else CellType.ANY
        return cls(len(offsets) // 4 - 1, kind, values, offsets, validity)

    @classmethod
    def of(cls, texts: Sequence[str], kind: CellType = CellType.ANY) -> "Cells":
        """Return a column of these texts, with a null for each that is empty."""
        joined = "".join(texts)
        spans = spans_of(map(len, texts if joined.isascii() else map(str.encode, texts)))
        return cls.gather(joined.encode(), spans, bulk.NO_QUOTING)._replace(type=kind)

    @property
    def buffers(self) -> tuple[Any, ...]:
        return self.values, self.offsets, self.validity, self.codes

    def printable(self) -> "Cells":
        """Return the column as 64-bit integers or as text, which are what `RowText` takes."""
        if self.number_code in ("f", "d"):
            return self.of(list(map(repr, self.values)), CellType.REAL)
        is_narrow = self.number_code not in ("", "q", "Q")
        return self._replace(values=array("q", self.values), number_code="q") if is_narrow else self

    def texts(self, errors: str = "strict") -> list[str]:
        """Return each cell of a column of text, with an empty string for a null."""
        spans = pairwise(bulk.view(self.offsets, "I"))
        return [str(self.values[begin:end], "utf-8", errors) for begin, end in spans]


class RowSyntax(NamedTuple):
    """How cells are written in a row of text."""

    delimiter: str
    #: What precedes each value, as a template for the column's name, and what a null looks like.
    key: str = ""
    null: str = ""


JSON_SYNTAX = RowSyntax(",", "{}:", "null")


class RowText(NamedTuple):
    """Some lines of UTF-8, and the place in each row at which more cells belong."""

    text: bytes
    cuts: "Integers | bytes" = b""
    syntax: RowSyntax = RowSyntax(",")
    #: What precedes a row's first new cell, in place of the delimiter. If there are several texts,
    #: `lead_codes` has a byte for each row that chooses one.
    leads: Sequence[str] = ("",)
    lead_codes: bytes = b""

    @classmethod
    @lru_cache(16)
    def new(cls, length: int, syntax: RowSyntax, lead: str = "", end: bytes = b"\n") -> "RowText":
        """Return `length` rows that have no cells yet."""
        return cls(end * length, array("I", range(0, len(end) * length, len(end))), syntax, [lead])

    def with_cells(self, columns: Iterable[tuple[str, Cells]]) -> bytearray:
        """Return the text with a cell of each named column, which is `printable`, in each row."""
        delimiter, key, null = self.syntax
        is_json, codes = self.syntax is JSON_SYNTAX, self.lead_codes or bytes(len(self.cuts))
        leads = Cells.of(self.leads)._replace(validity=b"", codes=codes)
        described: list[Any] = [(CellStyle.VERBATIM, False, b"", b"", *leads.buffers)]
        for number, (name, cells) in enumerate(columns):
            spelling = json.dumps(name) if is_json else name  # ASCII suits a file in any encoding
            before = (delimiter * bool(number) + key.format(spelling)).encode()
            is_quoted = is_json and cells.type in _JSON_STRINGS
            style = _style(cells, is_verbatim=is_json and not is_quoted)
            affixes = before + b'"' * is_quoted, before + null.encode()
            described.append((style, is_quoted, *affixes, *cells.buffers))
        return bulk.insert_cells(
            self.text, self.cuts, b"\0" if is_json else delimiter.encode(), described
        )


def _style(cells: Cells, is_verbatim: bool) -> CellStyle:
    """Return the style in which C writes a column."""
    if cells.number_code:
        return CellStyle.UNSIGNED if cells.number_code == "Q" else CellStyle.SIGNED
    styles = {CellType.REAL: CellStyle.REALS, CellType.BARE_REAL: CellStyle.BARE_REALS}
    return styles.get(cells.type, CellStyle.VERBATIM if is_verbatim else CellStyle.ESCAPED)
