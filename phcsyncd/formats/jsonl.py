"""The codec for JSON Lines, in which each line is one object.

Each line keeps its original bytes, and the answers are inserted as members before its closing
brace. A column is a key, or a dotted path into nested objects. C checks the syntax and finds the
values, which stay text, so that no number is rounded. Python sees only each chunk's distinct keys.
"""

import json
import re
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

from phcsyncd.columns import Column, rows_with
from phcsyncd.errors import Error
from phcsyncd.formats.cells import JSON_SYNTAX, Cells, CellType, RowText
from phcsyncd.formats.codec import (
    RejectCallback,
    TableBatch,
    TableFormat,
    TableRequest,
    TableSchema,
)
from phcsyncd.formats.fields import check_field_count
from phcsyncd.formats.input_file import CHUNK_BYTES, InputFile, split_lines
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    NoSuchColumn,
    names_in_use,
    normalise_column_name,
    parse_spans,
)
from phcsyncd.native import bulk

_SUFFIXES = (".jsonl", ".ndjson")
#: A batch with every column has at most this many cells, unless it is one line.
_BATCH_CELLS = 1 << 21
#: The longest dotted name of an object whose members can be columns. Their names all repeat it.
_MAX_PREFIX_LENGTH = 1024
#: Matches the start of a JSON array of objects or numbers. A bracket is not enough, because a CSV
#: file's title may begin with one, as in "[2026-01-31] run 7".
_ARRAY = re.compile(rb'\[\s*(\{|\]\s*\Z|"?[0-9]+"?\s*(,|\]\s*\Z))')
_REPEATED = "its key comes twice, with different values; keep one"
_HINT = "write one whole object on each line, as `jq -c {}` does (before 1.7 it rounds stamps)"
_decode = json.JSONDecoder(strict=False).decode


class _Key(NamedTuple):
    """A key of `bulk.JsonIndex`, with its dotted name, which is None if it is not needed."""

    name: str | None
    is_nested: bool
    has_members: bool


class _JsonLinesReader:
    """Reads one JSON Lines file in batches."""

    def __init__(self, file: InputFile, request: TableRequest, reject: RejectCallback) -> None:
        self._file, self._request, self._reject = file, request, reject
        self._stamps: Sequence[str] = list(dict.fromkeys(request.columns or [DEFAULT_COLUMN]))
        self._added = set(request.addition.names(self._stamps) if request.is_written else ())
        #: The requested columns that some object has had, and the keys of the first objects.
        self._found: set[str] = set()
        self._first_keys: list[str] | None = None
        self._line_number, self._has_invalid_lines = 1, False

    def batches(self) -> Iterator[TableBatch]:
        """Yield an empty batch with the schema, and then a batch for each chunk of lines.

        JSON Lines has no header, so a missing column is reported only at the end of the file.
        """
        file = self._file
        if _ARRAY.match(file.opening):
            raise Error(f"{file.name} is one JSON array; " + _HINT.format("'.[]'"))
        description = "JSON Lines" + f" in {file.encoding.name}" * self._request.is_rendered
        schema = TableSchema((), tuple(self._stamps), description)
        columns = [Column.empty()] * len(self._stamps)
        yield TableBatch(columns, RowText(b""), is_head=True, table_schema=schema)
        for text in file.lines(4 * CHUNK_BYTES):
            if self._request.needs_fields and not file.is_utf8(text):
                text = "".join(file.redecode_all(split_lines(file.decode(text)))).encode()
            yield from self._batches_of(text)
        if self._first_keys is None and self._has_invalid_lines:
            raise Error(f"{file.name} is not JSON Lines; " + _HINT.format("."))
        missing = {*self._stamps, *self._request.labels} - self._found
        if self._first_keys is not None and missing:
            raise NoSuchColumn(file.name, sorted(missing), self._first_keys)

    def _batches_of(self, text: bytes) -> Iterator[TableBatch]:
        """Yield the batch of a chunk, or of its parts if it would have too many cells."""
        request, index, first = self._request, bulk.index_json_lines(text), self._line_number
        length = len(index.lines)
        if request.needs_fields:
            check_field_count(sum(not key[2] for key in compress(index.keys, index.is_used)))
            if length > 1 and length * len(index.keys) > _BATCH_CELLS:
                lines, middle = text.splitlines(keepends=True), index.lines[length // 2]
                for half in (lines[:middle], lines[middle:]):
                    yield from self._batches_of(b"".join(half))
                return
        self._line_number, keys = first + index.line_count, self._keys(index)
        names = [k.name for k in keys if k.name and (request.needs_fields or not k.is_nested)]
        self._check_keys(names, length)
        for line in index.invalid_lines:
            self._has_invalid_lines, action = True, "as it is" if request.is_rendered else "out"
            reason = f"line {first + line} is not a JSON object, and was left {action}"
            self._reject(reason, len(self._stamps))

        def where(row: int) -> str:
            return f"line {first + index.lines[row]}"

        columns = []
        for spans, conflicts in (self._spans(text, index, keys, name) for name in self._stamps):
            column = parse_spans(text, spans, partial(self._texts, text, spans), where)
            if rows := list(rows_with(1, conflicts)):
                column = column.with_invalid_rows(rows, lambda _: _REPEATED)
            columns.append(column)
        labels = [self._texts(text, self._spans(text, index, keys, n)[0]) for n in request.labels]
        fields = self._fields(text, index, keys, first) if request.needs_fields else {}
        row_text = RowText(text, index.ends, JSON_SYNTAX, [",", ""], bytes(index.is_empty))
        yield TableBatch(columns, row_text, labels, fields)

    def _keys(self, index: bulk.JsonIndex) -> list[_Key]:
        """Return a chunk's keys. A nested key's name begins with its parent's, and a dot."""
        keys, prefixes, needs_all = list[_Key](), dict[int, str](), self._request.needs_fields
        paths = " ".join(map(normalise_column_name, (*self._stamps, *self._request.labels)))
        for (parent, quoted, has_members), is_used in zip(index.keys, index.is_used, strict=True):
            name = None
            if is_used and (parent < 0 or parent in prefixes):
                text = _decode(self._file.redecode_all([self._file.decode(quoted)])[0])
                # Half of a surrogate pair has no UTF-8, so it stays an escape.
                name = prefixes.get(parent, "") + text.encode(errors="backslashreplace").decode()
            if has_members and name is not None:
                if needs_all and len(name) > _MAX_PREFIX_LENGTH:
                    raise Error(
                        f"an object has a name of over {_MAX_PREFIX_LENGTH} characters; shorten it"
                    )
                if needs_all or f"{normalise_column_name(name)}." in paths:
                    prefixes[len(keys)] = f"{name}."
            keys.append(_Key(name, parent >= 0, bool(has_members)))
        return keys

    def _check_keys(self, names: list[str], row_count: int) -> None:
        """Refuse keys that would be added again, and learn which names the file uses."""
        if self._first_keys is None and row_count:
            self._first_keys = list(dict.fromkeys(names))
        for name in filter(self._added.__contains__, names):
            raise self._request.addition.already_present_error(self._file.name, name)
        if self._request.other_names and self._found.isdisjoint(self._stamps):
            distinct = list(dict.fromkeys(map(normalise_column_name, names)))
            self._stamps = names_in_use(self._request, distinct, self._file.name) or self._stamps

    def _spans(
        self, text: bytes, index: bulk.JsonIndex, keys: list[_Key], wanted: str
    ) -> tuple[bytearray, bytearray]:
        """Return the result of `bulk.member_spans` for one requested column.

        A top-level key is preferred to a nested path, and then an exact name to one that differs in
        letter case or spacing.
        """
        normal = normalise_column_name(wanted)
        ranks = bytes(
            1 + (name == wanted) + 2 * (not is_nested)
            if name is not None and normalise_column_name(name) == normal
            else 0
            for name, is_nested, _ in keys
        )
        self._found.update([wanted] * any(ranks))
        return bulk.member_spans(
            text, index.members, len(index.lines), 1, bytes(4 * len(keys)), ranks
        )

    def _texts(self, text: bytes, spans: bytearray) -> list[str]:
        """Return values as text. Without escapes, a string is also a quoted cell of CSV."""
        errors = self._file.encoding.errors
        return self._file.redecode_all(
            Cells.gather(text, spans, bulk.JSON_QUOTING).texts(errors)
            if b"\\" in text
            else bulk.read_texts(text, spans, errors)
        )

    def _fields(
        self, text: bytes, index: bulk.JsonIndex, keys: list[_Key], first_line: int
    ) -> dict[str, Cells]:
        """Return a column for each dotted name. An array, or an empty object, is a cell of JSON."""
        numbers: dict[str, int] = {}
        columns, ranks, length = array("I"), bytearray(), len(index.lines)
        for name, _, has_members in keys:
            is_column = name is not None and not has_members
            columns.append(numbers.setdefault(name or "", len(numbers)) if is_column else 0)
            ranks.append(is_column)
        spans, conflicts = bulk.member_spans(
            text, index.members, length, len(numbers), columns, ranks
        )
        for column, row in (divmod(at, length) for at in rows_with(1, conflicts)):
            raise Error(
                f"line {first_line + index.lines[row]} of {self._file.name} has two values for the "
                f"column {list(numbers)[column]!r:.64}; rename one key, or keep it as JSON Lines"
            )
        stamps, fields = set(map(normalise_column_name, self._stamps)), {}
        for name, i in numbers.items():
            own = spans[8 * length * i : 8 * length * (i + 1)]
            cells = Cells.gather(text, own, bulk.JSON_QUOTING)
            is_stamp = normalise_column_name(name) in stamps  # which may be written as a string
            fields[name] = cells._replace(type=CellType.UINT) if is_stamp else cells
        return fields


def _recognises(file: InputFile) -> bool:
    """Return whether a file looks like JSON. An array counts, so that it gets a helpful error."""
    is_json = file.opening.startswith(b"{") or bool(_ARRAY.match(file.opening))
    return is_json or file.suffix in _SUFFIXES


JSONL = TableFormat(
    "jsonl",
    _recognises,
    lambda *given: _JsonLinesReader(*given).batches(),
    is_text=True,
    renders_as=lambda file, suffix: suffix in (*_SUFFIXES, ".json"),
)
