"""Writes a table of any format as CSV, TSV or JSON Lines."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from phcsyncd.formats.codec import Piece
from phcsyncd.formats.delimited import with_added
from phcsyncd.formats.fields import Field, Kind, Rows, settled
from phcsyncd.formats.jsonl import members_of

_NOT_JSON_NUMBERS = frozenset(["nan", "inf", "-inf"])


def write_delimited(batches: Iterator[Rows], delimiter: str) -> Iterator[Piece]:
    for number, rows in enumerate(settled(batches)):
        if not number:
            names = [field.name for field in rows.fields]
            added = rows.addition.names(list(rows.added))
            yield f"{delimiter.join(_quoted([*names, *added], delimiter))}\n".encode()
        if rows.length:
            columns = [_quoted(field.texts(), delimiter) for field in rows.fields]
            lines = list(map(str.encode, map(delimiter.join, zip(*columns, strict=True))))
            cuts = array(
                "I", accumulate((len(line) + 1 for line in lines[1:]), initial=len(lines[0]))
            )
            data = b"\n".join([*lines, b""])
            yield with_added(data, cuts, rows.addition, rows.added.values(), delimiter)


def _quoted(texts: Sequence[str | None], delimiter: str) -> list[str]:
    cells = [text or "" for text in texts]
    marks = delimiter + '"\r\n'
    if not any(map("".join(cells).__contains__, marks)):
        return cells
    needs_quotes = re.compile(f"[{marks}]").search
    return ['"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell for cell in cells]


def write_jsonl(batches: Iterator[Rows]) -> Iterator[Piece]:
    for rows in settled(batches):
        columns = [
            *map(_members, rows.fields),
            *(members_of(rows.addition, *pair) for pair in rows.added.items()),
        ]
        yield "".join(f"{{{','.join(row)}}}\n" for row in zip(*columns, strict=True)).encode()


def _members(field: Field) -> Iterable[str]:
    key, texts = json.dumps(field.name, ensure_ascii=False), field.texts()
    if field.kind is Kind.TEXT:
        encode = json.JSONEncoder(ensure_ascii=False).encode
        return (f"{key}:{encode(text)}" for text in texts)
    return (f"{key}:{'null' if not text or text in _NOT_JSON_NUMBERS else text}" for text in texts)
