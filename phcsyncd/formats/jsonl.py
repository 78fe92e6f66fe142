"""The codec for JSON Lines, in which each line is one object.

Each line keeps its original bytes, and the answers are inserted as members before its closing
brace. A column is a key, or a dotted path into nested objects. Numbers are kept as text while
parsing, so that no stamp is rounded to a float.

For output in another format, `_flatten` turns an object into a row of cells.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from phcsyncd.answers import NO_TIME
from phcsyncd.columns import Column
from phcsyncd.errors import Error
from phcsyncd.formats.codec import (
    RejectCallback,
    TableBatch,
    TableFormat,
    TableRequest,
    TableSchema,
)
from phcsyncd.formats.fields import (
    AXIS_SUFFIX,
    AddedCells,
    AddedColumns,
    FieldType,
    OutputField,
    has_blanks,
)
from phcsyncd.formats.input_file import BOM, InputFile, split_lines
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    NoSuchColumn,
    SuspectCell,
    find_column,
    names_in_use,
    normalise_column_name,
    parse_cells,
)

_SUFFIXES = (".jsonl", ".ndjson")
_MISSING = object()
_REPEATED = SuspectCell("its key comes twice, with different values; keep one")
#: Matches the start of a JSON array of objects or numbers. A bracket is not enough, because a CSV
#: file's title may begin with one, as in "[2026-01-31] run 7".
_ARRAY = re.compile(rb'\[\s*(\{|\]\s*\Z|"?[0-9]+"?\s*(,|\]\s*\Z))')
_ONE_OBJECT_A_LINE_HINT = (
    "write one whole object on each line, as `jq -c {}` does (before 1.7 it rounds stamps)"
)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object's dict, marking as suspect any key that repeats with a different value."""
    entry = dict(pairs)
    if len(entry) < len(pairs):
        entry.update([(key, _REPEATED) for key, value in pairs if value != entry[key]])
    return entry


# Numbers stay text, so that none is rounded on the way in.
_decode = json.JSONDecoder(
    object_pairs_hook=_build_object,
    parse_int=str,
    parse_float=str,
    parse_constant=str,
    strict=False,
).decode


class _JsonLinesReader:
    """Reads one JSON Lines file in batches."""

    def __init__(self, file: InputFile, request: TableRequest, reject: RejectCallback) -> None:
        self._file, self._reject, self._labels = file, reject, request.labels
        self._addition, self._is_rendered = request.addition, request.is_rendered
        self._stamp_keys = list(dict.fromkeys(request.columns or [DEFAULT_COLUMN]))
        #: The requested keys that no object has had yet. Any that remain at the end are an error.
        self._unseen_keys = {*self._stamp_keys, *self._labels}
        #: The request, kept until an object shows whether the usual or alternative names are used.
        self._pending_request = request if request.other_names else None
        added = self._addition.names(self._stamp_keys) if request.is_written else []
        # The keys that an input must not have already. For times, only the first added key of each
        # column is checked, so that every file that version 1.0.0 accepted is still accepted.
        self._reserved_keys = (
            added if self._addition.prefix else added[:: len(self._addition.names([""]))]
        )
        self._first_keys: list[str] | None = None
        self._bad_lines = 0

    def batches(self) -> Iterator[TableBatch]:
        """Yield an empty batch with the schema, and then a batch for each chunk of lines.

        JSON Lines has no header, so a missing column is reported only at the end of the file.
        """
        if _ARRAY.match(self._file.opening):
            raise Error(
                f"{self._file.name} is one JSON array; " + _ONE_OBJECT_A_LINE_HINT.format("'.[]'")
            )
        description = "JSON Lines" + f" in {self._file.encoding.name}" * self._is_rendered
        schema, columns = (
            TableSchema((), tuple(self._stamp_keys), description),
            [Column.empty()] * len(self._stamp_keys),
        )
        yield TableBatch(columns, lambda _: b"", fields=list, is_head=True, table_schema=schema)
        number = 1
        for text in self._file.texts():
            lines = split_lines(text)
            yield self._batch(lines, number)
            number += len(lines)
        if self._first_keys is None and self._bad_lines:
            raise Error(
                f"{self._file.name} is not JSON Lines; " + _ONE_OBJECT_A_LINE_HINT.format(".")
            )
        if self._first_keys is not None and self._unseen_keys:
            raise NoSuchColumn(self._file.name, sorted(self._unseen_keys), self._first_keys)

    def _batch(self, lines: list[str], first_number: int) -> TableBatch:
        """Parse lines into a batch. Lines that are neither objects nor blank are rejected."""
        cells: list[list[str | SuspectCell]] = [[] for _ in self._stamp_keys]
        labels: list[list[str]] = [[] for _ in self._labels]
        line_indices, texts = [], []
        for i, line in enumerate(lines):
            text = line if line.isascii() else self._file.redecode(line).removeprefix(BOM)
            entry = _parse_object(text)
            if entry is not None:
                self._check_keys(entry)
                line_indices.append(i)
                texts.append(text)
                for label, name in zip(labels, self._labels, strict=True):
                    label.append(cell if isinstance(cell := self._cell(entry, name), str) else "")
                for column, name in zip(cells, self._stamp_keys, strict=True):
                    column.append(self._cell(entry, name))
            elif text.strip():
                self._bad_lines += 1
                action = "as it is" if self._is_rendered else "out"
                reason = f"line {first_number + i} is not a JSON object, and was left {action}"
                self._reject(reason, len(cells))

        def render(added: Sequence[AddedCells]) -> bytes:
            for prefix, each in zip(self._addition.prefixes(self._stamp_keys), added, strict=True):
                for i, members in zip(
                    line_indices, added_members(self._addition, prefix, each), strict=True
                ):
                    lines[i] = _insert_members(lines[i], members)
            return self._file.encode("".join(lines))

        def where(row: int) -> str:
            return f"line {first_number + line_indices[row]}"

        columns = [parse_cells(column, where) for column in cells]
        return TableBatch(columns, render, labels, partial(self._fields, texts))

    def _check_keys(self, entry: dict[str, Any]) -> None:
        """Refuse an object that already has the added keys, and learn which names the file uses."""
        if self._first_keys is None:
            self._first_keys = list(entry)
        for name in self._reserved_keys:
            if name in entry:
                raise self._addition.already_present_error(self._file.name, name)
        if self._pending_request and (
            names := names_in_use(self._pending_request, list(entry), self._file.name)
        ):
            self._unseen_keys = self._unseen_keys.difference(self._stamp_keys).union(names)
            self._stamp_keys, self._pending_request = list(names), None

    def _fields(self, texts: list[str]) -> list[OutputField]:
        """Return a column for every key in these objects, for output in another format."""
        rows = list(map(_flatten, texts))
        stamps = set(map(normalise_column_name, self._stamp_keys))

        def field(name: str) -> OutputField:
            kind = (
                FieldType.UNKNOWN_STAMPS
                if normalise_column_name(name) in stamps
                else FieldType.UNKNOWN
            )
            return OutputField(name, kind, lambda: [row.get(name) for row in rows])

        return list(map(field, {name: None for row in rows for name in row}))

    def _cell(self, entry: dict[str, Any], name: str) -> str | SuspectCell:
        """Return the text of an object's member, which is empty if it is missing or null.

        An array or an object gives the name of its Python type, which is then reported as invalid.
        """
        value = self._member(entry, name)
        if value is _MISSING:
            return ""
        self._unseen_keys.discard(name)
        if isinstance(value, str) or value is _REPEATED:
            return value
        if isinstance(value, bool):
            return json.dumps(value)
        return "" if value is None else type(value).__name__

    def _member(self, entry: Any, path: str) -> Any:
        """Return the member with this name, or _MISSING. A dotted name can be a nested path."""
        if not isinstance(entry, dict):
            return entry if entry is _REPEATED else _MISSING
        if path in entry:
            return entry[path]
        keys = list(entry)
        if (i := find_column(path, keys, self._file.name)) is not None:
            return entry[keys[i]]
        outer, dot, inner = path.partition(".")
        return self._member(self._member(entry, outer), inner) if dot else _MISSING


def _parse_object(line: str) -> dict[str, Any] | None:
    """Return the object on a line, or None if the line is not a JSON object."""
    try:
        entry = _decode(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def added_members(addition: AddedColumns, prefix: str, added: AddedCells) -> list[str]:
    """Return each row's added cells as JSON members, separated by commas and without braces.

    A time is written as a string, as on the daemon's socket, because many JSON readers would round
    the number.
    """
    *keys, status_key = (_template_key(prefix + suffix) for suffix in addition.suffixes)
    forms = ['"%d"' if i < addition.long_numbers else "%d" for i in range(len(keys))]

    def template(blanks: tuple[bool, ...]) -> str:
        """Return a row's template for the % operator. `%.0s` consumes a value silently."""
        cells = (
            "null%.0s" if is_blank else form for is_blank, form in zip(blanks, forms, strict=True)
        )
        members = [*map("{}:{}".format, keys, cells), f'{status_key}:"%s"']
        if addition.has_axis:
            members.append(
                f"{_template_key(prefix + AXIS_SUFFIX)}:" + ("null%.0s" if blanks[0] else '"%s"')
            )
        return ",".join(members)

    full_template, with_blanks = template((False,) * len(keys)), cache(template)
    texts = [map(addition.words.__getitem__, added.status)]
    if addition.has_axis:
        texts.append(map(added.axes.__getitem__, added.axis_codes))
    rows = zip(*added.numbers, *texts, strict=True)
    if not any(map(has_blanks, added.numbers)):
        return list(map(full_template.__mod__, rows))

    def with_nulls(row: tuple[Any, ...]) -> str:
        return with_blanks(tuple(NO_TIME in (row[0], n) for n in row[: len(keys)])) % row

    return [with_nulls(row) if NO_TIME in row else full_template % row for row in rows]


def _template_key(name: str) -> str:
    """Return a member's name as JSON, escaped for use in a template of the % operator."""
    return json.dumps(name).replace("%", "%%")


def _insert_members(line: str, members: str) -> str:
    """Return the line with `members` inserted before its object's closing brace."""
    end = line.rindex("}")
    comma = "" if line[:end].rstrip().endswith("{") else ","
    return f"{line[:end]}{comma}{members}{line[end:]}"


class _NumberText(str):
    """A JSON number, kept as its original text. The class tells it apart from a JSON string."""


def _flatten(text: str) -> dict[str, str | None]:
    """Return the JSON object in `text` as a row of cells, by column name.

    Members of nested objects get dotted names, as in --column. An array becomes one cell of JSON.
    """
    cells: dict[str, str | None] = {}
    try:
        entry = json.loads(text, parse_int=_NumberText, parse_float=_NumberText, strict=False)
        _flatten_into(cells, "", entry)
    except RecursionError:
        raise Error("an object is nested too deeply to be a row; keep it as JSON Lines") from None
    return cells


def _flatten_into(cells: dict[str, str | None], prefix: str, entry: dict[str, Any]) -> None:
    """Add an object's members to `cells` recursively, with `prefix` before each name."""
    for key, value in entry.items():
        name = prefix + _encodable(key)
        if isinstance(value, dict):
            _flatten_into(cells, name + ".", value)
        elif isinstance(value, str):
            cells[name] = _encodable(str(value))
        else:
            cells[name] = None if value is None else _as_json(value)


def _as_json(value: Any) -> str:
    """Return a parsed value as compact JSON, with its numbers spelled as in the input."""
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(k)}:{_as_json(v)}" for k, v in value.items()) + "}"
    return value if isinstance(value, _NumberText) else json.dumps(value)


def _encodable(text: str) -> str:
    """Escape any lone surrogate, which JSON can express and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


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
