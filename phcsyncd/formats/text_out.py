"""Writes a table that was read in another format as CSV, TSV or JSON Lines.

These writers build each row from the text of its cells, and always write UTF-8. A table that stays
in its own format does not come here: its codec inserts the answers into the original bytes.
"""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from phcsyncd.formats.codec import OutputChunk
from phcsyncd.formats.delimited import insert_cells
from phcsyncd.formats.fields import FieldType, OutputBatch, OutputField, with_inferred_types
from phcsyncd.formats.jsonl import added_members

#: JSON cannot express these floats, so they are written as null.
_NOT_JSON_NUMBERS = frozenset(["nan", "inf", "-inf"])


def write_delimited(batches: Iterator[OutputBatch], delimiter: str) -> Iterator[OutputChunk]:
    """Yield a header line and then the rows of each batch, as delimited text."""
    for number, rows in enumerate(with_inferred_types(batches)):
        if not number:
            names = [field.name for field in rows.fields]
            added = rows.addition.names(list(rows.added))
            yield f"{delimiter.join(_quoted([*names, *added], delimiter))}\n".encode()
        if rows.length:
            columns = [_quoted(field.texts(), delimiter) for field in rows.fields]
            lines = list(map(str.encode, map(delimiter.join, zip(*columns, strict=True))))
            offsets = array(
                "I", accumulate((len(line) + 1 for line in lines[1:]), initial=len(lines[0]))
            )
            data = b"\n".join([*lines, b""])
            yield insert_cells(data, offsets, rows.addition, rows.added.values(), delimiter)


def _quoted(texts: Sequence[str | None], delimiter: str) -> list[str]:
    """Return a column's cells, quoting those that contain a delimiter, quote or line break."""
    cells = [text or "" for text in texts]
    special_characters = delimiter + '"\r\n'
    if not any(map("".join(cells).__contains__, special_characters)):
        return cells
    needs_quotes = re.compile(f"[{special_characters}]").search
    return ['"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell for cell in cells]


def write_jsonl(batches: Iterator[OutputBatch]) -> Iterator[OutputChunk]:
    """Yield the rows of each batch as JSON objects, one on each line."""
    for rows in with_inferred_types(batches):
        columns = [
            *map(_members, rows.fields),
            *(added_members(rows.addition, *pair) for pair in rows.added.items()),
        ]
        yield "".join(f"{{{','.join(row)}}}\n" for row in zip(*columns, strict=True)).encode()


def _members(field: OutputField) -> Iterable[str]:
    """Return a column's cells as JSON members, each with the column's name as its key."""
    key, texts = json.dumps(field.name, ensure_ascii=False), field.texts()
    if field.kind is FieldType.TEXT:
        encode = json.JSONEncoder(ensure_ascii=False).encode
        return (f"{key}:{encode(text)}" for text in texts)
    return (f"{key}:{'null' if not text or text in _NOT_JSON_NUMBERS else text}" for text in texts)
